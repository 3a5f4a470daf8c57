"""A streamed reply: print its deltas safely, and assemble its chunks."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

lazy from google.genai.types import Content
lazy from openai import APIError
lazy from openai.lib.streaming.chat import ChatCompletionStreamState

from simple_agent import (
    Json,
    Message,
    Model,
    ModelError,
    clear_status_line,
    redact_api_keys,
    sanitize_output,
)

OnText = Callable[[str], None]
MAX_KEY_PREFIX_CHARS = 8  # as in sk-proj-


class PlainStream(AbstractContextManager["PlainStream"]):
    """Print text to stderr, and end its line on exit."""

    has_text = False

    def write(self, text: str) -> None:
        if not self.has_text:
            clear_status_line()
        self.has_text = True
        print(text, end="", file=sys.stderr, flush=True)

    def __exit__(self, *error: object) -> None:
        if self.has_text:
            print(file=sys.stderr)


class StreamPrinter:
    """`open_output` returns a context manager that has a write() method."""

    def __init__(self, open_output: Callable[[], Any] = PlainStream) -> None:
        self.open_output = open_output
        self.text = ""  # the deltas of the latest reply
        self.withheld_text = ""
        self.has_calls = False  # whether that reply had calls, before any wrapper

    def wrap_model(self, model: Model) -> Model:
        """Wrap a model that calls write(), so that each request has its own output."""

        def ask_and_print(messages: list[Message], schemas: list[Json]) -> Message:
            self.text = self.withheld_text = ""
            with self.open_output() as self.output:
                try:
                    reply = model(messages, schemas)
                finally:  # After Ctrl-C, the withheld text may be most of a key.
                    if len(self.withheld_text) > MAX_KEY_PREFIX_CHARS:
                        self.output.write("[redacted API key]")
                    elif self.withheld_text:
                        self.output.write(sanitize_output(self.withheld_text))
            self.has_calls = bool(reply.get("calls"))
            return reply

        return ask_and_print

    def write(self, delta: str) -> None:
        """Print `delta`, but withhold an ending that may begin an API key or a CRLF."""
        self.text += delta
        text = redact_api_keys(self.withheld_text + delta)
        key_names = [name for name in os.environ if name.endswith("_API_KEY")]
        targets = ["\r\n", *(os.environ[name].strip() for name in key_names)]
        index = min(find_partial_match(text, target) for target in targets)
        self.withheld_text = text[index:]
        if index:
            self.output.write(sanitize_output(text[:index]))

    def has_printed(self, message: Message) -> bool:
        """Return whether the latest stream had this text. A wrapper may replace it."""
        text = message["content"].strip()
        if message["role"] != "assistant" or not self.text:
            return False
        if message.get("calls"):
            return text in self.text
        return self.text.rstrip().endswith(text)


def find_partial_match(text: str, target: str) -> int:
    """Return the index at which `text` ends with a prefix of `target`, or len(text)."""
    indexes = range(max(len(text) - len(target) + 1, 0), len(text))
    matches = (index for index in indexes if target.startswith(text[index:]))
    return next(matches, len(text))


# ---- Assembling the response of the SDK's non-streaming method -----------------------


class BrokenStreamError(Exception):
    """A stream ended early, or its chunks cannot be assembled."""


def read_chat_chunks(stream: Any) -> Iterator[Any]:
    try:
        yield from stream
    except APIError as error:
        if isinstance(error.body, str):  # The SDK would omit {"error": "some text"}.
            raise ModelError(error.body) from error
        raise


def assemble_chat_completion(chunks: list[Any]) -> Any:
    """Run the SDK's accumulator, and correct the fields that it gets wrong."""
    choices = [choice for chunk in chunks for choice in chunk.choices or []]
    reasons = [choice.finish_reason for choice in choices if choice.finish_reason]
    if not reasons:
        raise BrokenStreamError("The stream ended before the reply did.")
    deltas = [choice.delta for choice in choices if choice.delta]
    details = [item for delta in deltas for item in pop_reasoning_details(delta)]

    state = ChatCompletionStreamState[Any]()
    try:
        for chunk in chunks:
            if chunk.choices and chunk.choices[0].delta:
                state.handle_chunk(chunk)
        completion = state.current_completion_snapshot
    except Exception as error:  # For example, a call's delta has no index.
        raise BrokenStreamError(f"The SDK cannot join the chunks: {error}") from error

    completion.choices[0].finish_reason = reasons[-1]
    message: Any = completion.choices[0].message
    call_deltas = [call for delta in deltas for call in delta.tool_calls or []]
    names = {call.function.name for call in call_deltas if call.function}
    for call in message.tool_calls or []:
        if call.function.name not in names:
            raise BrokenStreamError("Two calls in the stream have the same index.")
        del call.index  # Some servers reject this field in a request.
    message.reasoning_details = merge_reasoning_details(details)
    usages = [chunk.usage for chunk in chunks if chunk.usage]
    completion.usage = usages[-1] if usages else None
    return completion


def pop_reasoning_details(delta: Any) -> list[Json]:
    """Remove OpenRouter's field, in which the SDK would concatenate every string."""
    return delta.model_extra.pop("reasoning_details", None) or []


def merge_reasoning_details(fragments: list[Json]) -> list[Json]:
    """Concatenate each item's text. An item with encrypted `data` is complete."""
    items: list[Json] = []
    for fragment in fragments:
        item = items[-1] if items else {}
        is_same = all(item.get(key) == fragment.get(key) for key in ("type", "index"))
        if not is_same or fragment.get("data"):
            items.append(fragment)
            continue
        for key, value in fragment.items():
            if value and key in ("text", "summary"):
                item[key] = (item.get(key) or "") + value
            elif value:
                item[key] = value
    return items


def assemble_gemini_response(chunks: list[Any]) -> Any:
    """Gemini's SDK has no accumulator. Each chunk is a response with some parts."""
    parts: list[Any] = []
    for part in [part for chunk in chunks for part in chunk.parts or []]:
        if parts and is_plain_text(parts[-1]) and is_plain_text(part):
            parts[-1].text += part.text
        elif part.text or not is_plain_text(part):
            parts.append(part)

    for chunk in reversed(chunks):
        if chunk.candidates and chunk.candidates[0].finish_reason:
            chunk.candidates[0].content = Content(role="model", parts=parts)
            chunk.usage_metadata = chunks[-1].usage_metadata
            return chunk
        if chunk.prompt_feedback and chunk.prompt_feedback.block_reason:
            return chunk  # The adapter reports the reason.
    raise BrokenStreamError("The stream ended before the reply did.")


def is_plain_text(part: Any) -> bool:
    return bool(part.to_json_dict().keys() == {"text"})
