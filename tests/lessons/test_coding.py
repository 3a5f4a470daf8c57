import io
import os
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace

import pytest

import tools
from lessons import coding
from lessons.coding import CODING_TOOLS, edit_file, run_lesson, search
from simple_agent import PROVIDERS, Provider, dispatch
from tests.conftest import create_symlink
from tests.fake_provider import Reply, build_call_reply

LARGE_TEXT = "".join(f"value_{number:05} = 1\n" for number in range(11_000))  # 176 KB


def call_tool(name, **arguments):
    return dispatch({"name": name, "arguments": arguments}, tools.TOOLS | CODING_TOOLS)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_edit_keeps_line_endings_and_encoding(workspace, encoding, newline):
    (workspace / "a").write_text("café\none\ntwo\n", encoding, newline=newline)
    assert call_tool("edit_file", path="a", old="one\ntwo", new="€\n2\n3") == "Edited a"
    expected = "café\n€\n2\n3\n".replace("\n", newline).encode(encoding)
    assert (workspace / "a").read_bytes() == expected


@pytest.mark.parametrize(
    ("old", "new"), [("aa", ""), ("", "x"), ("z", "x"), ("é", "漢")]
)
def test_rejected_edit_changes_nothing(workspace, old, new):
    (workspace / "a").write_bytes(b"aaa \xe9")
    assert call_tool("edit_file", path="a", old=old, new=new).startswith("Error")
    assert (workspace / "a").read_bytes() == b"aaa \xe9"


def test_edit_spans_mixed_line_endings_and_must_change_the_text(workspace):
    (workspace / "a").write_bytes(b"one\r\ntwo\nthree\r\n")
    edit_file("a", "one\ntwo\nthree", "one\n2\nthree")
    assert (workspace / "a").read_bytes() == b"one\r\n2\nthree\r\n"
    with pytest.raises(ValueError, match="nothing was changed"):
        edit_file("a", "one", "one")


def test_edit_equals_str_replace_for_a_unique_match(workspace):
    rng = random.Random(0)
    for _ in range(150):
        text = "\n" + "".join(rng.choices("ab \n\\.*(#é", k=20))
        start, newline = rng.randrange(len(text)), rng.choice(["\n", "\r\n", "\r"])
        old, new = text[start : start + rng.randint(1, 4)], "\\1\nx"
        (workspace / "a").write_text(text, "utf-8", newline=newline)
        call_tool("edit_file", path="a", old=old, new=new)
        is_unique = text.find(old) == text.rfind(old)
        expected = (text.replace(old, new) if is_unique else text).replace(
            "\n", newline
        )
        assert (workspace / "a").read_bytes() == expected.encode()


def test_search_is_literal_and_follows_no_symlink(workspace, tmp_path):
    (tmp_path / "secret").write_text("a.*b")
    create_symlink(workspace / "link", tmp_path / "secret")
    create_symlink(workspace / "up", tmp_path)
    (workspace / "binary").write_bytes(b"\0a.*b")
    tools.write_file("src/a.py", "axb\nsay a.*b")
    assert call_tool("search", text="a.*b") == "src/a.py:2: say a.*b"
    assert call_tool("search", text="axb", path="src/a.py") == "src/a.py:1: axb"
    assert call_tool("search", text="a", path="missing").startswith("Error")
    assert search("a{9999999}").startswith("No match")


def test_search_skips_ignored_files_and_shortens_long_lines(workspace):
    for name in "node_modules/a.js", "build/a.js", "src/a.js":
        (workspace / name).parent.mkdir()
        (workspace / name).write_text("x" * 5000 + "needle" + "x" * 5000)
    (workspace / ".gitignore").write_text("*.[a-Z]*\nbuild/\n")
    (line,) = search("needle").splitlines()
    assert line.startswith("src/a.js:1: ...") and "needle" in line and len(line) < 300


def test_search_decodes_text_and_skips_binary_and_oversized_files(workspace):
    for encoding in "cp1252", "utf-16", "utf-8":
        (workspace / encoding).write_text("café", encoding)
    (workspace / "a.PDF").write_text("café", "utf-8")
    (workspace / "large").write_text("café" + " " * tools.MAX_BYTES, "utf-8")
    expected = ["cp1252:1: café", "utf-16:1: café", "utf-8:1: café"]
    assert search("café").splitlines() == expected
    assert "binary" in call_tool("search", text="café", path="a.PDF")


@pytest.mark.parametrize(
    "pattern", [r"^\s*a", r"b$", r"^$", r"\s+$", r"a\sb", r"(?i)A|c{2}", r"\ba\b"]
)
def test_regex_search_matches_line_by_line(workspace, pattern):
    rng = random.Random(0)
    for newline in ["\n", "\r\n", "\r"] * 10:
        lines = ["".join(rng.choices("abc ", k=rng.randrange(4))) for _ in range(8)]
        (workspace / "a").write_text("\n".join(lines) + "\n", newline=newline)
        expected = [
            f"a:{number}: {line}"
            for number, line in enumerate(lines, start=1)
            if re.search(pattern, line)
        ]
        result = search(pattern, regex=True)
        assert ([] if result.startswith("No match") else result.split("\n")) == expected


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("print(", "not a valid regular expression: missing )"),
        ("", "not empty"),
        ("a\nb", "single line"),
        ("(a{2000}){2000}", "counts in `text` are too large"),
    ],
)
def test_invalid_pattern_is_explained(pattern, expected):
    assert expected in call_tool("search", text=pattern, regex=True)


def test_backtracking_times_out_in_a_worker_thread(workspace, monkeypatch):
    monkeypatch.setattr(coding, "SEARCH_TIMEOUT_SECONDS", 1)
    (workspace / "1").write_text("aa")
    (workspace / "2").write_text("a" * 100 + "!")
    with ThreadPoolExecutor() as pool:
        future = pool.submit(copy_context().run, search, "^(a|aa)+$", regex=True)
    match, footer = future.result().splitlines()
    assert match == "1:1: aa" and footer.startswith("[Incomplete: timed out")


def test_timeout_is_not_reported_as_no_match(workspace, monkeypatch):
    monkeypatch.setattr(coding, "SEARCH_TIMEOUT_SECONDS", 0)
    (workspace / "a").write_text("text")
    assert search("absent").startswith("[Incomplete: timed out")


@pytest.mark.parametrize("match_count", [40, 41])
def test_search_reports_the_match_limit(workspace, match_count):
    (workspace / "a").write_text("x\n" * match_count)
    result = search("x")
    assert result.count(": x") == 40
    assert ("[Incomplete: more lines" in result) == (match_count > 40)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_read_lines_uses_the_line_numbers_of_search(workspace, newline):
    lines = [f"line {number} \f é" for number in range(1, 20_001)]
    (workspace / "a").write_bytes(newline.join(lines).encode())
    assert search("line 15000 ").startswith("a:15000: ")
    result = call_tool("read_lines", path="a", line=15000, context_lines=1)
    assert result.split("\n") == ["[lines 14999 to 15001 of a]", *lines[14998:15001]]
    for arguments in {"line": 0}, {"line": 20_001}, {"line": 1, "context_lines": 9999}:
        assert call_tool("read_lines", path="a", **arguments).startswith("Error")


def test_large_file_is_edited_without_being_read(server, run_agent, spec, workspace):
    (workspace / "a.py").write_text(LARGE_TEXT)
    server.script += [
        build_call_reply("search", text=r"^value_0*9000\b", regex=True),
        build_call_reply("read_lines", path="a.py", line=9001),
        build_call_reply("edit_file", path="a.py", old="09000 = 1", new="09000 = 2"),
        build_call_reply("write_file", path="a.py", content=LARGE_TEXT),
        "done",
    ]
    assert run_agent("go", "--model", spec, main=run_lesson).out == "done\n"
    request = server.requests[-1]
    assert "a.py:9001: value_09000" in request.text and "value_09030" in request.text
    assert "you have not read all" in request.text
    assert server.requests[3].size < 20_000
    expected = LARGE_TEXT.replace("09000 = 1", "09000 = 2")
    assert (workspace / "a.py").read_text() == expected


def test_large_file_takes_four_pages_and_is_not_replaced_unread(workspace):
    (workspace / "a").write_text(LARGE_TEXT, newline="\n")
    pages = []
    for offset in range(0, 200_000, 50_000):
        assert "not read all" in call_tool("write_file", path="a", content=LARGE_TEXT)
        result = call_tool("read_file", path="a", offset=offset)
        pages.append(result.partition("\n[read_file: ")[0])
    assert "".join(pages) == LARGE_TEXT
    edit_file("a", "09000 = 1", "09000 = 2")
    assert call_tool("write_file", path="a", content=LARGE_TEXT).startswith("Wrote")


def test_page_size_follows_the_model(server, run_agent, workspace, monkeypatch):
    monkeypatch.setitem(PROVIDERS, "ollama", Provider(f"{server.url}/v1"))
    (workspace / "a").write_text(LARGE_TEXT)
    server.script += [build_call_reply("read_file", path="a"), "done"] * 2
    run_agent("--model=ollama:m", typed="a\n/model chat:m\nb\n", main=run_lesson)
    assert server.requests[1].history[-1]["content"].endswith("offset=9800]")
    assert server.requests[3].history[-1]["content"].endswith("offset=50000]")


def test_larger_page_size_of_the_context_is_kept(workspace):
    (workspace / "a").write_text(LARGE_TEXT, newline="\n")
    with tools.CONTEXT.set(replace(tools.CONTEXT.get(), page_size_chars=10**6)):
        assert call_tool("read_file", path="a") == LARGE_TEXT


def test_shell_requires_approval(workspace):
    assert "needs approval" in call_tool("shell", command="echo x > a")
    assert not (workspace / "a").exists()


def test_shell_timeout_is_applied_and_bounded(auto_approve):
    assert call_tool("shell", command="echo hi").startswith("Exit status 0")
    command = 'python -c "import time; time.sleep(20)"'
    assert "Timed out after 1 s" in call_tool(
        "shell", command=command, timeout_seconds=1
    )
    assert "600" in call_tool("shell", command="echo hi", timeout_seconds=601)


def test_truncated_shell_result_keeps_its_status_and_end(auto_approve):
    command = """python -c "print('x' * 99999); exit('the real error')\""""
    result = call_tool("shell", command=command)
    assert result.startswith("Exit status 1\n") and len(result) <= 10_000
    assert result.endswith("the real error\n")


def test_shell_has_a_value_only_after_success(auto_approve):
    assert coding.shell("echo hi").value == "hi\n"
    assert coding.shell("exit 3").value is None


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("shell", {"command": "echo private"}),
        ("search", {"text": "private"}),
        ("read_lines", {"path": "a", "line": 1}),
        ("read_file", {"path": "a"}),
    ],
)
def test_output_counts_as_private_data(workspace, questions, name, arguments):
    (workspace / "a").write_text("private")
    assert "private" in call_tool(name, **arguments)
    tools.approve_destination("http://public.test/")
    assert "could carry private data" in questions[-1]


def test_file_that_begins_with_error_is_not_a_failure(server, run_agent, workspace):
    (workspace / "a.log").write_text("Error: disk full")
    server.script += [build_call_reply("read_file", path="a.log"), "done"]
    run_agent("go", "--model", "gemini:test", main=run_lesson)
    response = server.requests[-1].history[-1]["parts"][0]["functionResponse"]
    assert "error" not in response["response"] and "disk full" in str(response)


@pytest.mark.parametrize("flags", [[], ["--yes"]])
def test_command_and_output_are_shown_once(server, spawn_terminal, flags):
    calls = [("shell", {"command": "echo $((6 * 7))"}), ("list_files", {})]
    server.script += [Reply("Checking.", calls), "done"]
    child = spawn_terminal("-m", "lessons.coding", "go", *flags)
    child.logfile_read = transcript = io.BytesIO()
    if not flags:
        child.expect_exact("[y/N]")
        child.sendline("y")
    child.expect("done")
    for text in b"6 * 7", b"42\r\n", b"Exit status 0", b"Checking.", b"list_files()":
        assert transcript.getvalue().count(text) == 1


def test_refused_command_and_its_error_are_shown_once(server, run_agent):
    server.script += [Reply("Checking.", [("shell", {"command": "echo hi"})]), "done"]
    result = run_agent("go", main=run_lesson)
    for text in "Checking.", "echo hi", "needs approval":
        assert result.err.count(text) == 1
    assert result.out == "done\n"


def test_shell_inherits_home_but_no_api_key(auto_approve):
    os.environ["OPENAI_API_KEY"] = "hunter2"
    source = "import os; print(1 + 1, os.environ['HOME'], os.getenv('OPENAI_API_KEY'))"
    result = coding.shell(f'"{sys.executable}" -c "{source}"')
    assert result == f"Exit status 0\n2 {os.environ['HOME']} None\n"
    assert "café Привет" in coding.shell("echo café Привет")


def test_rename_may_change_only_case_and_search_uses_forward_slashes():
    tools.write_file("d/a.txt", "text")
    coding.move("d/a.txt", "d/A.txt")
    assert search("text") == "d/A.txt:1: text"
