"""Guardrails: detect a model that repeats its calls, or that answers too early.

    python -m lessons.loop_guard --check calculator/test_calculator.py "Fix the test"

    wrap the model:   A B A B A B -> a warning -> the cycle continues -> stop
    wrap the turn:    answer -> does the script pass? -> yes: show the answer
                                  no: its output joins the list, and the model continues

Neither guard asks the model for its opinion. Each is a rule that a program evaluates.
"""

import sys

from lessons.helpers.messages import Tools, build_conversation, build_feedback_message
from lessons.helpers.repl import Run, Show, hide_answers
from lessons.helpers.startup import create_parser, exit_on_setup_error
from lessons.helpers.workspace_paths import resolve_existing_path
from simple_agent import (
    Json,
    Message,
    Model,
    ModelError,
    StepLimitError,
    configure_process,
    connect,
    main,
    note,
    run,
    sanitize_tool_result,
)
from tools import ProcessResult, run_script

MAX_CYCLE_LENGTH = 3
REPEAT_COUNT = 3
WARNING = "\n[You are repeating calls with the same results. Try another, or answer.]"


def add_cycle_detection(model: Model) -> Model:
    """Wrap `model`, to warn it when its steps repeat and stop it if they continue."""
    steps: list[str] = []

    def ask_unless_repeating(messages: list[Message], schemas: list[Json]) -> Message:
        was_warned = has_repeated_cycle(steps)
        if messages[-1]["role"] == "tool":
            steps.append(serialize_last_step(messages))
        else:  # A user message starts a new turn.
            steps.clear()

        if has_repeated_cycle(steps):
            if was_warned:
                raise ModelError("The model is repeating itself. Give it a hint.")
            note("guard", "Warning the model that it is repeating itself")
            messages[-1]["content"] += WARNING
        return model(messages, schemas)

    return ask_unless_repeating


def has_repeated_cycle(steps: list[str]) -> bool:
    """Return whether `steps` ends in a repeated cycle: AAA, ABABAB or ABCABCABC."""
    for cycle_length in range(1, MAX_CYCLE_LENGTH + 1):
        window_length = cycle_length * REPEAT_COUNT
        repeated_cycle = steps[-cycle_length:] * REPEAT_COUNT
        if len(steps) >= window_length and steps[-window_length:] == repeated_cycle:
            return True
    return False


def serialize_last_step(messages: list[Message]) -> str:
    """Return the last calls and their results, without the ids, which always differ."""
    reply = next(message for message in reversed(messages) if message.get("calls"))
    results = messages[-len(reply["calls"]) :]
    calls = [(call["name"], call["arguments"]) for call in reply["calls"]]
    return repr([calls, [result["content"] for result in results]])


def add_completion_check(inner_run: Run, script: str) -> Run:
    """Wrap `inner_run`, so that an answer is accepted only once `script` passes."""
    file = resolve_existing_path(script)
    original_bytes = file.read_bytes()  # Read once, so that no turn can weaken it.

    def run_check() -> ProcessResult:
        if not file.is_file() or file.read_bytes() != original_bytes:
            raise RuntimeError(f"{script} was changed, so a pass would prove nothing.")
        note("guard", f"Checking with {script}")
        return run_script(script)

    def run_until_check_passes(
        messages: list[Message], model: Model, tools: Tools, show: Show, max_steps: int
    ) -> str:
        step_count = 0

        def ask_within_limit(messages: list[Message], schemas: list[Json]) -> Message:
            nonlocal step_count
            step_count += 1
            if step_count > max_steps:  # One limit covers all the attempts.
                raise StepLimitError(f"Step limit ({max_steps}): {script} still fails.")
            return model(messages, schemas)

        show_steps = hide_answers(show)  # An answer is shown only once it passes.
        while True:
            answer = inner_run(messages, ask_within_limit, tools, show_steps, max_steps)
            result = run_check()
            if result.returncode == 0:
                show(messages[-1])
                return answer
            output = sanitize_tool_result(str(result))
            feedback = f"{script} still fails, so keep working. It printed:\n{output}"
            messages.append(build_feedback_message(feedback))

    return run_until_check_passes


def build_check_prompt(script: str | None) -> str:
    if not script:
        return ""
    return f"You are done only once {script} passes. Do not change it."


PARSER = create_parser(__doc__)
PARSER.add_argument(
    "--check", metavar="SCRIPT", help="accept an answer only if this .py file passes"
)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    return main(
        build_conversation(build_check_prompt(args.check)),
        connect=lambda spec: add_cycle_detection(connect(spec)),
        run=add_completion_check(run, args.check) if args.check else run,
        argv=args,
    )


if __name__ == "__main__":
    sys.exit(run_lesson())
