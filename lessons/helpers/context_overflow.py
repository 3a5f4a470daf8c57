"""Detect and survive a full context window.

One server rejects a long request, with no standard error. Another silently drops its
oldest messages, and the only evidence is the number of input tokens that it reports.
"""

from collections.abc import Callable, Iterator

from lessons.helpers.messages import count_tokens, get_http_status
from simple_agent import Json, Message, Model, format_message, note, truncate_text

Compact = Callable[[list[Message]], list[Message] | None]  # None if it gains nothing

SMALL_CONTEXT_PROVIDERS = ("local", "ollama", "lmstudio")  # about 16,384 tokens
OVERFLOW_STATUSES = (400, 413, 422, 500)
MIN_RESULT_CHARS = 200
WARNING = (
    "The model saw only part of the conversation. Raise the context size "
    "(for Ollama, OLLAMA_CONTEXT_LENGTH=16384), or use /reset."
)


def has_small_context(spec: str) -> bool:
    return spec.partition(":")[0] in SMALL_CONTEXT_PROVIDERS


def may_be_overflow(error: BaseException | None) -> bool:
    return get_http_status(error) in OVERFLOW_STATUSES


def retry_on_overflow(
    model: Model, messages: list[Message], schemas: list[Json], compact: Compact
) -> tuple[list[Message], Message]:
    """Return the first list that the server accepts, and the reply to it."""
    for request in generate_attempts(messages, compact):
        try:
            return request, model(request, schemas)
        except Exception as error:
            if not may_be_overflow(error):
                raise
            last_error = error
    raise last_error


def generate_attempts(
    messages: list[Message], compact: Compact
) -> Iterator[list[Message]]:
    """Yield the list twice, and then ever shorter ones."""
    yield messages
    yield messages  # A transient error may pass, but an overflow recurs.
    if compacted_messages := compact(messages):
        messages = compacted_messages
        yield messages

    results = [message for message in messages if message["role"] == "tool"]
    max_chars = max((len(result["content"]) for result in results), default=0)
    while (max_chars := max_chars // 2) >= MIN_RESULT_CHARS:
        note("summary", f"Retrying with each result cut to {max_chars} characters")
        yield [truncate_result(message, max_chars) for message in messages]


def truncate_result(message: Message, max_chars: int) -> Message:
    if message["role"] != "tool":
        return message
    return message | {"content": truncate_text(message["content"], max_chars)}


def warn_of_overflow(model: Model) -> Model:
    """Warn if the input tokens are under a lower bound: one token for each word."""
    previous_messages: list[Message] = []
    previous_token_count = 0

    def ask_and_check(messages: list[Message], schemas: list[Json]) -> Message:
        nonlocal previous_messages, previous_token_count
        reply = model(messages, schemas)

        min_token_count = count_words(messages)
        if messages[: len(previous_messages)] == previous_messages:
            new_word_count = count_words(messages[len(previous_messages) :])
            min_token_count = max(
                min_token_count, previous_token_count + new_word_count
            )

        token_count = count_tokens(reply).input
        if 0 < token_count < min_token_count:
            note("warning", WARNING)
        previous_messages, previous_token_count = messages.copy(), token_count
        return reply

    return ask_and_check


def count_words(messages: list[Message]) -> int:
    return sum(len(format_message(message).split()) for message in messages)
