"""The evals lesson's command line."""

from pathlib import Path

import pytest

from lessons.evals import run_lesson
from lessons.helpers.eval_tasks import HOLDOUT_TASKS_PATH, load_tasks
from tests.fake_provider import Reply, build_call_reply, build_error_response


def test_repeat_reports_totals_and_traces_only_failures(
    server, run_agent, spec, workspace
):
    server.script += [
        build_call_reply("read_file", path="car.md"),
        "Use 2.9 bar",
        "No idea",
    ]
    flags = ["--only=tyre-pressure", "--repeat=2", "--trace"]
    result = run_agent("--model", spec, *flags, main=run_lesson)
    assert "Solved 1 of 2, in 3 requests and 45 tokens" in result.out
    assert "Tokens per solved task: 45" in result.out
    assert "No idea" in result.err and "Use 2.9 bar" not in result.err
    assert not list(workspace.iterdir())


@pytest.mark.parametrize("status", [401, 404, 429, 500])
def test_failed_request_aborts_without_a_score(server, run_agent, spec, status):
    server.script += ["No idea", *[build_error_response(status, "It was refused")] * 3]
    result = run_agent("--model", spec, main=run_lesson)
    assert result.status == 1 and "It was refused" in result.err
    assert "Solved" not in result.out and len(server.requests) <= 4


def test_step_limit_and_truncated_reply_fail_the_task(server, run_agent, spec):
    server.script += [
        build_call_reply("list_files"),
        Reply("2.9 bar", is_truncated=True),
    ]
    flags = ["--only=tyre-pressure", "--repeat=2", "--max-steps=1"]
    result = run_agent("--model", spec, *flags, main=run_lesson)
    assert result.status == 0 and "Solved 0 of 2" in result.out


def test_one_request_is_singular(server, run_agent):
    server.script.append("Canberra")
    result = run_agent("--model=chat:m", "--only=general-question", main=run_lesson)
    assert "solved   1 request     15 tokens" in result.out
    assert "in 1 request and 15 tokens" in result.out


def test_max_tokens_limits_each_task(server, run_agent):
    server.script.append(build_call_reply("list_files"))
    flags = ["--model=chat:m", "--only=tyre-pressure", "--max-tokens=1", "--trace"]
    assert "Token limit (1)" in run_agent(*flags, main=run_lesson).err


def test_custom_task_file_is_run_and_its_names_are_escaped(server, run_agent):
    task = '["mine\\u001b[2J"]\nprompt = "2 + 2?"\nexpect.answer.contains = [4]'
    Path("mine.toml").write_text(task)
    server.script.append("4")
    result = run_agent("--model=chat:m", "--tasks=mine.toml", main=run_lesson)
    assert "Solved 1 of 1" in result.out and "\x1b" not in result.out


@pytest.mark.parametrize("flag", ["--holdout", "--set-aside"])
def test_holdout_flag_selects_the_holdout_tasks(server, run_agent, flag):
    name = next(iter(load_tasks(HOLDOUT_TASKS_PATH)))
    server.script.append("No idea")
    status = run_agent("--model=chat:m", flag, "--only", name, main=run_lesson).status
    assert status == 0


def test_technique_can_be_turned_off(server, run_agent):
    server.script += ["Canberra"] * 2
    flags = ["--model=chat:m", "--only=general-question", "--small-models"]
    for extra_flags in [], ["--without=example", "--temperature=0"]:
        assert "Solved 1 of 1" in run_agent(*flags, *extra_flags, main=run_lesson).out
    default_request, reduced_request = server.requests
    assert reduced_request.size < default_request.size
    assert reduced_request.body["temperature"] == 0


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        (["--only=nothing"], "has no task nothing"),
        (["--tasks=missing.toml"], "missing.toml"),
        (["--tasks=a.toml", "--holdout"], "not allowed with"),
        (["--repeat=0"], "1 or more"),
        (["--max-tokens=0"], "1 or more"),
        (["--without=example"], "needs --small-models"),
        (["Do a task"], "--only NAME"),
    ],
)
def test_invalid_flags_are_a_usage_error(server, run_agent, flags, expected_error):
    result = run_agent("--model=chat:m", *flags, main=run_lesson)
    assert result.status == 2 and expected_error in result.err
