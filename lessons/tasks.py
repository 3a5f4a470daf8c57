"""Unattended agents: call run() on a task from a file, with no user at the terminal.

    python -m lessons.tasks --file lessons/example.task.yaml
    python -m lessons.tasks --inbox inbox     # then save a *.task.yaml in inbox/

    a.task.yaml -> its prompts -> run() for each -> done/ or failed/, with the answer

A task file has a `goal`, and may have a list of `steps`, each of which is one prompt.
No user can be asked, so whatever needs approval is refused, unless you give --yes.
With neither --file nor --inbox, this is the plain agent.
"""

import sys
from pathlib import Path

from lessons.helpers.messages import build_conversation
from lessons.helpers.repl import Show, hide_steps_for_human
from lessons.helpers.startup import UNSET_MODEL, create_parser, exit_on_setup_error
from lessons.helpers.task_files import Task, TaskResult, load_task, watch_inbox
from lessons.helpers.workspace_paths import resolve_outside_workspace
from simple_agent import (
    EXIT_FAILURE,
    EXIT_SUCCESS,
    Model,
    ModelError,
    StepLimitError,
    choose_model,
    configure_process,
    connect,
    main,
    note,
    run,
    show_message,
)
from tools import CONTEXT, TOOLS, ToolContext, is_auto_approved


def run_task(
    task: Task, model: Model, max_steps: int = 20, show: Show = show_message
) -> TaskResult:
    """Run each of the task's prompts as one turn of a new conversation."""
    messages = build_conversation()
    answers = []
    # A new context has no record of what an earlier task read or approved.
    context = ToolContext(refuse_unless_auto_approved, CONTEXT.get().protected_paths)
    try:
        with CONTEXT.set(context):
            for prompt in build_prompts(task):
                messages.append({"role": "user", "content": prompt})
                answers.append(run(messages, model, TOOLS, show, max_steps))
    except (ModelError, StepLimitError) as error:
        note("stopped", str(error))
        answers.append(f"Failed: {error}")
        return TaskResult(is_success=False, text="\n\n".join(answers))
    return TaskResult(is_success=True, text="\n\n".join(answers))


def build_prompts(task: Task) -> list[str]:
    if not task.steps:
        return [f"Goal: {task.goal}"]
    return [
        f"Goal: {task.goal}\nNow do step {number} of {len(task.steps)}: {step}"
        for number, step in enumerate(task.steps, 1)
    ]


def refuse_unless_auto_approved(question: str) -> None:
    if not is_auto_approved():
        raise PermissionError("this needs approval, but there is no user. See --yes")


PARSER = create_parser(__doc__)
PARSER.add_argument("--file", help="run this task file and exit")
PARSER.add_argument("--inbox", metavar="DIR", help="run each *.task.yaml saved in DIR")
# The default model depends on whether there is a task, which these flags can supply.
PARSER.set_defaults(model=UNSET_MODEL)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    task_sources = [source for source in (args.task, args.file, args.inbox) if source]
    if len(task_sources) > 1:
        raise ValueError("Give only one of TASK, --file and --inbox.")
    if args.model is UNSET_MODEL:
        args.model = choose_model(has_task=bool(task_sources))
    if not args.file and not args.inbox:
        return main(argv=args)
    if args.inbox and args.model == "human" and not sys.stdin.isatty():
        raise ValueError("--inbox with --model human needs a terminal.")

    model = connect(args.model)
    show = hide_steps_for_human(show_message, args)

    def run_task_file(file: Path) -> TaskResult:
        return run_task(load_task(file), model, args.max_steps, show)

    if args.inbox:
        watch_inbox(resolve_outside_workspace(args.inbox), run_task_file)
    return EXIT_SUCCESS if run_task_file(Path(args.file)).is_success else EXIT_FAILURE


if __name__ == "__main__":
    sys.exit(run_lesson())
