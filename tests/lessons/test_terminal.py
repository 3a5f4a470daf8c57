import re
import threading
from pathlib import Path

import pytest

from tests.fake_provider import ProviderHandler, Reply, build_call_reply

pytest.importorskip("rich")
pyte = pytest.importorskip("pyte")
from lessons.terminal import Display, run_lesson  # noqa: E402
from simple_agent import note, run  # noqa: E402

# A program that stacks `Display` with other lessons. Each test appends statements.
PROGRAM = """
from lessons import code_action
from lessons.helpers.messages import build_reply
from lessons.helpers.repl import hide_answers
from lessons.terminal import Display
from simple_agent import connect, note, run

tools = {"run_code": lambda code: "42"}
display = Display(tools)
model = display.stream_replies(connect("chat:m"))
messages = [{"role": "user", "content": "go"}]
"""


class Screen:
    """Emulates a terminal of 80 columns and 24 rows, with its scrollback."""

    def __init__(self, child):
        self.child = child
        self.screen = pyte.HistoryScreen(80, 24, history=10_000)
        self.stream = pyte.ByteStream(self.screen)

    def get_text(self):
        rows = [
            *self.screen.history.top,
            *map(self.screen.buffer.__getitem__, range(24)),
        ]
        lines = ["".join(row[column].data for column in range(80)) for row in rows]
        return "\n".join(line.rstrip() for line in lines).rstrip()

    def wait_for_text(self, text):
        while text not in self.get_text():
            self.stream.feed(self.child.read_nonblocking(100_000))

    def read_until_exit(self):
        self.stream.feed(self.child.read())
        return self.get_text()


@pytest.fixture
def resume_event(server):
    """The server stalls before the last 3 events of a stream, until this is set."""
    event = threading.Event()

    class StallingHandler(ProviderHandler):
        def write_response(self, status, body, headers):
            index = len(body.rsplit(b"data:", 3)[0])
            headers = headers | {"content-length": len(body)}
            super().write_response(status, body[:index], headers)
            event.wait(30)
            self.wfile.write(body[index:])

    server.RequestHandlerClass = StallingHandler
    yield event
    event.set()


def spawn_task(spawn_terminal):
    return Screen(spawn_terminal("-m", "lessons.terminal", "--model=chat:m", "go"))


def test_input_completion_history_and_cost(server, spawn_terminal, workspace):
    (workspace / "notes.txt").write_text("[red]kept[/red] \x1b[31337m")
    answer = "**Bold** List<String> &#27;[7 \x1b[2J dummy-openai-key"
    server.script += [build_call_reply("read_file", path="notes.txt"), answer, "two"]
    child = spawn_terminal("-m", "lessons.terminal")
    screen = Screen(child)
    screen.wait_for_text("you>")
    child.send("one\x1b\rread not\t")
    screen.wait_for_text("read notes.txt")
    child.send("\r")
    screen.wait_for_text("20 in, 10 out, 2 request(s)\nyou>")
    child.send("\x1b[A")
    screen.wait_for_text("request(s)\nyou> one")
    child.send("\r")
    screen.wait_for_text("two\n    tokens | 10 in, 5 out, 1 request(s)\nyou>")
    child.send("/cost\r/quit\r")
    text = screen.read_until_exit()
    assert r"│ [red]kept[/red] \x1b[31337m" in text
    assert text.count(r"Bold List<String> &#27;[7 \x1b[2J [redacted API key]") == 1
    assert "Total: 30 in, 15 out, 3 request(s)" in text and child.wait() == 0
    assert server.requests[-1].text.count("one\\nread notes.txt") == 2


def test_tall_answer_streams_with_each_line_once(server, resume_event, spawn_terminal):
    items = "".join(f"- row{index}\n" for index in range(30))
    table = "".join(f"| row{index} |\n" for index in range(30, 60))
    code = "".join(f"row{index} = 1\n" for index in range(60, 120))
    server.script.append(f"{items}\n| h |\n|---|\n{table}\n```python\n{code}```\n\n\n")
    screen = spawn_task(spawn_terminal)
    screen.wait_for_text("row119 = 1")
    resume_event.set()
    text = screen.read_until_exit()
    assert re.findall(r"row(\d+)", text) == [str(index) for index in range(120)]
    assert "• row0" in text and "│ row30 │" in text and "`" not in text


def test_ctrl_c_leaves_the_partial_answer(server, resume_event, spawn_terminal):
    server.script.append("alphabet " * 300 + "omega" + "XXXXX")
    screen = spawn_task(spawn_terminal)
    screen.wait_for_text("omega")
    screen.child.sendintr()
    text = screen.read_until_exit()
    assert text.count("alphabet") == 300
    assert text.endswith("omega\n   stopped | Interrupted")
    assert screen.child.wait() == 130 and not screen.screen.cursor.hidden


@pytest.mark.parametrize(
    ("statements", "script", "expected"),
    [
        (  # A wrapper shows the answer later, as `loop_guard --check` does.
            "run(messages, model, tools, hide_answers(display.show))\n"
            "note('guard', 'passed'), display.show(messages[-1])",
            ["Fixed"],
            "Fixed\n     guard | passed",
        ),
        (
            "model(messages, []), display.show(build_reply('**Replaced**'))",
            ["Draft"],
            "Draft\nReplaced",
        ),
        (
            "display.show(code_action.parse_reply(model(messages, [])))",
            ["Sum:\n<execute>\nif x:\n\n    # `a`\n    y = 2*3*4\n</execute>"],
            "Sum:\n<execute>\nif x:\n\n    # `a`\n    y = 2*3*4\n</execute>\n"
            "      call | run_code(...)",
        ),
    ],
    ids=["delayed", "replaced", "converted to a call"],
)
def test_wrapped_reply_is_shown_once(
    server, spawn_terminal, statements, script, expected
):
    server.script += script
    Path("program.py").write_text(PROGRAM + statements)
    assert Screen(spawn_terminal("program.py")).read_until_exit() == expected


def test_only_a_failed_call_gets_a_red_panel(server, spawn_terminal, workspace):
    (workspace / "log").write_text("Error: only the text of a file")
    server.script += [
        build_call_reply("read_file", path=name) for name in ("log", "missing")
    ]
    server.script.append("done")
    child = spawn_terminal("-m", "lessons.terminal", "go")
    green, red = b"32", b"31"
    assert re.findall(r"\[(\d+)m╭".encode(), child.read()) == [green, red]


def test_pipe_gets_the_plain_answer_once(server, run_agent):
    answer = "- **a** `b`\n" + "word " * 40
    server.script += [Reply("Listing.", [("list_files", {})]), answer]
    result = run_agent("go", main=run_lesson)
    assert result.out == answer + "\n" and "word" not in result.err
    assert "assistant | Listing.\n      call | list_files()" in result.err


def test_truncated_result_keeps_its_end(server, run_agent, workspace):
    (workspace / "log").write_text("line\n" * 1000 + "ValueError: last")
    server.script += [build_call_reply("read_file", path="log"), "done"]
    stderr = run_agent("go", main=run_lesson).err
    assert "cut from 1001 lines" in stderr and "ValueError: last" in stderr
    assert stderr.count("| line") == 7


def test_self_displaying_tool_is_shown_again_only_if_it_fails(capsys):
    def echo(text: str):
        note("echo", text)
        return text

    echo.is_self_displaying = True
    tools = {"echo": echo}
    calls = [
        {"id": "1", "name": "echo", "arguments": arguments}
        for arguments in ({"text": "hello"}, {})
    ]
    replies = iter([{"content": "", "calls": calls}, {"content": "done"}])
    run(
        [], lambda *_: {"role": "assistant"} | next(replies), tools, Display(tools).show
    )
    stderr = capsys.readouterr().err
    assert stderr.count("hello") == 1 and "tool | Error" in stderr


def test_step_is_shown_once_after_switching_to_the_human_model(server, run_agent):
    typed = '/model human\ngo\nascii("hi")\nDrawn\n'
    result = run_agent(typed=typed, main=run_lesson)
    assert result.out == "Drawn\n" and result.err.count("tool | ") == 1
