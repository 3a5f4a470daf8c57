"""The lessons in combination, and the rules that every lesson follows."""

import ast
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox import VENV_PYTHON
from simple_agent import PROVIDERS, Provider
from tests.conftest import ROOT, create_symlink, needs_git, posix_only
from tests.fake_provider import Reply, build_call_reply
from tools import CONTEXT

for library in "rich", "prompt_toolkit", "ddgs", "pypdf", "mcp", "opentelemetry.sdk":
    pytest.importorskip(library)
from lessons.everything import PARSER, run_lesson  # noqa: E402

LESSON_PATHS = sorted((ROOT / "lessons").glob("[!_]*.py"))
# A plain text answer is not enough to run the other lessons.
REPL_LESSON_NAMES = sorted(
    {path.stem for path in LESSON_PATHS}
    - {"mcp_tools", "evals", "structured", "replay", "constrained_decoding"}
)
SMALL_MODEL_FLAGS = ("--model=chat:m", "--small-models")


def build_code_reply(code):
    return f"<execute>{code}</execute>"


def get_last_text(request):
    return request.history[-1]["content"]


@pytest.fixture(params=["ollama", "lmstudio"])
def local_spec(request, server, monkeypatch):
    monkeypatch.setitem(PROVIDERS, request.param, Provider(f"{server.url}/v1"))
    return f"{request.param}:m"


# ---- Native tool calls ---------------------------------------------------------------


def test_check_policy_toolbox_undo_and_memory_combine(
    server, run_agent, spec, workspace
):
    (workspace / "sum.py").write_text("def add(a, b): return a - b\n")
    (workspace / "check.py").write_text("from sum import add; assert add(1, 1) == 2")
    reads = [("search", {"text": "def add"}), ("read_file", {"path": "sum.py"})]
    writes = [("remember", {"fact": "Likes tea"}), ("load_tool", {"name": "get_time"})]
    server.script += [Reply(calls=reads), "Looks fine"]
    server.script += [
        build_call_reply("edit_file", path="sum.py", old="a - b", new="a + b")
    ]
    server.script += [
        Reply(calls=writes),
        build_call_reply("get_time"),
        "Fixed",
        "Hello",
    ]
    flags = ["--model", spec, "--check", "check.py", "--deny", "get_time", "--yes"]
    typed = "fix it\n/save chat.json\n/undo\n/help\n"
    result = run_agent(*flags, typed=typed, main=run_lesson)

    assert result.out == "Fixed\n" and "a - b" in (workspace / "sum.py").read_text()
    for text in "+def add(a, b): return a + b", "denied get_time", "/undo  ", "/load  ":
        assert text in result.err
    assert "AssertionError" in Path("chat.json").read_text()
    run_agent("hi", "--model", spec, main=run_lesson)
    assert "Likes tea" in server.requests[-1].text


@needs_git
def test_failing_test_is_fixed_and_undone_in_a_terminal(server, spawn_terminal):
    def run_git(*argv):
        identity = ["-c", "user.name=a", "-c", "user.email=a@a.test"]
        return subprocess.check_output(["git", *identity, *argv], text=True)

    padding = "".join(f"NAME_{number} = 'some padding'\n" for number in range(5000))
    Path("big.py").write_text(f"{padding}def add(a, b):\n    return a - b\n")
    Path("test_big.py").write_text("import big\ndef test(): assert big.add(1, 1) == 2")
    Path("AGENTS.md").write_text("BE TIDY")
    run_git("init", "-q")
    run_git("add", ".")
    run_git("commit", "-qm", "first")

    pytest_call = build_call_reply(
        "shell", command=f"{shlex.quote(sys.executable)} -m pytest -q"
    )
    server.script += [build_call_reply("shell", command="rm big.py"), pytest_call]
    server.script += [build_call_reply("search", text="def add")]
    server.script += [build_call_reply("read_lines", path="big.py", line=5001)]
    server.script += [
        build_call_reply("edit_file", path="big.py", old="a - b", new="a + b")
    ]
    server.script += [
        pytest_call,
        build_call_reply("remember", fact="It uses pytest"),
        "- Fixed",
    ]
    child = spawn_terminal("-m", "lessons.everything", "--workspace", ".")
    for expected, typed in [
        ("you>", "fix the failing test"),
        ("rm big.py.*refuse>", "Keep that file"),
        ("pytest -q.*refuse>", "always"),
        ("1 passed.*•.*Fixed.*80 in, 40 out, 8 request.*you>", "/diff"),
        (r"/diff \|.*\+    return a \+ b.*you>", "/undo"),
        ("I undid.*you>", "/quit"),
    ]:
        child.expect(expected.encode())
        child.sendline(typed)
    assert child.read() and child.wait() == 0 and run_git("status", "--short") == ""
    assert server.requests[0].body["stream"]
    assert "BE TIDY" in server.requests[0].text
    assert "Keep that file" in server.requests[1].text


def test_cost_counts_subagents_and_summaries_once(server, run_agent):
    server.script += [build_call_reply("delegate", question="?"), "A finding", "FIRST"]
    server.script += ["SECOND", "A summary"]
    for flags in [], ["--summary-model=chat:cheap"]:
        script = server.script.copy()
        result = run_agent(*flags, typed="a\nb\n/compact\n/cost\n", main=run_lesson)
        assert "tokens | 30 in, 15 out, 3 request(s)" in result.err
        assert "tokens | 10 in, 5 out, 1 request(s)" in result.err
        assert "Total: 50 in, 25 out, 5 request(s)" in result.err
        server.script += script


def test_subagent_and_summary_are_not_streamed(server, spawn_terminal):
    server.script += [
        build_call_reply("delegate", question="?"),
        "A finding",
        "FIRST",
        "A summary",
    ]
    child = spawn_terminal("-m", "lessons.everything")
    for expected, typed in ("you>", "go"), ("FIRST.*you>", "/compact"):
        child.expect(expected)
        child.sendline(typed)
    child.expect("The list went")
    is_streamed = ["stream" in request.body for request in server.requests]
    assert is_streamed == [True, False, True, False]


def test_cycle_is_detected_across_compactions(server, run_agent, workspace):
    for name in "abc":
        (workspace / name).write_text(name * 9000)
    calls = iter([build_call_reply("read_file", path=name) for name in "abc"] * 9)
    server.script += [lambda request: next(calls) if request.tools else "Summary"] * 30
    result = run_agent("go", "--compact-at=60000", main=run_lesson)
    assert "Compacting" in result.err and "repeating itself" in result.err


def test_task_survives_compaction_after_a_failed_check(server, run_agent, workspace):
    (workspace / "check.py").write_text("open('fixed')")
    steps = ["done", *[build_call_reply("ascii", text=text * 40) for text in "abcdef"]]
    steps += [build_call_reply("write_file", path="fixed", content=""), "done"]
    server.script += [lambda request: steps.pop(0) if request.tools else "Summary"] * 40
    flags = ["--check=check.py", "--compact-at=2000", "--yes"]
    assert "Compacting" in run_agent("THE TASK", *flags, main=run_lesson).err
    for request in server.requests:
        assert "THE TASK" in request.text or not request.tools


def test_continue_resumes_a_compacted_conversation(server, run_agent, spec):
    server.script += ["FIRST", "SECOND", "A summary", "THIRD", "FOURTH"]
    run_agent("--model", spec, typed="/compact\na\nb\n/compact\nc\n", main=run_lesson)
    result = run_agent("d", "--model", spec, "--continue", main=run_lesson)
    assert result.out == "FOURTH\n"
    text = server.requests[-1].text
    assert "FIRST" not in text and re.search("A summary.*SECOND.*THIRD", text)


def test_continue_includes_an_undo(server, run_agent):
    server.script += [
        build_call_reply("write_file", path="a", content="x"),
        "done",
        "ok",
    ]
    run_agent(typed="go\n/undo\n", main=run_lesson)
    run_agent("hi", "--continue", main=run_lesson)
    assert "I undid the changes to: a" in server.requests[-1].text


def test_load_does_not_restore_a_forgotten_fact(server, run_agent):
    server.script += [build_call_reply("remember", fact="PIN 4321"), "ok"]
    server.script += ["ok", build_call_reply("forget", id=1), "ok", "ok"]
    run_agent("go", main=run_lesson)
    run_agent(typed="hi\n/save c.json\nforget it\n/load c.json\nhi\n", main=run_lesson)
    assert "4321" in server.requests[2].text and "4321" not in server.requests[-1].text
    assert "4321" not in Path("c.json").read_text()


def test_delete_needs_approval(server, run_agent, workspace):
    (workspace / "a").touch()
    server.script += [build_call_reply("delete", path="a"), "done"]
    assert "needs approval" in run_agent("go", main=run_lesson).err
    assert (workspace / "a").exists()


@pytest.mark.parametrize("name", ["read_file", "read_lines", "search"])
@pytest.mark.parametrize("flag", ["--ask", "--deny"])
def test_rule_on_a_reading_tool_covers_every_reader(
    server, run_agent, workspace, flag, name
):
    (workspace / "a.py").write_text("print('PRIVATE')")
    calls = [
        ("read_file", {"path": "a.py"}),
        ("read_lines", {"path": "a.py", "line": 1}),
        ("search", {"text": "print"}),
        ("run_python", {"path": "a.py"}),
        ("shell", {"command": "python a.py"}),
    ]
    server.script += [Reply(calls=calls), "done"]
    result = run_agent("go", flag, name, "--allow=shell", main=run_lesson)
    assert result.out == "done\n" and f"{flag} also covers" in result.err
    expected_error = "needs approval" if flag == "--ask" else "has denied"
    assert server.requests[-1].text.count(expected_error) == len(calls)
    assert "PRIVATE" not in server.requests[-1].text


def test_only_a_flag_allows_shell(server, run_agent):
    reply = Reply(calls=[("shell", {"command": "echo it ran"}), ("list_files", {})])
    server.script += [reply, "done"] * 2
    assert "approval" not in run_agent("go", "--allow", "shell", main=run_lesson).err
    Path(".env").write_text("ALLOW_TOOLS=shell,list_files")
    assert run_agent("go", main=run_lesson).err.count("needs approval") == 1


def test_mcp_skills_and_subagents_combine(server, run_agent, workspace):
    (workspace / "skills/tea").mkdir(parents=True)
    (workspace / "skills/tea/SKILL.md").write_text("---\ndescription: Tea\n---\nSTEEP")
    command = shlex.join([sys.executable, str(ROOT / "tests/lessons/mcp_server.py")])
    server.script += [Reply(calls=[("load_skill", {"name": "tea"}), ("mcp_link", {})])]
    server.script += [
        build_call_reply("delegate", question="?"),
        build_call_reply("search", text="a"),
        "None",
    ]
    server.script += ["done"]
    flags = ["--mcp", command, "--allow", "mcp_link", "--deny", "search"]
    assert run_agent("go", *flags, main=run_lesson).out == "done\n"
    assert "denied search" in server.requests[-2].text
    for text in "STEEP", "BE GENTLE", "report.txt":
        assert text in server.requests[-1].text


@pytest.mark.parametrize("has_instructions", [False, True])
def test_instructions_stay_private_after_a_reset(
    server, run_agent, workspace, has_instructions
):
    if has_instructions:
        (workspace / "AGENTS.md").write_text("BE TIDY")
    server.script.append("done")
    assert run_agent(typed="/reset\ngo\n", main=run_lesson).out == "done\n"
    assert bool(CONTEXT.get().private_sources) == has_instructions


def test_help_describes_the_program_and_every_flag(run_agent):
    assert "A coding assistant" in run_agent("--help", main=run_lesson).out
    assert [action.dest for action in PARSER._actions if not action.help] == []


# ---- Context sizes -------------------------------------------------------------------


@pytest.mark.parametrize("flags", [[], ["--no-small-models"]])
def test_local_model_uses_native_calls(server, run_agent, local_spec, flags):
    server.script.append("done")
    flags = [*flags, "--model", local_spec, "--temperature=0"]
    assert run_agent("go", *flags, main=run_lesson).out == "done\n"
    (request,) = server.requests
    assert "read_file" in request.tools and "run_code" not in request.text
    assert request.body["temperature"] == 0


def test_page_size_follows_the_model(server, run_agent, workspace, local_spec):
    (workspace / "big").write_text("x" * 175_000)
    server.script += [build_call_reply("read_file", path="big"), "done"] * 2
    typed = "a\n/model chat:m\nb\n"
    run_agent("--model", local_spec, typed=typed, main=run_lesson)
    assert get_last_text(server.requests[1]).endswith("offset=9800]")
    assert get_last_text(server.requests[3]).endswith("offset=50000]")
    assert len(get_last_text(server.requests[3])) > 50_000


def test_local_model_is_compacted_within_its_context(
    server, run_agent, workspace, local_spec
):
    (workspace / "big").write_text("word " * 35_000)
    offsets = range(0, 98_000, 9_800)
    steps = [
        *(
            build_call_reply("read_file", path="big", offset=offset)
            for offset in offsets
        ),
        "ok",
    ]
    server.script += [lambda request: steps.pop(0) if request.tools else "Summary"] * 30
    assert run_agent("go", "--model", local_spec, main=run_lesson).out == "ok\n"
    # At 3 bytes a token, 4,096 of the 16,384 tokens remain for the reply.
    assert max(request.size for request in server.requests) < 3 * (16_384 - 4_096)


def test_page_fits_under_a_low_threshold(server, run_agent, workspace):
    (workspace / "big").write_text("x" * 175_000)
    server.script += [build_call_reply("read_file", path="big"), "done"]
    run_agent("go", "--model=chat:m", "--compact-at=3000", main=run_lesson)
    assert get_last_text(server.requests[1]).endswith("offset=2000]")


# ---- --small-models ------------------------------------------------------------------


def test_without_requires_small_models(server, run_agent):
    result = run_agent("go", "--without=example", main=run_lesson)
    assert result.status == 2 and "needs --small-models" in result.err


def test_diff_and_undo_cover_code(server, run_agent, workspace):
    (workspace / "a").write_text("old\n")
    code = "open('a', 'w').write('new'); write_file('b', 'added')"
    server.script += [build_code_reply(code), "done"]
    result = run_agent(*SMALL_MODEL_FLAGS, typed="go\n/diff\n/undo\n", main=run_lesson)
    assert re.search(r"(?s)/diff \|.*-old.*\+new.*\+added.*I undid", result.err)
    assert (workspace / "a").read_text() == "old\n" and not (workspace / "b").exists()
    request = server.requests[0]
    assert request.tools == [] and request.body["temperature"] == 0.4


def test_loaded_tool_is_callable_from_code_under_the_policy(
    server, run_agent, workspace
):
    (workspace / "a").write_text("one two three")
    lines = [
        "load_tool('count_words'), load_tool('get_time')",
        "print('COUNT', count_words('a')); get_time()",
    ]
    server.script += [*map(build_code_reply, lines), "done"]
    run_agent("go", *SMALL_MODEL_FLAGS, "--deny=get_time", main=run_lesson)
    assert "count_words(path: str)" in server.requests[1].text
    assert re.search(
        "(?s)COUNT [^\n]*3.*denied get_time", get_last_text(server.requests[2])
    )


@pytest.mark.parametrize("name", ["run_code", "run_python", "write_file", "read_file"])
@pytest.mark.parametrize("flag", ["--ask", "--deny"])
def test_code_cannot_bypass_the_policy(server, run_agent, workspace, flag, name):
    (workspace / "a.txt").write_text("PRIVATE")
    code = "print(open('a.txt').read()); open('b', 'w')"
    server.script += [build_call_reply("run_code", code=code), "done"]
    result = run_agent("go", *SMALL_MODEL_FLAGS, flag, name, main=run_lesson)
    assert ("needs approval" if flag == "--ask" else "no tool run_code") in result.err
    assert "PRIVATE" not in server.requests[-1].text and not (workspace / "b").exists()
    assert bool(server.requests[0].tools) == (flag == "--deny")


@pytest.mark.parametrize("flags", [[], ["--ask=read_file"], ["--deny=read_file"]])
def test_preview_obeys_the_policy(server, run_agent, workspace, flags):
    (workspace / "a.txt").write_text("PRIVATE")
    server.script.append("done")
    result = run_agent("Read a.txt", *SMALL_MODEL_FLAGS, *flags, main=run_lesson)
    assert result.out == "done\n"
    assert ("PRIVATE" in server.requests[0].text) == (not flags)


def test_partly_previewed_file_is_not_overwritten(server, run_agent, workspace):
    (workspace / "a.txt").write_text("line\n" * 1000)
    server.script += [build_code_reply("write_file('a.txt', 'x' * 5000)"), "done"]
    result = run_agent("Change a.txt", *SMALL_MODEL_FLAGS, main=run_lesson)
    assert "you have not read all of a.txt" in result.err


def test_preview_is_neither_saved_nor_lost_in_compaction(server, run_agent, workspace):
    (workspace / "a.txt").write_text("FILE TEXT")
    server.script += ["FIRST", "SECOND", "A summary", "THIRD", "FOURTH"]
    typed = "hi\nRead a.txt\n/save c.json\n/compact\nthanks\n"
    result = run_agent(*SMALL_MODEL_FLAGS, typed=typed, main=run_lesson)
    assert result.out == "FIRST\nSECOND\nTHIRD\n"
    assert "FILE TEXT" in server.requests[3].text
    saved_messages = json.loads(Path("c.json").read_text())
    assert saved_messages[3] == {"role": "user", "content": "Read a.txt"}

    result = run_agent("Show a.txt", *SMALL_MODEL_FLAGS, "--continue", main=run_lesson)
    assert result.out == "FOURTH\n"
    assert re.search("A summary.*THIRD.*FILE TEXT", server.requests[-1].text)


def test_subagent_called_from_code_reads_in_pages(server, run_agent, workspace):
    (workspace / "big").write_text("x" * 175_000)
    server.script += [
        build_code_reply("delegate('?')"),
        build_call_reply("read_file", path="big"),
    ]
    server.script += ["A finding", "done"]
    assert run_agent("go", *SMALL_MODEL_FLAGS, main=run_lesson).out == "done\n"
    assert get_last_text(server.requests[2]).endswith("offset=9800]")


@posix_only
def test_code_can_run_the_interpreter_that_the_prompt_names(
    server, run_agent, workspace
):
    (workspace / VENV_PYTHON).parent.mkdir(parents=True)
    (workspace / ".venv/pyvenv.cfg").touch()
    create_symlink(workspace / VENV_PYTHON, sys.executable)

    def call_interpreter(request):
        python = re.search("use shell, with (.*)", request.history[0]["content"])[1]
        return build_code_reply(f"shell({f'{python} -V'!r})")

    server.script += [call_interpreter, "done"]
    run_agent("go", *SMALL_MODEL_FLAGS, "--allow=shell", main=run_lesson)
    assert "Python 3." in get_last_text(server.requests[1])


# ---- Every lesson --------------------------------------------------------------------


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("name", REPL_LESSON_NAMES)
def test_lesson_runs_on_every_provider_and_with_no_key(
    server, run_agent, monkeypatch, name
):
    def run_module(argv):
        monkeypatch.setattr(sys, "argv", [__file__, *argv])
        runpy.run_module(f"lessons.{name}", run_name="__main__")

    server.script += ["one", "two", "three"]
    typed = "a\n/model chat:m\nb\n/model gemini\nc\n/model human\nd\nfour\n"
    result = run_agent(typed=typed, main=run_module)
    assert (result.status, result.out) == (0, "one\ntwo\nthree\nfour\n")
    assert run_agent("--model", "nope", main=run_module).status == 2
    assert run_agent("--workspace", "~no-such-user/x", main=run_module).status == 2
    assert "--max-steps" in run_agent("--help", main=run_module).out


def test_missing_library_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ddgs", None)
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(ROOT / "lessons/web.py"))
    assert "--extra lessons" in capsys.readouterr().err


def list_imported_names(path):
    """Return the dotted name of each import of the form `from module import name`."""
    return [
        f"{node.module}.{alias.name}"
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    ]


def test_only_composite_lessons_import_a_lesson():
    paths = [*LESSON_PATHS, *(ROOT / "lessons/helpers").glob("*.py")]
    importers = {
        path.stem
        for path in paths
        for name in list_imported_names(path)
        if re.match(r"lessons\.(?!helpers)", name)
    }
    assert importers <= {"everything", "terminal", "evals", "small_models"}


def test_no_lesson_imports_a_private_name():
    names = [name for path in LESSON_PATHS for name in list_imported_names(path)]
    assert [name for name in names if "._" in name] == []
