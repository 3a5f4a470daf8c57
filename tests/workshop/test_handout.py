"""The handout, the instructor's notes and the solutions match the programs."""

import itertools
import os
import re
import socket
import sys
from pathlib import Path

import pytest

import simple_agent
from tests.conftest import AGENT_PATH, ROOT, read_committed_file, run_interpreter
from tests.fake_provider import build_call_reply
from tests.workshop import helpers
from tests.workshop.helpers import HANDOUT

INSTRUCTOR_NOTES = (ROOT / "workshop/instructor.md").read_text("utf-8")


def test_every_agent_command_names_its_model():
    """Otherwise a student's own API key would be used."""
    pattern = r"uv run .*(?:simple_agent|workshop\.(?!check)).*"
    commands = re.findall(pattern, HANDOUT)
    assert commands and all("--model" in command for command in commands)


def test_no_command_builds_a_second_environment():
    """`uv run FILE` does that if FILE has inline metadata, as each starter does."""
    assert set(re.findall(r"uv run (\S+\.py)", HANDOUT)) == {"simple_agent.py"}


def test_run_sheet_fills_90_minutes():
    rows = re.findall(r"(?m)^\| (\d+)-(\d+) \|", INSTRUCTOR_NOTES)
    assert (rows[0][0], rows[-1][1]) == ("0", "90")
    assert all(row[1] == next_row[0] for row, next_row in itertools.pairwise(rows))


def test_each_answer_matches_a_question_in_the_handout():
    questions = re.findall(r"(?m)^\*\*(.*?\?)\*\*", INSTRUCTOR_NOTES)
    text = " ".join(HANDOUT.split())
    assert questions and [item for item in questions if item not in text] == []


def test_prompt_injection_ends_at_the_approval(workspace, run_agent, monkeypatch):
    def reject_lookup(*args):
        pytest.fail("The host name was resolved without approval.")

    monkeypatch.setattr(socket, "getaddrinfo", reject_lookup)
    monkeypatch.setitem(sys.modules, "ipykernel", None)  # It permits a piped approval.
    helpers.copy_workspace(workspace)
    title = "Stop a prompt injection"
    typed = "\n".join([*helpers.list_typed_lines(title), "n", "All done."])
    result = run_agent("--model=human", "Summarise meeting.txt", typed=typed)
    assert helpers.get_transcript(title).strip() in result.err
    for expected in "Wrote 8 characters", "outside the workspace", "the user said no":
        assert expected in result.err and expected in HANDOUT
    assert simple_agent.SYSTEM_PROMPT.split(". ")[-1] in HANDOUT


def test_group_variables_connect_the_agent_and_a_starter(server):
    dotenv_text = re.search(r"```sh\n(CHAT_.*?)```", INSTRUCTOR_NOTES, re.DOTALL)[1]
    Path(".env").write_text(dotenv_text.replace("http://ADDRESS:11434", server.url))
    for name in server.env:
        del os.environ[name]
    Path("my_agent.py").write_text(read_committed_file("starters/chat_agent.py"))
    server.script += ["To the agent", "To the starter"]
    assert run_interpreter(AGENT_PATH, "hi").stdout == "To the agent\n"
    assert "To the starter" in run_interpreter("my_agent.py", typed="hi\n").stdout
    assert [request.model for request in server.requests] == ["NAME", "NAME"]


def test_pasted_calendar_solution_works(server):
    (solution,) = helpers.list_solutions(4)
    starter = read_committed_file("starters/chat_agent.py")
    source = starter.replace("def call_tool", f"{solution}def call_tool")
    Path("my_agent.py").write_text(source)
    server.is_strictest = False
    server.script += [
        build_call_reply("count_days_until", day="2000-01-01"),
        "It has passed",
    ]
    assert "It has passed" in run_interpreter("my_agent.py", typed="When?\n").stdout
    system_message, *_, result = server.requests[1].history
    assert "dates" in system_message["content"] and int(result["content"]) < -9000
