"""Structured output: validate the answer against a type, and retry if it is invalid.

    python -m lessons.structured "Read calculator/calculator.py, and report on it"

    answer -> does pydantic accept it? -> yes: a Report
                   no: the errors join the list, and the model tries again

Some servers can enforce a schema themselves, as in constrained_decoding.py. Validation
works with every model, and a pydantic validator can add rules of your own.
"""

import json
import re
import sys

import pydantic

from lessons.helpers.messages import (
    Tools,
    build_conversation,
    build_feedback_message,
    build_reply,
)
from lessons.helpers.repl import Show, hide_answers
from lessons.helpers.startup import create_parser, exit_on_setup_error
from simple_agent import Message, Model, ModelError, configure_process, main, note, run


class Report(pydantic.BaseModel):
    title: str = pydantic.Field(min_length=1)
    points: list[str] = pydantic.Field(min_length=1, max_length=5)
    needs_action: bool


SCHEMA = json.dumps(Report.model_json_schema())
PROMPT = f"Your final answer is only a JSON object that matches this schema: {SCHEMA}"
MAX_ATTEMPTS = 3


def request_report(
    messages: list[Message], model: Model, tools: Tools, show: Show, max_steps: int
) -> Report:
    """Run the loop until its answer is a valid Report. Each attempt has `max_steps`."""
    for _ in range(MAX_ATTEMPTS):
        answer = run(messages, model, tools, hide_answers(show), max_steps)
        try:
            return Report.model_validate_json(strip_code_fence(answer))
        except pydantic.ValidationError as error:
            errors = error.json(include_url=False, include_input=False)
            feedback = f"The answer failed validation: {errors}"
            note("check", feedback)
            messages.append(build_feedback_message(f"{feedback}\n{PROMPT}"))

    raise ModelError(f"No answer matched the schema in {MAX_ATTEMPTS} attempts.")


def strip_code_fence(answer: str) -> str:
    """Models often wrap JSON in a Markdown code block."""
    match = re.fullmatch(r"\s*```\w*(.*)```\s*", answer, re.DOTALL)
    return match[1] if match else answer


def run_structured_turn(
    messages: list[Message], model: Model, tools: Tools, show: Show, max_steps: int
) -> str:
    """Replace run(). Only valid JSON reaches stdout, so a program can read it."""
    report = request_report(messages, model, tools, show, max_steps)
    report_json = report.model_dump_json()
    show(build_reply(report_json))
    return report_json


PARSER = create_parser(__doc__)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    return main(build_conversation(PROMPT), run=run_structured_turn, argv=args)


if __name__ == "__main__":
    sys.exit(run_lesson())
