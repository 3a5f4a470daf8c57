import os
import threading
from pathlib import Path

import pytest

import simple_agent
from simple_agent import connect
from tests.conftest import ROOT, wait_until
from tests.fake_provider import Reply, build_call_reply, build_error_response
from tools import CONTEXT

pytest.importorskip("yaml")
from lessons.helpers.task_files import Task  # noqa: E402
from lessons.tasks import build_prompts, run_lesson, run_task  # noqa: E402

EXAMPLE_PATH = ROOT / "lessons/example.task.yaml"


def test_each_step_is_a_turn_of_one_conversation(server, run_agent, spec):
    server.script += ["one", "two"]
    result = run_agent("--model", spec, "--file", EXAMPLE_PATH, main=run_lesson)
    assert (result.status, result.out) == (0, "one\ntwo\n")
    assert "step 1 of 2" in server.requests[1].text
    assert "step 2 of 2" in server.requests[1].text


def test_task_with_no_steps_has_one_prompt():
    assert build_prompts(Task(goal="go")) == ["Goal: go"]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (build_error_response(400, "Out of credit"), "Out of credit"),
        (build_call_reply("list_files"), "Step limit"),
        (Reply("Half", is_truncated=True), "Half"),
    ],
)
def test_failure_keeps_the_earlier_answers(server, reply, expected):
    server.script += ["one", reply]
    task = Task(goal="go", steps=["a", "b", "c"])
    result = run_task(task, connect("openai"), max_steps=1)
    assert not result.is_success
    assert result.text.startswith("one\n\nFailed: ") and expected in result.text


def test_failed_task_exits_with_status_1(server, run_agent):
    server.script.append(build_error_response(400, "Out of credit"))
    assert run_agent("--file", EXAMPLE_PATH, main=run_lesson).status == 1


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["--file=missing"], "missing is not a file"),
        (["go", "--file=a"], "only one of"),
        (["--inbox=workspace/inbox"], "in the workspace"),
        (["--inbox=inbox", "--model=human"], "needs a terminal"),
    ],
)
def test_invalid_arguments_are_a_usage_error(server, run_agent, argv, expected):
    result = run_agent(*argv, main=run_lesson)
    assert result.status == 2 and expected in result.err


@pytest.mark.parametrize("flags", [["--model", "human"], ["--mod=human"], []])
def test_explicit_human_model_reads_piped_replies(run_agent, flags):
    os.environ["AGENT_MODEL"] = "" if flags else "human"
    argv = ["--file", EXAMPLE_PATH, *flags]
    result = run_agent(*argv, typed="one\ntwo\n", main=run_lesson)
    assert (result.status, result.out) == (0, "one\ntwo\n")


@pytest.mark.parametrize("flag", ["--file", "--inbox"])
def test_human_is_not_the_default_without_a_terminal(run_agent, monkeypatch, flag):
    monkeypatch.setattr(simple_agent, "find_local_model", lambda spec: None)
    result = run_agent(flag, "human", typed="one\n", main=run_lesson)
    assert result.status == 2 and "set an API key" in result.err


def test_repl_starts_with_no_task_source(run_agent):
    assert run_agent(typed="go\ndone\n", main=run_lesson).out == "done\n"


def test_killed_task_reruns_and_approval_is_refused(server, spawn_terminal):
    killed_event = threading.Event()
    server.script += [lambda request: killed_event.wait(20) and "lost"]
    server.script += [build_call_reply("curl", url=server.url), "finished"]
    file = Path("inbox/a.task.yaml")
    file.parent.mkdir()
    file.write_text("goal: go")
    os.utime(file, (1, 1))

    first_watcher = spawn_terminal("-m", "lessons.tasks", "--inbox", "inbox")
    wait_until(lambda: server.requests)
    first_watcher.kill(9)
    first_watcher.wait()
    killed_event.set()
    assert file.exists()

    second_watcher = spawn_terminal("-m", "lessons.tasks", "--inbox", "inbox")
    second_watcher.expect("needs approval.*Archived")
    second_watcher.sendintr()
    assert b"Traceback" not in second_watcher.read() and second_watcher.wait() == 130
    (answer_file,) = Path("inbox/done").glob("*/answer.txt")
    assert answer_file.read_text() == "finished\n"


def test_each_task_gets_a_new_tool_context(server, workspace):
    (workspace / "a.txt").write_text("old")
    server.script += [build_call_reply("read_file", path="a.txt"), "one"]
    server.script += [
        build_call_reply("write_file", path="a.txt", content="new"),
        "two",
    ]
    for _ in range(2):
        assert run_task(Task(goal="go"), connect("openai")).is_success
    assert "you have not read" in server.requests[-1].text
    assert (workspace / "a.txt").read_text() == "old"
    assert not CONTEXT.get().private_sources
