"""Subagents: a tool that calls run() on a new list keeps the main context small.

    python -m lessons.subagents "Have a subagent find what calculator/ does"

    main list:       task, delegate(...), "one short answer"
    subagent's list:       question, read_file, 9,000 characters, read_file, ...

All that the subagent reads stays in its own list, which is then discarded. The main
list gains only the answer, so every later request is smaller. The trade-off is that the
subagent knows nothing but the question. In a program of your own, write:

    tools = TOOLS | {"delegate": SubagentRunner(TOOLS, model).delegate}
"""

import sys
from dataclasses import dataclass, replace

from lessons.helpers.messages import (
    READ_ONLY_TOOL_NAMES,
    Tools,
    build_conversation,
    build_feedback_message,
    enforce_role_alternation,
)
from lessons.helpers.startup import create_parser, exit_on_setup_error
from simple_agent import (
    Message,
    Model,
    StepLimitError,
    ask,
    configure_process,
    connect,
    format_message,
    main,
    note,
    run,
    system_message,
)
from tools import CONTEXT, PAGE_SIZE_CHARS, TOOLS

PROMPT = "When a task needs much reading, call delegate, and let a subagent do it."
STEP_LIMIT_PROMPT = "No steps remain. Say what you have found, and what is unchecked."
MAX_PREVIEW_CHARS = 60


@dataclass(eq=False)
class SubagentRunner:
    """Provides the `delegate` tool. Pass `model` here, or later to set_model()."""

    tools: Tools
    model: Model | None = None
    max_steps: int = 20

    def delegate(self, question: str) -> str:
        """Have a subagent read files or pages, and get back only its short answer.
        It cannot see this conversation, so give a whole question, with any paths."""
        if self.model is None:
            raise ValueError("SubagentRunner needs `model`, or a call of set_model()")
        model = enforce_role_alternation(self.model)
        tools = select_read_only_tools(self.tools)
        messages = [system_message(tools), {"role": "user", "content": question}]

        # The main agent must not overwrite a file that only the subagent has read.
        # private_sources stays shared, because the answer may quote such a file.
        context = replace(CONTEXT.get(), seen_prefix_by_file={})
        # Code that calls this tool gets whole files, but a model still needs pages.
        page_size_chars = min(context.page_size_chars, PAGE_SIZE_CHARS)
        with CONTEXT.set(replace(context, page_size_chars=page_size_chars)):
            try:
                answer = run(messages, model, tools, show_step, self.max_steps)
            except StepLimitError:
                answer = request_partial_answer(model, messages)

        results = [message for message in messages if message["role"] == "tool"]
        char_count = sum(len(result["content"]) for result in results)
        note("subagent", f"{char_count} characters were kept out of the main list")
        return answer

    def set_model(self, model: Model) -> Model:
        """Return `model`, so that this can wrap connect() and follow /model."""
        self.model = model
        return model


def select_read_only_tools(tools: Tools) -> Tools:
    """This excludes `delegate` too, so a subagent cannot recurse."""
    return {name: tool for name, tool in tools.items() if name in READ_ONLY_TOOL_NAMES}


def request_partial_answer(model: Model, messages: list[Message]) -> str:
    """Send one more request. It offers no tool, so the model can only answer."""
    reply = ask(model, [*messages, build_feedback_message(STEP_LIMIT_PROMPT)], [])
    return f"[Partial: the subagent reached its step limit.] {reply['content']}"


def show_step(message: Message) -> None:
    note("subagent", format_message(message, MAX_PREVIEW_CHARS))


PARSER = create_parser(__doc__)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    runner = SubagentRunner(TOOLS, max_steps=args.max_steps)
    return main(
        build_conversation(PROMPT),
        tools=TOOLS | {"delegate": runner.delegate},
        connect=lambda spec: runner.set_model(connect(spec)),
        argv=args,
    )


if __name__ == "__main__":
    sys.exit(run_lesson())
