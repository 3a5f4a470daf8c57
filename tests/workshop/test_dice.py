import pytest

from tests.conftest import parse_wire_log, run_interpreter
from tests.tiny_model import write_tiny_model


def test_wire_log_shows_the_schema_on_a_local_model():
    pytest.importorskip("xllamacpp")
    write_tiny_model("tiny.gguf", reply="QED")
    flags = ["--model=local:tiny.gguf", "--wire"]
    process = run_interpreter("-m", "workshop.dice", *flags, "Roll a 20-sided die.")
    assert process.stdout == "QED\n"
    assert parse_wire_log(process.stderr)[0]["tools"][0]["function"]["name"] == "roll"


def test_human_model_needs_no_download():
    arguments = ["-m", "workshop.dice", "--model=human", "--wire", "Roll"]
    process = run_interpreter(*arguments, typed="roll(1)\nOne\n")
    assert process.stdout == "One\n" and '"content": "1"' in process.stderr
