import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from lessons.helpers.memory_store import resolve_memory_file
from lessons.memory import (
    MAX_FACT_CHARS,
    MAX_FACT_COUNT,
    build_memory_tools,
    inject_memory_prompt,
    recall_facts,
    run_lesson,
)
from tests.fake_provider import build_call_reply
from tools import CONTEXT

FILE = Path("m.db")


def remember_fact(fact, file=FILE):
    return build_memory_tools(file)["remember"](fact)


def create_format_1_file(rows):
    with closing(sqlite3.connect(FILE)) as database, database:
        database.executescript("""
            PRAGMA application_id = 0x53414731;
            CREATE TABLE facts (id INTEGER PRIMARY KEY AUTOINCREMENT, fact UNIQUE);""")
        database.executemany("INSERT INTO facts VALUES (?, ?)", rows)


def test_fact_persists_across_runs_until_it_is_forgotten(server, run_agent, spec):
    fact = "Likes tea'); DROP TABLE facts;"
    server.script += [build_call_reply("remember", fact=fact), "ok"]
    server.script += [build_call_reply("forget", id=1), "ok", "ok"]
    for _ in range(3):
        assert run_agent("go", "--model", spec, main=run_lesson).status == 0
    was_sent = [fact in server.requests[index].text for index in (0, 2, 4)]
    assert was_sent == [False, True, False]


def test_least_recently_remembered_fact_is_evicted():
    for index in [*range(MAX_FACT_COUNT), 0]:
        remember_fact(f"<{index}>")
    assert remember_fact("new").endswith("forgot: <1>")
    prompt = recall_facts(FILE)
    assert prompt.count("<0>") == 1 and "<1>" not in prompt
    assert prompt.count("\n") == MAX_FACT_COUNT


@pytest.mark.parametrize("fact", ["", " \n", "x" * (MAX_FACT_CHARS + 1)])
def test_fact_of_invalid_length_is_rejected(fact):
    with pytest.raises(ValueError, match="1 to 200 characters"):
        remember_fact(fact)


def test_forgetting_an_unknown_id_is_an_error():
    with pytest.raises(ValueError, match="no fact 3"):
        build_memory_tools(FILE)["forget"](3)


def test_random_fact_is_recalled_as_one_line():
    generator = random.Random(0)
    for _ in range(20):
        fact = "".join(["x", *generator.choices("a1'\"\\%;é✓ \n\r\u2028", k=30)])
        remember_fact(fact)
        assert recall_facts(FILE).splitlines()[-1].split()[1:] == fact.split()


def test_concurrent_agents_share_a_new_file():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(remember_fact, [f"fact {index}" for index in range(16)]))
    assert recall_facts(FILE).count("fact ") == 16


def test_format_1_opens_whole_even_past_the_limits():
    rows = [(id, f"Likes café {id}") for id in range(7, 70)]
    rows += [(80, "x" * 999), (81, 42)]
    create_format_1_file(rows)
    original_bytes = FILE.read_bytes()
    assert recall_facts(FILE).splitlines()[1:] == [f"{id}. {fact}" for id, fact in rows]
    assert FILE.read_bytes() == original_bytes


def test_invalid_row_is_reported_and_the_file_is_unchanged(run_agent):
    create_format_1_file([(1, "Likes tea"), (7, None)])
    original_bytes = FILE.read_bytes()
    result = run_agent("--memory", FILE, main=run_lesson)
    assert result.status == 2 and "valid string" in result.err
    with pytest.raises(RuntimeError, match="m.db"):
        remember_fact("new")
    assert FILE.read_bytes() == original_bytes


def test_previous_facts_are_kept_if_the_file_becomes_unreadable(capsys):
    remember_fact("Likes tea")
    messages = []
    read = inject_memory_prompt(lambda prompt: "hi", messages, FILE)
    FILE.write_text("not a database")
    assert read("you> ") == "hi" and "Likes tea" in messages[0]["content"]
    assert "Cannot use" in capsys.readouterr().err


@pytest.mark.parametrize(
    "path", ["other.db", "notes.txt", "workspace/m.db", "missing/m.db"]
)
def test_unusable_file_is_rejected_and_unchanged(run_agent, path):
    with closing(sqlite3.connect("other.db")) as database:
        database.execute("CREATE TABLE facts (x)")
    Path("notes.txt").write_text("My notes")
    original_files = {file: file.read_bytes() for file in Path().rglob("*.*")}
    assert run_agent("--memory", path, main=run_lesson).status == 2
    assert original_files == {file: file.read_bytes() for file in Path().rglob("*.*")}


@pytest.mark.parametrize("path", ["memory.db", ".simple-agent-data/memory.db"])
def test_context_command_shows_facts_from_either_default_path(run_agent, path):
    remember_fact("Likes tea", Path(path))
    assert "1. Likes tea" in run_agent(typed="/reset\n/context\n", main=run_lesson).err
    assert list(Path().rglob("*.db")) == [Path(path)]


@pytest.mark.parametrize("has_facts", [False, True])
@pytest.mark.parametrize(("argv", "typed"), [(["go"], ""), ([], "/reset\ngo\n")])
def test_recalled_facts_are_private_data(server, run_agent, has_facts, argv, typed):
    if has_facts:
        remember_fact("Likes tea", resolve_memory_file(None))
    server.script.append("done")
    assert run_agent(*argv, typed=typed, main=run_lesson).out == "done\n"
    assert bool(CONTEXT.get().private_sources) == has_facts
