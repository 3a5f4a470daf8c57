"""Every step resends the whole list, so the tokens grow with the square of the steps.

    python -m lessons.costs "Read each file in calculator/, one at a time"
    python -m lessons.costs --example         # a recorded run, which needs no model

    step 1  ####
    step 2  ....####            If each step adds d tokens, then n steps send
    step 3  ........####        d + 2d + ... + nd, which is about d * n * n / 2.

The dots are the same as in the request before. With prompt caching, the server keeps
its work on them, and charges less. That holds only while the start of the list is
unchanged, so a cache misses after you edit the system prompt or compact the history.
"""

import json
import sys
from pathlib import Path
from typing import Any

import simple_agent
from lessons.helpers.messages import build_conversation, count_tokens
from lessons.helpers.repl import Run, add_commands
from lessons.helpers.startup import UNSET_MODEL, create_parser, exit_on_setup_error
from simple_agent import Json, Message, Model, connect, main, note, read_line

BAR_WIDTH = 36  # with the label and the numbers, 80 columns
EXAMPLE_PATH = Path(__file__).with_name("helpers") / "recorded_usage.json"


class TokenMeter:
    """Count at the model: a subagent's or a summary's reply never joins `messages`."""

    def __init__(self, messages: list[Message]) -> None:
        self.messages = messages
        self.replies: list[Message] = []  # Each has only a "usage" key.

    def count_requests(self, model: Model) -> Model:
        def ask_and_count(messages: list[Message], schemas: list[Json]) -> Message:
            reply = model(messages, schemas)
            self.replies.append({"usage": reply.get("usage") or {}})
            return reply

        return ask_and_count

    def report_turns(self, run: Run) -> Run:
        """Wrap `run`, so that each turn ends with its count, even after an error."""

        def run_and_report(*arguments: Any) -> str:
            start_index = len(self.replies)
            try:
                return run(*arguments)
            finally:
                if replies := select_counted(self.replies[start_index:]):
                    note("tokens", format_usage(replies))

        return run_and_report

    def format_totals(self, argument: str = "") -> str:
        """show the token totals, and the size of the context"""
        context = f"{len(self.messages)} message(s)"
        if replies := select_counted(self.messages):
            context += f", {sum(count_tokens(replies[-1])):,} tokens at the last reply"
        return f"Total: {format_usage(self.replies)}\nContext: {context}"


def select_counted(messages: list[Message]) -> list[Message]:
    """Return the replies for which the server reported a token count."""
    return [message for message in messages if count_tokens(message).input]


def get_cached_tokens(reply: Message) -> int | None:
    """Return the input tokens that came from the cache, or None if not reported."""
    usage = reply["usage"]
    details = usage.get("input_tokens_details") or usage.get("prompt_tokens_details")
    counts = usage | (details or {})
    count = counts.get("cached_tokens", counts.get("cached_content_token_count"))
    return None if count is None else int(count)


def format_usage(replies: list[Message]) -> str:
    input_tokens = sum(count_tokens(reply).input for reply in replies)
    output_tokens = sum(count_tokens(reply).output for reply in replies)
    cached_tokens = sum(get_cached_tokens(reply) or 0 for reply in replies)
    cached = f" ({cached_tokens:,} cached)" if cached_tokens else ""
    return (
        f"{input_tokens:,} in{cached}, {output_tokens:,} out, {len(replies)} request(s)"
    )


def format_chart(replies: list[Message], cached_price: float) -> str:
    if not replies:
        return "No tokens were counted. With no model, try --example."
    inputs = [count_tokens(reply).input for reply in replies]
    cached = [get_cached_tokens(reply) or 0 for reply in replies]

    lines = ["step   input  cached   so far"]
    for index, count in enumerate(inputs):
        dots = "." * round(BAR_WIDTH * cached[index] / max(inputs))
        bar = dots.ljust(round(BAR_WIDTH * count / max(inputs)), "#")
        total = sum(inputs[: index + 1])
        lines.append(f"{index + 1:>4} {count:>7} {cached[index]:>7} {total:>8}  {bar}")

    if all(get_cached_tokens(reply) is None for reply in replies):
        lines.append("The server reported no cached tokens.")
    else:
        saving = sum(cached) * (1 - cached_price) / sum(inputs)
        lines.append(f"If a cached token costs {cached_price:.0%} of a new one,")
        lines.append(f"caching saved {saving:.0%} of the input's cost.")
    return "\n".join(lines)


PARSER = create_parser(__doc__)
PARSER.add_argument("--example", action="store_true", help="chart a recorded run")
PARSER.add_argument(
    "--cached-price",
    type=float,
    default=0.1,
    help="a cached token's price, as a fraction of a new one's (default: %(default)s)",
)
PARSER.set_defaults(model=UNSET_MODEL)  # --example must not offer to download one.


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = simple_agent.configure_process(argv, PARSER)
    if not 0 <= args.cached_price <= 1:
        raise ValueError("--cached-price must be from 0 to 1.")
    if args.example:
        recording = json.loads(EXAMPLE_PATH.read_text("utf-8"))
        print(recording["about"])
        print(format_chart(recording["replies"], args.cached_price))
        return 0
    if args.model is UNSET_MODEL:
        args.model = simple_agent.choose_model(has_task=bool(args.task))

    messages = build_conversation()
    meter = TokenMeter(messages)

    def run_and_chart(*arguments: Any) -> str:
        try:
            return simple_agent.run(*arguments)
        finally:
            note("costs", format_chart(select_counted(messages), args.cached_price))

    return main(
        messages,
        connect=lambda spec: meter.count_requests(connect(spec)),
        read=add_commands(read_line, {"/cost": meter.format_totals}),
        run=meter.report_turns(run_and_chart),
        argv=args,
    )


if __name__ == "__main__":
    sys.exit(run_lesson())
