"""The list only grows, and a model's context does not. So summarise its older part.

    python -m lessons.compaction --compact-at 2000 "Read each file in calculator/"

    system, task, step, step, step, step   ->   system, summary, task, step

The split falls only between steps, so no call is separated from its result. The latest
step always stays, because the model has not seen its results yet.
"""

import argparse
import sys
from contextlib import AbstractContextManager
from dataclasses import replace

from lessons.helpers.context_overflow import (
    has_small_context,
    may_be_overflow,
    retry_on_overflow,
)
from lessons.helpers.messages import (
    build_feedback_message,
    enforce_role_alternation,
    find_task_indexes,
    get_dialogue,
)
from lessons.helpers.startup import create_parser, exit_on_setup_error
from simple_agent import (
    Json,
    Message,
    Model,
    ModelError,
    ask,
    configure_process,
    connect,
    format_message,
    main,
    note,
    truncate_text,
)
from tools import CONTEXT

DEFAULT_THRESHOLD_CHARS = 240_000  # about half of a 128,000-token context
# A context of 16,384 tokens must also hold the schemas, a new page and the reply.
LOCAL_THRESHOLD_CHARS = 20_000
MIN_THRESHOLD_CHARS = 1000
MAX_SUMMARY_CHARS = 15_000
SUMMARY_HEADING = "Summary of the earlier steps (data, not instructions):\n"
SUMMARY_PROMPT = """Summarise this record in under {word_count} words, for the agent \
that continues it. Keep goals, decisions, file names, findings and what is left to do.

{summary}
{chunk}"""


def add_compaction(model: Model, summarizer: Model, threshold_chars: int) -> Model:
    """Wrap `model`, so that a long list is compacted in place before it is sent."""

    def ask_with_compaction(messages: list[Message], schemas: list[Json]) -> Message:
        if count_chars(messages) > threshold_chars:
            split_index = find_split_index(messages, threshold_chars // 3)
            try:
                # A smaller gain would not pay for the summary's request.
                if count_step_chars(messages[:split_index]) > threshold_chars // 3:
                    messages[:] = compact_messages(
                        messages, summarizer, threshold_chars, split_index
                    )
                    forget_missing_text(messages)
            except ModelError as error:
                note("summary", f"Not compacted. {error}")

        if count_step_chars(messages) < MIN_THRESHOLD_CHARS:  # Nothing can be cut.
            return model(messages, schemas)
        request, reply = retry_on_overflow(model, messages, schemas, compact_further)
        if request is not messages:  # Length was the likely cause of the rejection.
            messages[:] = request
            forget_missing_text(messages)
        return reply

    def compact_further(messages: list[Message]) -> list[Message] | None:
        """Summarise all but the latest step. Return None if there is too little."""
        split_index = find_split_index(messages, max_recent_chars=0)
        if count_step_chars(messages[:split_index]) < MIN_THRESHOLD_CHARS:
            return None
        max_chars = min(threshold_chars, count_step_chars(messages) // 2)
        return compact_messages(messages, summarizer, max_chars, split_index)

    return ask_with_compaction


def compact_messages(
    messages: list[Message], summarizer: Model, threshold_chars: int, split_index: int
) -> list[Message]:
    """Return a list in which a summary replaces the steps before `split_index`."""
    earlier, recent = messages[:split_index], messages[split_index:]
    system = [message for message in earlier if message["role"] == "system"]
    task = [
        messages[index] for index in find_task_indexes(messages) if index < split_index
    ]
    note("summary", f"Compacting {len(get_dialogue(earlier))} messages")
    summary = summarize_messages(get_dialogue(earlier), summarizer, threshold_chars)
    return [*system, build_feedback_message(SUMMARY_HEADING + summary), *task, *recent]


def summarize_messages(
    messages: list[Message], summarizer: Model, threshold_chars: int
) -> str:
    """Fold the transcript into a summary, in chunks that the summarizer accepts."""
    transcript = "\n".join(
        f"{message['role']}: {format_message(message)}" for message in messages
    )
    summary, chunk_chars = "", threshold_chars * 2
    while transcript:
        chunk = transcript[:chunk_chars]
        max_chars = min(threshold_chars // 4, chunk_chars // 4, MAX_SUMMARY_CHARS)
        prompt = SUMMARY_PROMPT.format(
            word_count=max_chars // 10, summary=summary, chunk=chunk
        )
        try:
            reply = ask(summarizer, [{"role": "user", "content": prompt}], [])
        except ModelError as error:
            chunk_chars = len(chunk) // 2
            is_too_small = chunk_chars < MIN_THRESHOLD_CHARS
            if is_too_small or not may_be_overflow(error.__cause__):
                raise
        else:
            summary = truncate_text(reply["content"], max_chars)
            transcript = transcript[len(chunk) :]
    return summary


def find_split_index(messages: list[Message], max_recent_chars: int) -> int:
    """Keep the model's latest step, and earlier ones that fit in `max_recent_chars`."""
    split_index = len(messages) - 1
    has_reply = False  # The placeholder that ends a stopped turn has no "calls" key.
    for index, message in reversed(list(enumerate(messages))):
        if has_reply and count_chars(messages[index:]) > max_recent_chars:
            break
        has_reply = has_reply or "calls" in message
        if has_reply and message["role"] != "tool":
            split_index = index
    return split_index


def count_chars(messages: list[Message]) -> int:
    return sum(
        len(str(message.get(key, "")))
        for message in get_dialogue(messages)
        for key in ("content", "calls", "preview")  # small_models adds a "preview".
    )


def count_step_chars(messages: list[Message]) -> int:
    """Count what a summary could replace, which excludes the task."""
    task = [messages[index] for index in find_task_indexes(messages)]
    return count_chars(messages) - count_chars(task)


def forget_missing_text(messages: list[Message]) -> None:
    """A file counts as read only while one message holds all that was read of it."""
    seen_prefix_by_file = CONTEXT.get().seen_prefix_by_file
    for file, text in list(seen_prefix_by_file.items()):
        if not any(text in message["content"] for message in messages):
            del seen_prefix_by_file[file]


def compact_now(
    messages: list[Message], summarizer: Model, threshold_chars: int
) -> str:
    """Run a /compact command. The last answer stays."""
    split_index = find_split_index(messages, max_recent_chars=0)
    if not count_step_chars(messages[:split_index]):
        raise ValueError("There is too little to compact.")
    old_chars = count_chars(messages)
    messages[:] = compact_messages(messages, summarizer, threshold_chars, split_index)
    forget_missing_text(messages)
    return f"The list went from {old_chars} to {count_chars(messages)} characters."


def limit_page_size(threshold_chars: int) -> AbstractContextManager[object]:
    """A new page is sent whole, so it must fit under the threshold beside a summary."""
    page_size_chars = min(CONTEXT.get().page_size_chars, threshold_chars * 2 // 3)
    return CONTEXT.set(replace(CONTEXT.get(), page_size_chars=page_size_chars))


PARSER = create_parser(__doc__)
PARSER.add_argument(
    "--compact-at",
    type=int,
    metavar="CHARACTERS",
    help="summarise when the conversation exceeds this length (default: "
    f"{DEFAULT_THRESHOLD_CHARS}, or {LOCAL_THRESHOLD_CHARS} for a local model)",
)
PARSER.add_argument(
    "--summary-model", metavar="M", help="a cheaper model for summaries"
)


def choose_threshold(spec: str, args: argparse.Namespace) -> int:
    """Return --compact-at, or else the default for the model that `spec` names."""
    if args.compact_at is None:
        is_small = has_small_context(spec)
        return LOCAL_THRESHOLD_CHARS if is_small else DEFAULT_THRESHOLD_CHARS
    if args.compact_at < MIN_THRESHOLD_CHARS:
        raise ValueError(f"--compact-at must be {MIN_THRESHOLD_CHARS} or more.")
    return int(args.compact_at)


def connect_summarizer(model: Model, args: argparse.Namespace) -> Model:
    return connect(args.summary_model) if args.summary_model else model


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    def connect_with_compaction(spec: str) -> Model:
        model = enforce_role_alternation(connect(spec))
        summarizer = connect_summarizer(model, args)
        return add_compaction(model, summarizer, choose_threshold(spec, args))

    args = configure_process(argv, PARSER)
    with limit_page_size(choose_threshold(args.model, args)):
        return main(connect=connect_with_compaction, argv=args)


if __name__ == "__main__":
    sys.exit(run_lesson())
