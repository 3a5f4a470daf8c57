"""The files and commands of docs/build-your-own.md, extracted from the page and run."""

import json
import os
import random
import re
import runpy
import shlex
from pathlib import Path

import pytest

from simple_agent import TEXT_WIDTH, dispatch
from tests.conftest import ROOT, run_interpreter
from tests.fake_provider import build_call_reply

PAGE = (ROOT / "docs/build-your-own.md").read_text("utf-8")
SOURCE_BY_FILE_NAME = dict(
    re.findall(r"(?s)Save [\w ]+ as `([\w.]+)`.*?```\w+\n(.*?)```", PAGE)
)
OUTPUT_BY_COMMAND = dict(
    re.findall(r"(?s)```sh\nuv run (.*?)\n```.*?```text\n(.*?)```", PAGE)
)
ENDLESS_ROWS = "WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t)"
NON_READ_STATEMENTS = [
    "DELETE FROM orders",
    "UPDATE products SET price_cents = 0 RETURNING id",
    "WITH t AS (SELECT 9) INSERT INTO orders (id) SELECT * FROM t",
    "REPLACE INTO customers VALUES (1, 'a', 'b')",
    "DROP TABLE orders",
    "ALTER TABLE orders RENAME TO sales",
    "CREATE TEMP TABLE copy AS SELECT * FROM orders",
    "CREATE VIRTUAL TABLE temp.search USING fts5(text)",
    "ATTACH 'other.db' AS other",
    "ATTACH 'file:shop.db?mode=rw' AS writable",
    "VACUUM",
    "VACUUM INTO 'copy.db'",
    "PRAGMA journal_mode = WAL",
    "PRAGMA writable_schema = ON",
    "BEGIN EXCLUSIVE",
    "ANALYZE",
    "SELECT load_extension('missing')",
    "SELECT 1; DELETE FROM orders",
]


@pytest.fixture(autouse=True)
def page_files(workspace, capsys):
    for file_name, source in SOURCE_BY_FILE_NAME.items():
        Path(file_name).write_text(source, "utf-8")
    runpy.run_path("create_database.py")
    assert capsys.readouterr().out == OUTPUT_BY_COMMAND["create_database.py"]


@pytest.fixture
def call_shop_tool():
    namespace = {"__file__": os.path.abspath("shop_agent.py"), "__name__": "shop_agent"}
    exec(SOURCE_BY_FILE_NAME["shop_agent.py"], namespace)

    def call_shop_tool(name, **arguments):
        return dispatch({"name": name, "arguments": arguments}, namespace["TOOLS"])

    return call_shop_tool


def read_files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def record_transcript(child, expected_transcript):
    """Type the transcript's input lines, and return what the terminal showed."""
    output = b""
    for prompt, line in re.findall(r"(?m)^(\w+>) (.*)", expected_transcript):
        # The line editor draws between the codes that toggle bracketed paste mode.
        child.expect_exact("\x1b[?2004h", timeout=120)
        output += child.before
        child.expect_exact(prompt)
        child.sendline(line)
        child.expect_exact("\x1b[?2004l")
        output += f"{prompt} {line}\n".encode()
    text = re.sub(r"\x1b\[[\d?;]*[A-Za-z]", "", (output + child.read()).decode())
    return "".join(f"{line.rstrip()}\n" for line in text.splitlines())


def test_every_code_block_is_extracted():
    block_count = len(re.findall(r"(?m)^```\w+", PAGE))
    assert block_count == len(SOURCE_BY_FILE_NAME) + 2 * len(OUTPUT_BY_COMMAND)
    assert (len(SOURCE_BY_FILE_NAME), len(OUTPUT_BY_COMMAND)) == (5, 4)


@pytest.mark.parametrize("script", ["shop_agent.py", "shop_evals.py"])
def test_transcript_matches_a_real_terminal(spawn_terminal, script):
    command = f"{script} --model human"
    expected = OUTPUT_BY_COMMAND[command]
    child = spawn_terminal(*shlex.split(command))
    transcript = record_transcript(child, expected)
    excerpts = re.split(r"(?m)^\.\.\.\n", expected)
    pattern = r"(?:.*\n)+?".join(map(re.escape, excerpts))
    assert re.search(pattern + r"\z", transcript), transcript
    assert child.wait() == 0


def test_example_tests_pass():
    command = "pytest --quiet test_shop_agent.py"
    process = run_interpreter("-m", *shlex.split(command))
    expected, _ = OUTPUT_BY_COMMAND[command].split(" in ")  # The duration varies.
    assert process.stdout.split()[:4] == expected.split(), process.stdout


def test_agent_sends_its_prompt_and_tools_to_each_api(server, spec):
    server.script += [build_call_reply("list_tables"), "Three tables"]
    process = run_interpreter("shop_agent.py", "--model", spec, typed="/reset\nhi\n")
    assert process.stdout == "Three tables\n", process.stderr
    request = server.requests[1]
    assert request.tools == ["list_tables", "describe_table", "run_query"]
    assert "Cancelled orders" in request.text
    assert "customers" in str(request.history[-1])


def test_evals_report_the_step_limit_and_continue(server):
    server.script += [build_call_reply("list_tables"), "$131.00", "Chen, with $72"]
    process = run_interpreter("shop_evals.py", "--model=chat:test", "--max-steps=1")
    assert "failed | Step limit" in process.stderr
    assert "Solved 2 of 3, in 3 requests and 45 tokens." in process.stdout


def test_evals_reject_the_wrong_top_customer(server):
    server.script += ["Oslo", "$131", "Bo spent the most, $148. Chen spent $72."]
    process = run_interpreter("shop_evals.py", "--model=chat:test")
    assert "Expected the answer to exclude 148, but" in process.stderr
    assert "Solved 2 of 3" in process.stdout
    assert process.returncode == 0


def test_ctrl_c_stops_the_evals_with_one_line(spawn_terminal):
    child = spawn_terminal("shop_evals.py", "--model=human")
    child.expect_exact("model>", timeout=120)
    child.sendintr()
    output = child.read().decode()
    assert "stopped | Interrupted" in output
    assert "Traceback" not in output and "Solved" not in output
    assert child.wait() == 130


def test_system_prompt_fits_80_columns():
    system_prompt = runpy.run_path(os.path.abspath("shop_agent.py"))["SYSTEM_PROMPT"]
    assert max(map(len, system_prompt.splitlines())) <= TEXT_WIDTH


def test_expected_answers_match_the_database(call_shop_tool):
    sql = """SELECT c.name, c.city, sum(quantity * price_cents) / 100 FROM orders
        JOIN customers c ON c.id = customer_id JOIN products p ON p.id = product_id
        WHERE status = 'shipped' GROUP BY c.id ORDER BY 3 DESC"""
    rows = json.loads(call_shop_tool("run_query", sql=sql))["rows"]
    assert rows == [["Chen", "Lima", 72], ["Ada", "Leeds", 51], ["Bo", "Oslo", 8]]
    tasks = SOURCE_BY_FILE_NAME["shop_tasks.toml"]
    for expected in '["Oslo"]', f"[{72 + 51 + 8}]", '["Chen", 72]':
        assert f"contains = {expected}" in tasks


def test_no_statement_changes_or_creates_a_file(call_shop_tool):
    initial_files = read_files()
    rng = random.Random(0)
    for statement in NON_READ_STATEMENTS * 5:
        prefix = rng.choice(["", ";", "/* SELECT */ ", "-- SELECT\n", "\n\t"])
        result = call_shop_tool("run_query", sql=prefix + statement)
        assert re.match("Error: .*(authoriz|one statement)", result), statement
    assert read_files() == initial_files


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (f"{ENDLESS_ROWS} SELECT n FROM t", "exceeds 5000 characters"),
        ("SELECT randomblob(1e9)", "too big"),
        (f"{ENDLESS_ROWS} SELECT n FROM t LIMIT 2", '"rows": [[1], [2]]'),
        ("SELECT rank() OVER (ORDER BY id) FROM products", "[[1], [2], [3]]"),
        ("SELECT 1 AS a, 2 AS a", '{"columns": ["a", "a"], "rows": [[1, 2]]}'),
        ("SELECT x'e800'", "can't decode byte"),
        ("SELECT hex(x'e800')", '"rows": [["E800"]]'),
        ("-- no statement", '{"columns": [], "rows": []}'),
    ],
)
def test_query_result_is_complete_or_an_error(call_shop_tool, sql, expected):
    assert expected in call_shop_tool("run_query", sql=sql)


def test_table_name_is_not_interpreted_as_sql(call_shop_tool):
    result = call_shop_tool("describe_table", table="x' OR 1 = 1 --")
    assert "There is no table" in result
    assert "'customers', 'products', 'orders'" in result


def test_missing_database_is_not_created(call_shop_tool):
    os.remove("shop.db")
    assert "unable to open database" in call_shop_tool("list_tables")
    assert not os.path.exists("shop.db")
