import json

from lessons.structured import run_lesson

REPORT = {"title": "Notes", "points": ["One"], "needs_action": False}


def test_invalid_answer_is_retried_and_not_printed(server, run_agent, spec):
    fenced_json = f"```json\n{json.dumps(REPORT)}\n```"
    server.script += ["Some prose", json.dumps(REPORT | {"points": []}), fenced_json]
    result = run_agent("go", "--model", spec, main=run_lesson)
    assert json.loads(result.out).items() >= REPORT.items()
    assert "at least 1 item" in server.requests[2].text


def test_three_invalid_answers_fail_the_task(server, run_agent):
    server.script += ["Prose"] * 3
    result = run_agent("go", main=run_lesson)
    assert (result.status, result.out) == (1, "") and "3 attempts" in result.err
