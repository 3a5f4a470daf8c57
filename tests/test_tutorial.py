"""The programs of docs/tutorial.md, extracted from the page and run."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.conftest import ROOT, run_interpreter
from tests.fake_provider import PROVIDERS, Reply, build_call_reply, build_error_response
from tests.tiny_model import write_tiny_model

TUTORIAL = (ROOT / "docs/tutorial.md").read_text("utf-8")
STEPS = [part for part in TUTORIAL.split("\n## ") if part.startswith("Step ")]
MAIN_PROGRAM_MARKER = "# ---- the main program ----\n"


def extract_code_blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def build_program(step_number):
    """Return agent.py as a reader has it after step `step_number`."""
    (first_program,) = extract_code_blocks("python", STEPS[0])
    definitions, main_program = first_program.split(MAIN_PROGRAM_MARKER)
    for step in STEPS[1:step_number]:
        *additions, main_program = extract_code_blocks("python", step)
        definitions += "".join(additions)
    return definitions + MAIN_PROGRAM_MARKER + main_program


def run_program(source, typed):
    Path("agent.py").write_text(source, "utf-8")
    return run_interpreter("agent.py", typed=typed, timeout=120)


@contextlib.contextmanager
def start_server(replies, *flags):
    """Start workshop.server, and set the variables that it prints.

    The yielded object has its `exports`, and after the block its later `output`.
    """
    command = [sys.executable, "-m", "workshop.server", "--port=0", *flags]
    pipes = dict(stdin=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")
    log = SimpleNamespace(exports={}, output="")
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=env, **pipes) as process:
        try:
            for line in process.stderr:
                log.exports.update(parse_exports(line))
                if "GEMINI_API_KEY" in log.exports:  # It is the last one.
                    break
            os.environ.update(log.exports)
            process.stdin.write("".join(f"{reply}\n" for reply in replies))
            process.stdin.flush()
            yield log
        finally:
            process.kill()
        log.output = process.stderr.read()


def parse_exports(text):
    return dict(re.findall(r'(\w+)="?([^"\s]+)', text))


def insert_typed_lines(text, pattern, lines, prompt=""):
    """Insert a line after each match of `pattern`, since a pipe does not echo input."""
    remaining_lines = iter(lines)
    return re.sub(
        pattern, lambda match: f"{match[0]}{prompt}{next(remaining_lines, '')}\n", text
    )


def record_transcripts(step_number):
    """Type the step's input lines, and return what the two terminals show."""
    replies = re.findall(r"(?m)^model> (.*)", STEPS[step_number - 1])
    requests = re.findall(r"(?m)^you> (.+)", STEPS[step_number - 1])
    with start_server(replies) as log:
        process = run_program(build_program(step_number), "\n".join([*requests, "\n"]))
    assert process.returncode == 0, process.stderr
    server_text = insert_typed_lines(
        log.output, r"your turn \|.*\n", replies, "model> "
    )
    agent_output = process.stdout.removesuffix("you> ")
    return server_text.lstrip("\n"), insert_typed_lines(agent_output, "you> ", requests)


def mask_random_results(transcripts):
    return [re.sub(r"(tool \| \[\w+\]) \d+", r"\1 N", text) for text in transcripts]


@pytest.mark.parametrize("step_number", range(1, 7))
def test_step_output_matches_its_transcripts(step_number):
    expected = extract_code_blocks("text", STEPS[step_number - 1])
    actual = record_transcripts(step_number)
    assert mask_random_results(actual) == mask_random_results(expected)


def test_server_prints_the_documented_variables_and_rejects_a_missing_reply():
    program = build_program(4).replace("    messages.append(reply)\n", "")
    with start_server(["roll(20)"]) as log:
        process = run_program(program, typed="")
    assert "has no call" in process.stderr
    assert "rejected | " in log.output

    port = log.exports["GOOGLE_GEMINI_BASE_URL"].rpartition(":")[2]
    commands = extract_code_blocks("sh", TUTORIAL)[1]
    assert log.exports == parse_exports(commands.replace("8765", port))


def test_last_step_enforces_the_step_limit():
    with start_server(["roll(0)"] * 10):
        process = run_program(build_program(6), typed="go\n\n")
    assert "No answer after 10 steps" in process.stdout


def test_last_step_runs_on_each_provider_with_a_key_in_dotenv(server, spec):
    settings = [f"{name}={os.environ.pop(name)}\n" for name in server.env]
    Path(".env").write_text("".join(settings))
    server.script += [build_call_reply("roll", sides=1), "You rolled 1"]
    with start_server([], "--model", spec):
        process = run_program(build_program(6), typed="Roll\n\n")
    assert process.stdout == "you> You rolled 1\nyou> ", process.stderr
    assert f"dummy-{spec.partition(':')[0]}-key" in str(server.requests[1].headers)


@pytest.mark.parametrize("step_number", range(1, 7))
def test_step_runs_on_the_local_model(step_number):
    pytest.importorskip("xllamacpp")
    write_tiny_model("tiny.gguf", reply="QED")
    with start_server([], "--model=local:tiny.gguf") as log:
        process = run_program(build_program(step_number), typed="hi\n\n")
    assert process.returncode == 0, process.stderr
    assert "assistant | QED" in log.output


def run_starter(name, typed):
    shutil.copy(ROOT / f"starters/{name}_agent.py", "agent.py")
    return run_interpreter("agent.py", typed=typed, timeout=120)


@pytest.mark.parametrize("starter_name", PROVIDERS)
def test_starter_runs_against_the_server(starter_name):
    with start_server(["roll(1); roll(sides=1)", "Two ones", "Bye"]) as log:
        process = run_starter(starter_name, typed="Roll \x1b[2J\nThanks\n")
    assert re.search("Two ones\n.*Bye\n", process.stdout), process.stderr
    assert "can call | roll(sides)" in log.output
    assert "system | You are" in log.output
    assert len(re.findall(r"tool \| \[\w+\] .*1", log.output)) == 4
    assert "\x1b" not in log.output


@pytest.mark.parametrize("starter_name", PROVIDERS)
def test_starter_reaches_each_provider_through_the_server(server, spec, starter_name):
    calls = [("roll", {"sides": 1}), ("fly", {})]
    server.script += [
        Reply("Rolling.", calls),
        "Done",
        build_error_response(403, "No credit"),
    ]
    with start_server([], "--model", spec):
        process = run_starter(starter_name, typed="Roll\nAgain\n")
    assert "Done" in process.stdout
    assert "No credit" in process.stderr
    assert server.requests[1].tools == ["roll"]
    assert "Rolling." in server.requests[1].text
