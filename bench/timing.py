"""Time one scenario on Linux, and print the medians as a Markdown table.

    uv run --isolated --with-requirements bench/requirements.txt \\
        python -m bench.timing overhead
    uv run --extra lessons --extra wasm -m bench.timing tools
    uv run --extra lessons -m bench.timing workspace
    uv run -m bench.timing model --model local

A scenario is a generator. It yields one (row, column, value) for each sample.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import chdir, closing, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
lazy import sqlite3

from sandbox import backend, transaction
from simple_agent import SYSTEM_PROMPT, ErrorText, ask, connect, describe, dispatch
from tests import fake_provider
from tools import CONTEXT, TOOLS, ToolContext

# These are lazy because a child's ru_maxrss is at least the size of this process.
lazy from lessons import changes, coding, retrieval
lazy from lessons.helpers import code_runner, markdown_stream, workspace_paths

ROOT = Path(__file__).resolve().parent.parent
AGENT_COMMAND = [sys.executable, ROOT / "simple_agent.py"]
SCHEMAS = [describe(name, tool) for name, tool in TOOLS.items()]


def measure_ms(function, *arguments, **keywords):
    start_time = time.perf_counter()
    function(*arguments, **keywords)
    return (time.perf_counter() - start_time) * 1000


@contextmanager
def set_environment(**variables):
    original_environment = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original_environment)


def call_tool(name, tools=TOOLS, **arguments):
    result = dispatch({"name": name, "arguments": arguments}, tools)
    assert not isinstance(result, ErrorText), result


@contextmanager
def create_workspace(file_count, line_count=20):
    """Use a temporary workspace of 25-byte lines, in which every approval is given."""
    with (
        tempfile.TemporaryDirectory() as directory,
        workspace_paths.use_workspace(Path(directory)),
        CONTEXT.set(ToolContext(approval_handler=lambda question: None)),
    ):
        for index in range(file_count):
            file = Path(directory, str(index // 100), f"{index}.txt")
            file.parent.mkdir(exist_ok=True)
            file.write_text(f"Some words on line {index:05}\n" * line_count)
            os.utime(file, (1, 1))  # The sandbox copies a very recent file again.
        yield Path(directory)


# ---- overhead: each agent in its own process, with a model that takes no time --------

BASELINES = ["simple_agent", "bare_sdk"]
CONTENDERS_BY_API = {
    "openai": [*BASELINES, "openai_agents", "pydantic_ai"],
    "chat": [*BASELINES, "openai_agents", "pydantic_ai", "smolagents"],
    "gemini": BASELINES,
}
STEP_COUNTS = 60, 200
READ_CALL = fake_provider.build_call_reply("read_file", path="2k.txt")
ANSWER_CALL = fake_provider.build_call_reply("final_answer", answer="done")
CHILD_ENV = {
    "PATH": os.defpath,
    "LANG": "C.UTF-8",
    "TERM": "xterm",
    "PROMPT_TOOLKIT_NO_CPR": "1",  # The pseudo-terminal reports no cursor position.
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


class TimestampHandler(fake_provider.ProviderHandler):
    """Records request and response times, so that a step excludes the server's time."""

    def do_POST(self):
        self.server.request_times.append(time.perf_counter())
        super().do_POST()

    def end_headers(self):
        self.server.response_times.append(time.perf_counter())
        super().end_headers()


class TimedProvider(fake_provider.FakeProvider):
    """Replies with `step_count` calls to read_file, and then with "done"."""

    def prepare_task(self, step_count):
        self.RequestHandlerClass = TimestampHandler
        self.step_count, self.request_times, self.response_times = step_count, [], []

    def serve_request(self, request):
        if len(self.request_times) <= self.step_count:
            return self.serialize_reply(READ_CALL, request)
        if "final_answer" in request.tools:  # smolagents answers with a tool call.
            return self.serialize_reply(ANSWER_CALL, request)
        return self.serialize_reply("done", request)


def build_command(api, name):
    if name == "simple_agent":
        return [*AGENT_COMMAND, f"--model={api}:m", "--max-steps=1000"]
    return [sys.executable, ROOT / "bench/contenders.py", name, api]


def read_until(fd, expected):
    output = b""
    while expected not in output:
        output += os.read(fd, 4096)


def measure_repl(server, command):
    """Return the ms from launch to the prompt, and from Enter to the first request."""
    server.prepare_task(step_count=0)
    controller_fd, tty_fd = os.openpty()
    streams = dict(stdin=tty_fd, stdout=tty_fd, stderr=tty_fd)
    start_time = time.perf_counter()
    with subprocess.Popen(command, env=CHILD_ENV, **streams) as child:
        os.close(tty_fd)
        read_until(controller_fd, b"you>")
        start_ms = (time.perf_counter() - start_time) * 1000
        for key in b"what is in my file?":  # Simulate about 2 s of typing.
            os.write(controller_fd, bytes([key]))
            time.sleep(0.1)
        enter_time = time.perf_counter()
        os.write(controller_fd, b"\r")
        read_until(controller_fd, b"done")
        child.kill()
    os.close(controller_fd)
    return start_ms, (server.request_times[0] - enter_time) * 1000


def run_task(server, command, step_count):
    """Run a task of `step_count` steps. Return its total ms and its peak MiB."""
    server.prepare_task(step_count)
    start_time = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        streams = dict(stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        child = subprocess.Popen([*command, "go"], env=CHILD_ENV, **streams)
        _, _, usage = os.wait4(child.pid, 0)
        total_ms = (time.perf_counter() - start_time) * 1000
        child.wait()
        log.seek(0)
        output = log.read().decode()
    assert output.endswith("done\n"), output
    assert len(server.request_times) == step_count + 1, output
    return total_ms, usage.ru_maxrss / 1024


def measure_step_ms(server, command, step_count):
    """Return the mean time from one response to the next request."""
    run_task(server, command, step_count)
    intervals = zip(server.response_times, server.request_times[1:], strict=False)
    return statistics.mean(end - start for start, end in intervals) * 1000


def measure_contenders(server, api, run_count):
    """Interleave the contenders, so that a change in load affects all of them."""
    contenders = [
        (f"{api}: {name}", build_command(api, name)) for name in CONTENDERS_BY_API[api]
    ]
    for _, command in contenders:
        run_task(server, command, step_count=1)  # Warm the bytecode and disk caches.
    for row, command in contenders * run_count:
        start_ms, request_ms = measure_repl(server, command)
        yield row, "Start, ms", start_ms
        yield row, "First request, ms", request_ms
        for count in STEP_COUNTS:
            yield row, f"A step of {count}, ms", measure_step_ms(server, command, count)
    for row, command in contenders * run_count * 4:  # These samples vary the most.
        total_ms, peak_mib = run_task(server, command, step_count=1)
        yield row, "One-shot task, ms", total_ms
        yield row, "Memory, MiB", peak_mib


def measure_overhead(args):
    with (
        tempfile.TemporaryDirectory() as directory,
        chdir(directory),
        TimedProvider() as server,
    ):
        Path("workspace").mkdir()
        Path("workspace/2k.txt").write_text(("x" * 63 + "\n") * 32)
        Path("schemas.json").write_text(json.dumps(SCHEMAS))
        settings = [f"{name}={value}\n" for name, value in server.env.items()]
        Path(".env").write_text("".join(settings))
        for api in CONTENDERS_BY_API:
            yield from measure_contenders(server, api, args.runs)


# ---- tools: the sandboxes, and large inputs ------------------------------------------

SCRIPT_FILE_COUNTS = 10, 5000
LISTED_FILE_COUNT = 20_000
PAGE_SIZE_BYTES = 1_900_000
MARKDOWN_LINE_COUNT = 1000
HTML_LINE = b"<p>Some <b>words</b> and <a href='/x'>a link</a>, in a paragraph.</p>\n"
MARKDOWN = "# Title\n\nSome **text**.\n\n- `one`\n- two\n\n```python\nprint(1)\n```\n"


class PageHandler(fake_provider.Handler):
    def do_GET(self):
        body = HTML_LINE * (PAGE_SIZE_BYTES // len(HTML_LINE))
        self.write_response(200, body, {"content-type": "text/html"})


def run_code(call_count):
    code = f"for _ in range({call_count}): read_file('0/0.txt')"
    result = code_runner.execute_code(code, TOOLS)
    assert result.is_success, result


def run_script():
    result = TOOLS["run_python"]("script.py")
    assert result.value is not None, result


def measure_sandbox(column, run_count):
    backend.get_verified_launcher.cache_clear()
    backend.get_verified_launcher()  # Its build and its self-test are not timed.
    for file_count in SCRIPT_FILE_COUNTS:
        row = f"A script among {file_count:,} files"
        with create_workspace(file_count, line_count=80) as workspace:
            (workspace / "script.py").write_text("print(1)")
            for _ in range(run_count):
                transaction.get_workspace_copy.cache_clear()  # This deletes the copy.
                yield f"{row}, first run", column, measure_ms(run_script)
                yield f"{row}, later run", column, measure_ms(run_script)
    with create_workspace(10):
        for count in [0, 100] * run_count:
            yield f"code_action, {count} calls", column, measure_ms(run_code, count)


def stream_markdown():
    text = MARKDOWN * (MARKDOWN_LINE_COUNT // MARKDOWN.count("\n"))
    terminal_env = dict(TTY_COMPATIBLE="1", TERM="xterm", COLUMNS="80", LINES="24")
    with (
        set_environment(**terminal_env),
        redirect_stdout(io.StringIO()),
        markdown_stream.MarkdownStream() as stream,
    ):
        for delta in fake_provider.split_into_deltas(text):
            stream.write(delta)


def measure_tools(args):
    if backend.has_landlock():
        yield from measure_sandbox("Linux sandbox, ms", args.runs)
    with backend.PREFER_WASM.set(True):
        yield from measure_sandbox("WebAssembly, ms", args.runs)
    backend.get_verified_launcher.cache_clear()

    with create_workspace(0) as workspace, fake_provider.Server(PageHandler) as server:
        for index in range(LISTED_FILE_COUNT):
            (workspace / f"{index}.txt").touch()
        for _ in range(args.runs):
            row = f"list_files, {LISTED_FILE_COUNT:,} files"
            yield row, "In process, ms", measure_ms(call_tool, "list_files")
            row = f"curl, {PAGE_SIZE_BYTES:,} bytes of HTML"
            yield row, "In process, ms", measure_ms(call_tool, "curl", url=server.url)
            row = f"Streamed Markdown, {MARKDOWN_LINE_COUNT:,} lines"
            yield row, "In process, ms", measure_ms(stream_markdown)


# ---- workspace: the coding lessons, among many files ---------------------------------


def measure_session():
    """Yield (row, ms). Each call is one turn, watched as in the everything lesson."""
    journal = changes.Journal([])
    tools = {
        name: journal.watch_tool(name, tool)
        for name, tool in coding.CODING_TOOLS.items()
    }

    def measure_turn(name, **arguments):
        run_turn = journal.wrap_run(partial(call_tool, name, tools, **arguments))
        return measure_ms(run_turn)

    yield "search, literal", measure_turn("search", text="absent")
    yield "search, regex", measure_turn("search", text=r"line \d+x$", regex=True)
    yield "shell, first call", measure_turn("shell", command="true")
    yield "shell, later call", measure_turn("shell", command="true")
    with set_environment(AGENT_YES="yes"):  # An approval adds two scans.
        yield "shell, later call with --yes", measure_turn("shell", command="true")
    yield "shell, creating a file", measure_turn("shell", command="echo a > new.txt")
    yield "edit_file", measure_turn("edit_file", path="new.txt", old="a", new="b")
    yield "/undo of edit_file", measure_ms(journal.undo_turn, "")
    yield "/undo of shell", measure_ms(journal.undo_turn, "")
    with closing(sqlite3.connect(":memory:")) as database:
        yield "retrieval index", measure_ms(retrieval.Index, database)


def measure_workspace(args):
    for file_count in args.files:
        with create_workspace(file_count):
            for _ in range(args.runs):
                for row, duration_ms in measure_session():
                    yield row, f"{file_count:,} files, ms", duration_ms


# ---- model: a real model's latency ---------------------------------------------------

# Each step adds about as many tokens as a short tool result, and gets a one-word reply.
PROMPT = "Reading {}: " + "the sensor reports a steady value. " * 8 + "Reply only: OK"


def measure_model(args):
    command = [*AGENT_COMMAND, "--model", args.model]
    for _ in range(args.runs):  # With no input, the REPL exits at its first prompt.
        start_ms = measure_ms(subprocess.check_output, command, input=b"")
        yield args.model, "Time to the prompt, ms", start_ms
    model = connect(args.model, temperature=0)
    messages = [{"role": "system", "content": SYSTEM_PROMPT}]
    for column in ["First reply, ms"] + ["A later step, ms"] * args.runs:
        messages.append({"role": "user", "content": PROMPT.format(len(messages))})
        yield args.model, column, measure_ms(ask, model, messages, SCHEMAS)
        messages.append({"role": "assistant", "content": "OK"})


# ---- The command line ----------------------------------------------------------------

SCENARIOS = {
    "overhead": measure_overhead,
    "tools": measure_tools,
    "workspace": measure_workspace,
    "model": measure_model,
}


def format_median(values):
    if not values:
        return ""
    median = statistics.median(values)
    return f"{median:.1f}" if median < 100 else f"{median:,.0f}"


def print_table(title, samples):
    values_by_cell = defaultdict(list)
    for row, column, value in samples:
        values_by_cell[row, column].append(value)
    columns = dict.fromkeys(column for _, column in values_by_cell)
    print("|", " | ".join([title, *columns]), "|")
    print("|---" * (len(columns) + 1) + "|")
    for row in dict.fromkeys(row for row, _ in values_by_cell):
        cells = [format_median(values_by_cell[row, column]) for column in columns]
        print("|", " | ".join([row, *cells]), "|")


def parse_count(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("scenario", choices=SCENARIOS)
    add("--runs", type=parse_count, default=5, help="samples of each figure (5)")
    add(
        "--files",
        type=parse_count,
        nargs="+",
        default=[10_000, 100_000],
        help="file counts for `workspace` (10000 100000)",
    )
    add("--model", default="local", help="model spec for `model` (local)")
    args = parser.parse_args(argv)
    print_table(args.scenario, SCENARIOS[args.scenario](args))


if __name__ == "__main__":
    main()
