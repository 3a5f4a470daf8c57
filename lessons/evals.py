"""An agent is tested by evals: tasks whose outcome a program can check.

    python -m lessons.evals --model M
    python -m lessons.evals --model M --only change-setting --trace
    python -m lessons.evals --model M --tasks my_tasks.toml

    task -> new workspace -> run() -> graders inspect the files and the answer

A model that says "done" has proved nothing, so a grader checks the outcome. It ignores
the method, since there are many correct ones. A task is data, like this:

    [change-port]
    prompt = "Change the port to 9090 in config.ini."
    files."config.ini" = "port = 8080"
    expect.files."config.ini".equals = "port = 9090"

eval_tasks/dev.toml lists the graders, and has the dev set: the tasks to tune on.

To improve an agent, read a failure, change one thing, and run every task again. A small
change can flip tasks either way, so compare the totals. When you are done, check for
overfitting with --holdout, which runs tasks that you did not tune on. --small-models
measures that lesson's techniques, and --without NAME then turns off one of them.

A local model gets that lesson's temperature and max_tokens even without --small-models,
so the two scores differ only by the techniques. The plain agent sets neither option.
--workspace has no effect, since each task has its own. The exit status is 0 whatever
the score, 1 after a failed request, and 130 after Ctrl-C.
"""

import argparse
import functools
import sys
from pathlib import Path

from lessons import small_models
from lessons.helpers.eval_runner import MAX_TASK_TOKENS, Agent, Meter, evaluate_task
from lessons.helpers.eval_tasks import (
    DEV_TASKS_PATH,
    HOLDOUT_TASKS_PATH,
    Task,
    load_tasks,
)
from lessons.helpers.messages import Tools, build_conversation
from lessons.helpers.startup import (
    create_parser,
    exit_on_setup_error,
    validate_without_flag,
)
from simple_agent import (
    Model,
    ModelError,
    configure_process,
    connect,
    format_message,
    note,
    report_error,
    run,
    sanitize_output,
)
from tools import TOOLS


def solve_task(
    args: argparse.Namespace, model: Model, task: Task, tools: Tools, meter: Meter
) -> str:
    """The agent under test. Change its prompt, model or tools, and compare scores."""
    model = meter.wrap_model(model)
    if args.small_models:
        messages = small_models.build_initial_messages()
        model = small_models.add_techniques(model, TOOLS, args.without)
        tools = small_models.add_code_tool(tools, args.without)
    else:
        messages = build_conversation()

    messages.append({"role": "user", "content": task.prompt})
    return run(messages, model, tools, max_steps=args.max_steps)


def run_evals(
    tasks: dict[str, Task],
    agent: Agent,
    tools: Tools,
    repeat: int = 1,
    max_tokens: int = MAX_TASK_TOKENS,
    trace: bool = False,
) -> None:
    """Print a line for each trial, which is one run of a task, and then the totals.

    After Ctrl-C or a failed request there is no valid score, so the process exits.
    """
    trials = list(tasks.items()) * repeat
    solved_count = request_count = token_count = 0
    for name, task in trials:
        meter = Meter(max_tokens)
        try:
            failures = evaluate_task(task, agent, tools, meter)
        except (ModelError, PermissionError, KeyboardInterrupt) as error:
            sys.exit(report_error(error))
        solved_count += not failures
        request_count += meter.request_count
        token_count += meter.token_count

        if failures and trace:  # Reading failures is how an agent gets better.
            for message in meter.messages:
                note(message["role"], format_message(message))
            note("failed", "\n".join(failures))
        verdict = "FAILED" if failures else "solved"
        requests = format_request_count(meter.request_count)
        cost = f"{requests:>11} {meter.token_count:>6} tokens"
        print(f"{sanitize_output(name):<18} {verdict} {cost}", flush=True)

    cost = f"{format_request_count(request_count)} and {token_count} tokens"
    print(f"Solved {solved_count} of {len(trials)}, in {cost}.")
    if solved_count:
        print(f"Tokens per solved task: {token_count / solved_count:.0f}")


def format_request_count(count: int) -> str:
    return "1 request" if count == 1 else f"{count} requests"


PARSER = create_parser(__doc__, small_models.PARSER)
TASK_FLAGS = PARSER.add_mutually_exclusive_group()
TASK_FLAGS.add_argument("--tasks", type=Path, metavar="FILE", help="a TOML task file")
TASK_FLAGS.add_argument(
    "--holdout", "--set-aside", action="store_true", help="run the holdout tasks"
)
PARSER.add_argument(
    "--only", action="append", metavar="NAME", help="run only this task (repeatable)"
)
PARSER.add_argument("--repeat", type=int, default=1, help="trials of each task")
PARSER.add_argument(
    "--max-tokens",
    type=int,
    default=MAX_TASK_TOKENS,
    help="each task's token budget (default: %(default)s)",
)
PARSER.add_argument("--trace", action="store_true", help="show failed conversations")
PARSER.add_argument(
    "--small-models", action="store_true", help="use that lesson's techniques"
)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    if args.task:
        raise ValueError("Select a task with --only NAME, or a file with --tasks FILE.")
    if args.repeat < 1 or args.max_tokens < 1:
        raise ValueError("--repeat and --max-tokens must be 1 or more.")
    validate_without_flag(args)

    default_path = HOLDOUT_TASKS_PATH if args.holdout else DEV_TASKS_PATH
    tasks = load_tasks(args.tasks or default_path, args.only)
    options = small_models.build_model_options(args.model, args.temperature)
    agent = functools.partial(solve_task, args, connect(args.model, **options))
    run_evals(tasks, agent, TOOLS, args.repeat, args.max_tokens, args.trace)
    return 0


if __name__ == "__main__":
    sys.exit(run_lesson())
