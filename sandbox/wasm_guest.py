"""Emulate the `python` command inside WebAssembly. This is not a security boundary.

The build imports this file and takes a snapshot of memory. Each script starts from that
snapshot, with a call of WitWorld.run().
"""

import atexit
import contextlib
import gc
import io
import os
import runpy
import shutil
import sys
import traceback
import types
from typing import Any

import wit_world  # type: ignore[import-not-found]  # The build generates it.

# WebAssembly has no threads to wake an event loop, and no socket pair to do it with.
ASYNCIO_PATCH = """
SelectorEventLoop._make_self_pipe = lambda self: None
SelectorEventLoop._close_self_pipe = lambda self: None
SelectorEventLoop._write_to_self = lambda self: None
"""
PYTEST_ENVIRONMENT = {
    "PYTEST_ADDOPTS": "--capture=sys -p no:faulthandler -p no:cacheprovider",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}
BUFFERED_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class WitWorld(wit_world.WitWorld):  # type: ignore[misc]
    def run(self, arguments: list[str]) -> int:
        os.chdir("/workspace")
        os.environ.update(PYTEST_ENVIRONMENT)
        sys.path[:] = os.environ["PYTHONPATH"].split(":")
        sys.path_importer_cache.clear()
        sys.pycache_prefix = "/bytecode"
        sys.stdout = sys.__stdout__ = open_line_buffered(1)  # type: ignore[misc]
        sys.stderr = sys.__stderr__ = open_line_buffered(2)  # type: ignore[misc]

        main = sys.modules["__main__"] = types.ModuleType("__main__")
        status = run_script(arguments)
        finalize_interpreter(main)
        return status


def finalize_interpreter(main: types.ModuleType) -> None:
    """This Python never shuts down, so flush files and close databases explicitly."""
    atexit._run_exitfuncs()
    for name in list(vars(main)):
        setattr(main, name, None)
    sqlite3 = sys.modules.get("_sqlite3")
    for instance in gc.get_objects():
        if issubclass(type(instance), BUFFERED_FILE_TYPES):
            with contextlib.suppress(OSError, ValueError):
                instance.flush()
        elif sqlite3 and issubclass(type(instance), sqlite3.Connection):
            with contextlib.suppress(sqlite3.Error):
                instance.close()


def open_line_buffered(descriptor: int) -> io.TextIOWrapper:
    """Flush each line, so that a script that is killed loses none of its output."""
    stream = open(descriptor, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    stream.reconfigure(errors="backslashreplace", line_buffering=True)
    return stream


def run_script(arguments: list[str]) -> int:
    """Run the script, and return its exit status."""
    try:
        execute_arguments(*arguments)
    except SystemExit as exit_request:
        if exit_request.code is None or isinstance(exit_request.code, int):
            return (exit_request.code or 0) % 256
        print(exit_request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frame = error.__traceback__
        while frame and frame.tb_frame.f_globals is globals():  # Skip this module.
            frame = frame.tb_next
        traceback.print_exception(type(error), error, frame)
        return 1
    return 0


def execute_arguments(first_argument: str, *other_arguments: str) -> None:
    namespace = vars(sys.modules["__main__"])
    if first_argument == "-c":
        sys.argv = [first_argument, *other_arguments[1:]]
        exec(other_arguments[0], namespace)
    elif first_argument == "-m":
        sys.argv = list(other_arguments)
        sys.path.insert(0, os.getcwd())
        runpy.run_module(other_arguments[0], run_name="__main__", alter_sys=True)
    else:
        script = os.path.abspath(first_argument)
        sys.argv = [script, *other_arguments]
        sys.path.insert(0, os.path.dirname(script))
        namespace["__file__"] = script
        with open(script, "rb") as file:
            code = compile(file.read(), script, "exec")
        exec(code, namespace)


def do_nothing(*arguments: Any, **options: Any) -> None:
    pass


# The rest runs once, in the build. WebAssembly has no permissions and no users, but
# shutil and pytest expect them.
vars(os).update(chmod=do_nothing, getuid=lambda: 0, umask=lambda mask: 0o022)

# The standard library is readable only now. /0 is the build's output directory.
IGNORE_UNUSED_FILES = shutil.ignore_patterns(
    "__pycache__", "config-*", "idlelib", "ensurepip"
)
shutil.copytree(
    "/python", "/0/python", ignore=IGNORE_UNUSED_FILES, copy_function=shutil.copyfile
)
with open("/0/python/asyncio/__init__.py", "a") as file:
    file.write(ASYNCIO_PATCH)
