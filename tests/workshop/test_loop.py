from pathlib import Path

from tests.conftest import run_interpreter
from tests.fake_provider import build_call_reply
from tests.workshop.helpers import ANSWERS, BLANK, read_exercise


def test_agent_runs_on_the_learners_loop(server):
    answer = f"print('my loop')\n    {ANSWERS[1]}"
    Path("my_loop.py").write_text(read_exercise(1).replace(BLANK, answer))
    server.script += [build_call_reply("ascii", text="hi"), "Drawn"]
    assert run_interpreter("my_loop.py", "go").stdout == "my loop\nDrawn\n"
