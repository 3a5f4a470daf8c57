"""Five standard techniques that help a small model, on top of code as action.

    python -m lessons.small_models --model ollama:MODEL "Fix the test in calculator/"

    --without   technique
    example     few-shot prompting: worked examples, each with a thought (ReAct)
    files       file previews: an excerpt of each file that the task names
    repeats     repetition guard: a repeated call is refused, and the model asked again
    retry       self-debugging: after an error, the model is told to correct its code
    verify      execution feedback: changed code is run, so the model sees a failure

None of them writes a reply for the model. --wire shows what is sent. To measure one,
run the evals lesson with --small-models --without NAME.
"""

import sys
from collections.abc import Collection
from dataclasses import replace

from lessons import code_action
from lessons.helpers.code_runner import execute_code
from lessons.helpers.context_overflow import warn_of_overflow
from lessons.helpers.messages import (
    Tools,
    build_feedback_message,
    get_current_turn,
    sum_usage,
)
from lessons.helpers.small_model_prompt import build_example_messages, build_preview
from lessons.helpers.startup import create_parser, exit_on_setup_error
from lessons.helpers.trial_runs import (
    find_scripts_to_verify,
    record_script_runs,
    run_without_saving,
)
from simple_agent import (
    SYSTEM_PROMPT,
    Json,
    Message,
    Model,
    ModelError,
    configure_process,
    connect,
    main,
    truncate_text,
)
from tools import TOOLS, ProcessResult

TECHNIQUES = ("example", "files", "repeats", "retry", "verify")
MAX_VERIFICATION_CHARS = 800
MAX_RETRY_PROMPTS = 2  # in one turn. After that, the model may report the failure.
RETRY_FEEDBACK = (
    "That failed, so the task is not done. "
    "Unless the user refused it, reply with corrected code."
)
REPEAT_FEEDBACK = "You ran that code already. Write different code, or answer now."


def add_techniques(model: Model, tools: Tools, without: Collection[str] = ()) -> Model:
    """Wrap `model` in code as action, and in each technique that `without` omits."""
    code_model = code_action.use_code_actions(warn_of_overflow(model))
    if "example" not in without:
        code_model = add_few_shot_examples(code_model)
    if "repeats" not in without:
        code_model = refuse_repeated_calls(code_model)
    if "retry" not in without:
        code_model = prompt_retry_after_error(code_model)
    code_model = add_file_previews(code_model, {} if "files" in without else tools)

    def ask_with_techniques(messages: list[Message], schemas: list[Json]) -> Message:
        if code_action.offers_code_tool(schemas):
            return code_model(messages, schemas)
        return model(messages, schemas)  # such as a request for a summary

    return ask_with_techniques


def add_code_tool(tools: Tools, without: Collection[str] = ()) -> Tools:
    execute = execute_code if "verify" in without else execute_and_verify
    return code_action.add_code_tool(tools, execute)


def add_few_shot_examples(model: Model) -> Model:
    """A small model follows examples better than it follows instructions."""
    examples = build_example_messages()
    return lambda messages, schemas: model([*examples, *messages], schemas)


def add_file_previews(model: Model, tools: Tools) -> Model:
    """A model that has not seen a file invents its name, its columns or its text."""

    def ask_with_previews(messages: list[Message], schemas: list[Json]) -> Message:
        task = messages[-1]
        if task["role"] == "user" and "preview" not in task:
            # It is stored, so that later requests match the server's prompt cache.
            task["preview"] = build_preview(task["content"], tools)
        request = [
            message | {"content": message.get("preview", "") + message["content"]}
            for message in messages
        ]
        return model(request, schemas)

    return ask_with_previews


def refuse_repeated_calls(model: Model) -> Model:
    """Ask again when a reply repeats a call. The model may insist, but only once."""

    def ask_without_repeats(messages: list[Message], schemas: list[Json]) -> Message:
        reply = model(messages, schemas)
        if count_repeats(reply, messages) == 0:
            return reply
        # The refused reply is not in this request, because the model would copy it.
        retry = model([*messages, build_feedback_message(REPEAT_FEEDBACK)], schemas)
        if count_repeats(retry, messages) > 1:
            raise ModelError("The model is repeating itself. Give it a hint.")
        return retry | {"usage": sum_usage(reply, retry)}

    return ask_without_repeats


def count_repeats(reply: Message, messages: list[Message]) -> int:
    """Count the consecutive steps just before `reply` that made the same calls."""
    arguments = [call["arguments"] for call in reply["calls"]]
    count = 0
    for message in reversed(get_current_turn(messages)):
        if calls := message.get("calls"):
            if arguments != [call["arguments"] for call in calls]:
                break
            count += 1
    return count


def prompt_retry_after_error(model: Model) -> Model:
    """Unless it is told to retry, a small model gives up, or claims success."""

    def ask_with_retry_prompt(messages: list[Message], schemas: list[Json]) -> Message:
        turn = get_current_turn(messages)
        error_count = sum("is_error" in message for message in turn)
        if messages[-1].get("is_error") and error_count <= MAX_RETRY_PROMPTS:
            messages = [*messages, build_feedback_message(RETRY_FEEDBACK)]
        return model(messages, schemas)

    return ask_with_retry_prompt


def execute_and_verify(code: str, tools: Tools) -> ProcessResult:
    """A small model says "fixed" without checking, so add a trial run to the result."""
    # A script that has just run may have moved its input, and would fail a second time.
    executed_sources: set[bytes] = set()
    result = execute_code(code, record_script_runs(tools, executed_sources))

    for name in find_scripts_to_verify(result.written_names, executed_sources):
        if trial := run_without_saving(name):
            text = truncate_text(str(trial).strip(), MAX_VERIFICATION_CHARS)
            notes = [*result.notes, f"Trial run of {name}, with nothing saved: {text}"]
            returncode = result.returncode or trial.returncode  # It fails the step.
            result = replace(result, notes=notes, returncode=returncode)
    return result


SMALL_MODEL_PROVIDERS = ("local", "ollama", "lmstudio", "chat")
# At the usual temperature of 0.8, a small model is unreliable. At 0, some models
# repeat the same text until max_tokens stops them.
LOCAL_OPTIONS = {"temperature": 0.4, "max_tokens": 4096}

PARSER = create_parser(__doc__)
PARSER.add_argument(
    "--without",
    action="append",
    default=[],
    choices=TECHNIQUES,
    help="turn off this small-model technique",
)
PARSER.add_argument(
    "--temperature",
    type=float,
    help="the sampling temperature (small_models gives a local model 0.4)",
)


def build_model_options(spec: str, temperature: float | None) -> Json:
    options = LOCAL_OPTIONS if spec.partition(":")[0] in SMALL_MODEL_PROVIDERS else {}
    return options if temperature is None else options | {"temperature": temperature}


def build_initial_messages() -> list[Message]:
    """The file names come with each task, so the system prompt does not list them."""
    return [{"role": "system", "content": SYSTEM_PROMPT}]


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)

    def connect_with_techniques(spec: str) -> Model:
        model = connect(spec, **build_model_options(spec, args.temperature))
        return add_techniques(model, TOOLS, args.without)

    tools = add_code_tool(TOOLS, args.without)
    return main(build_initial_messages(), tools, connect_with_techniques, argv=args)


if __name__ == "__main__":
    sys.exit(run_lesson())
