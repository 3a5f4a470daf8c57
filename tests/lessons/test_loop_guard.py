import pytest

from lessons.loop_guard import run_lesson
from tests.fake_provider import Reply, build_call_reply

A, B, C = (build_call_reply("ascii", text=text) for text in "abc")


@pytest.mark.parametrize("cycle", [[A], [A, B], [A, B, C], [Reply(calls=A.calls * 2)]])
def test_cycle_gets_a_warning_and_then_an_error(server, run_agent, spec, cycle):
    server.script += cycle * 9
    result = run_agent("go", "--model", spec, main=run_lesson)
    assert result.status == 1 and "repeating itself" in result.err
    warning_flags = ["repeating" in request.text for request in server.requests]
    assert warning_flags == [False] * 3 * len(cycle) + [True]


def test_changing_results_are_not_a_cycle(server, run_agent, workspace):
    def extend_and_read_log(request):
        (workspace / "log").write_text("x" * len(server.requests))
        return build_call_reply("read_file", path="log")

    server.script += [extend_and_read_log] * 8 + ["done"]
    assert run_agent("go", main=run_lesson).status == 0
    assert "repeating" not in server.requests[-1].text


def test_new_turn_resets_cycle_detection(server, run_agent):
    server.script += [A, A, "one", A, A, "two"]
    assert run_agent(typed="go\ngo\n", main=run_lesson).out == "one\ntwo\n"
    assert "repeating" not in server.requests[-1].text


def test_answer_is_shown_once_the_check_passes(server, run_agent, spec, workspace):
    (workspace / "check.py").write_text("open('fixed')")
    server.script += [
        "too soon",
        build_call_reply("write_file", path="fixed", content=""),
        "really done",
    ]
    result = run_agent(
        "go", "--model", spec, "--check", "check.py", "--yes", main=run_lesson
    )
    assert result.out == "really done\n"
    assert "FileNotFoundError" in server.requests[1].text


def test_modified_check_fails_the_turn(server, run_agent, workspace):
    (workspace / "check.py").write_text("open('fixed')")
    server.script += [build_call_reply("read_file", path="check.py")]
    server.script += [
        build_call_reply("write_file", path="check.py", content="# open('fixed')"),
        "done",
    ]
    result = run_agent("go", "--check", "check.py", "--yes", main=run_lesson)
    assert (result.status, result.out) == (1, "") and "was changed" in result.err


@pytest.mark.parametrize(
    "suffix", ["", "import pytest\nif __name__ == '__main__': pytest.main([__file__])"]
)
def test_failing_pytest_file_continues_the_turn(server, run_agent, workspace, suffix):
    (workspace / "test_a.py").write_text(
        f"def test_file_exists():\n    open('fixed')\n{suffix}"
    )
    server.script += [
        "All fixed.",
        build_call_reply("write_file", path="fixed", content=""),
        "Now",
    ]
    result = run_agent("go", "--check", "test_a.py", "--yes", main=run_lesson)
    assert result.out == "Now\n"


def test_check_is_decided_by_its_exit_status(server, run_agent, workspace):
    (workspace / "check.py").write_text("print('Exit status 0')\nraise SystemExit(1)")
    server.script += ["done"] * 2
    result = run_agent(
        "go", "--check=check.py", "--max-steps=2", "--yes", main=run_lesson
    )
    assert (result.status, result.out) == (1, "")
    assert "Step limit (2): check.py still fails" in result.err
