"""Run a script in a Python that is built for WebAssembly. This works on any system.

    python -E -P wasm.py BUILD_DIRECTORY HOME SCRIPT [ARGS...]

WebAssembly has no system calls. The script can use only what is granted here: a few
directories, a clock, stdout and stderr. It has no network, stdin or subprocesses.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from wasmtime import Engine, Store, WasiConfig, WasmtimeError
from wasmtime.component import Component, Linker, ResourceAny

MAX_MEMORY_BYTES = 2**30
MAX_FILE_BYTES = 2**28
MAX_LIFETIME_SECONDS = 120  # The agent's timeout is shorter, unless it was killed.
FILESYSTEM_INTERFACE = "wasi:filesystem/types@0.2.12"  # must be wasmtime's version
ZONEINFO_DIRECTORY = "/usr/share/zoneinfo"


def build_wasi_config(build_directory: Path, home: Path) -> WasiConfig:
    wasi = WasiConfig()
    wasi.inherit_stdout()
    wasi.inherit_stderr()

    (home / "null").touch()  # a substitute for /dev/null
    writable = {"/workspace": Path(), "/tmp": home, "/dev": home}
    read_only = {
        "/python": build_directory / "python",
        "/bytecode": build_directory / "bytecode",
    }
    if home == build_directory:  # only in the build's warm-up step
        writable["/bytecode"] = read_only.pop("/bytecode")
    if os.name == "posix" and os.path.isdir(ZONEINFO_DIRECTORY):
        read_only[ZONEINFO_DIRECTORY] = Path(ZONEINFO_DIRECTORY)

    # Never all of sys.path: an editable install would expose the project's .env.
    package_paths = [
        Path(entry)
        for entry in sys.path
        if entry.endswith(("site-packages", "dist-packages"))
    ]
    packages = {f"/packages{index}": path for index, path in enumerate(package_paths)}
    for name, directory in (writable | read_only | packages).items():
        wasi.preopen_dir(str(directory.resolve()), name, fs_mutable=name in writable)

    wasi.env = [("HOME", "/tmp"), ("PYTHONPATH", ":".join(["/python", *packages]))]
    return wasi


def deny_link_creation(linker: Linker) -> None:
    """wasmtime has had escapes that began with a link, so a script can create none."""

    def deny_call(store: Store, *arguments: object) -> str:
        for argument in arguments:
            if isinstance(argument, ResourceAny):  # a borrowed directory handle
                argument.drop(store)
        return "not-permitted"

    linker.allow_shadowing = True
    with linker.root() as root, root.add_instance(FILESYSTEM_INTERFACE) as interface:
        interface.add_func("[method]descriptor.symlink-at", deny_call)
        interface.add_func("[method]descriptor.link-at", deny_call)


def run_guest(build_directory: Path, home: Path, arguments: list[str]) -> int:
    engine = Engine()
    store = Store(engine)
    store.set_limits(memory_size=MAX_MEMORY_BYTES)
    store.set_wasi(build_wasi_config(build_directory, home))

    linker = Linker(engine)
    linker.add_wasip2()
    deny_link_creation(linker)

    python = Component.deserialize(
        engine, (build_directory / "python.native").read_bytes()
    )
    limit_file_size()
    entry_point = linker.instantiate(store, python).get_func(store, "run")
    assert entry_point is not None
    return int(entry_point(store, arguments))


def limit_file_size() -> None:
    if sys.platform != "win32":  # Windows has no such limit.
        import resource

        soft_limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if soft_limit == resource.RLIM_INFINITY or soft_limit > MAX_FILE_BYTES:
            resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))


def watch_parent_process() -> None:
    parent_pid = os.getppid()
    deadline = time.monotonic() + MAX_LIFETIME_SECONDS
    while os.getppid() == parent_pid and time.monotonic() < deadline:
        time.sleep(0.2)
    kill_process()


def kill_process() -> NoReturn:
    """Exit with the status of a killed process, which no script can produce."""
    if sys.platform != "win32":
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(-9)


if __name__ == "__main__":
    build_directory, home, *arguments = sys.argv[1:]
    threading.Thread(target=watch_parent_process, daemon=True).start()
    try:
        status = run_guest(Path(build_directory), Path(home), arguments)
        os._exit(status)  # This skips a slow finalization.
    except WasmtimeError as error:
        reason = str(error).strip().splitlines()[-1].strip()
        print(f"WebAssembly stopped: {reason}", file=sys.stderr, flush=True)
        kill_process()
