import sys
from pathlib import Path

import pytest

from tests.fake_provider import build_call_reply, build_error_response
from tests.workshop.helpers import copy_workspace
from workshop import preflight


@pytest.fixture
def run_preflight(workspace, run_agent):
    copy_workspace(workspace)
    return lambda: run_agent(main=preflight.main)


def test_no_key_is_ready_and_reports_the_skipped_model(run_preflight):
    result = run_preflight()
    assert result.status == 0 and "Model human, because no key is set" in result.out
    assert "skip  A real model" in result.out and result.out.endswith("Ready.\n")


def test_missing_jupyter_is_reported_as_skipped(run_preflight, monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", None)
    result = run_preflight()
    assert result.status == 0 and "--extra notebook" in result.out


def test_model_is_tested_and_its_choice_is_explained(run_preflight, server, spec):
    Path(".env").write_text(f"AGENT_MODEL={spec}")
    server.script += [build_call_reply("get_room_number"), "417"]
    result = run_preflight()
    assert result.status == 0 and "because AGENT_MODEL is set in .env" in result.out


@pytest.mark.parametrize(
    ("reply", "expected_output"),
    [
        ("No idea", "called no tool"),
        (build_error_response(401, "Bad \x1b dummy-openai-key"), "Bad"),
    ],
)
def test_model_failure_is_reported_without_the_key(
    run_preflight, server, reply, expected_output
):
    server.script.append(reply)
    result = run_preflight()
    assert result.status == 1 and expected_output in result.out
    assert "dummy" not in result.out + result.err and "\x1b" not in result.out


def test_missing_calculator_or_package_gets_a_remedy(run_agent, monkeypatch):
    assert "git restore workspace" in run_agent(main=preflight.main).out
    monkeypatch.setitem(sys.modules, "pyfiglet", None)
    result = run_agent(main=preflight.main)
    assert result.status == 1 and "pip install -e ." in result.out
