"""Streaming prints a reply's text as it arrives, and changes nothing else.

    python -m lessons.streaming "Tell me a long story"

    delta, delta, delta -> print the text of each -> assemble -> one complete reply

An adapter sends its request with a `send` function. This lesson passes one that uses
the SDK's streaming method. It returns only a complete reply, so no tool runs early.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

import httpx2

import simple_agent
from lessons.helpers import streams
from lessons.helpers.messages import get_http_status
from lessons.helpers.repl import hide_steps_for_human
from lessons.helpers.startup import create_parser, exit_on_setup_error
from lessons.helpers.streams import BrokenStreamError, OnText, StreamPrinter
from simple_agent import Message, Model, ModelError, connect, main, note, show_message

Send = Callable[..., Any]  # from a request's fields to the SDK's response


def stream_responses(create: Send, on_text: OnText, **request: Any) -> Any:
    """In the Responses API, the last event contains the complete response."""
    with create(stream=True, **request) as events:
        items = []
        for event in events:
            match event.type:
                case "response.output_text.delta":
                    on_text(event.delta)
                case "response.output_item.done":
                    items.append(event.item)
                case "response.completed" | "response.incomplete":
                    # Its encrypted reasoning may differ, so keep the streamed items.
                    event.response.output = items or event.response.output
                    return event.response
                case "response.failed":
                    raise ModelError(event.response.error.message)
                case "error":
                    raise ModelError(event.message)
    raise BrokenStreamError("The stream ended before the reply did.")


def stream_chat(create: Send, on_text: OnText, **request: Any) -> Any:
    request["stream_options"] = {"include_usage": True}
    chunks = []
    with create(stream=True, **request) as stream:
        for chunk in streams.read_chat_chunks(stream):
            chunks.append(chunk)
            if chunk.choices and (delta := chunk.choices[0].delta):
                # The content may be a list of parts. Only the text parts are kept.
                content = {"content": delta.content}
                delta.content = simple_agent.extract_chat_text(content)
                on_text(delta.content)
    return streams.assemble_chat_completion(chunks)


def stream_gemini(create_stream: Send, on_text: OnText, **request: Any) -> Any:
    chunks = []
    with closing(create_stream(**request)) as stream:
        for chunk in stream:
            chunks.append(chunk)
            for part in chunk.parts or []:
                if part.text and not part.thought:
                    on_text(part.text)
    return streams.assemble_gemini_response(chunks)


def enable_streaming(model: Model, on_text: OnText) -> Model:
    """Return a streaming copy of connect()'s partial(adapter, client, name)."""
    if not isinstance(model, functools.partial):  # It has no adapter, as with `human`.
        return model

    client = model.args[0]
    if model.func is simple_agent.ask_openai:
        send = client.responses.create
        stream = functools.partial(stream_responses, send, on_text)
    elif model.func is simple_agent.ask_chat:
        send = client.chat.completions.create
        stream = functools.partial(stream_chat, send, on_text)
    else:
        send = client.models.generate_content
        create_stream = client.models.generate_content_stream
        stream = functools.partial(stream_gemini, create_stream, on_text)
    return functools.partial(model, send=add_fallback(stream, send))


def add_fallback(stream: Send, send: Send) -> Send:
    """Use `stream` until a request fails with it and then succeeds with `send`."""
    is_streaming = True

    def send_with_fallback(**request: Any) -> Any:
        nonlocal is_streaming
        if not is_streaming:
            return send(**request)
        try:
            return stream(**request)
        except Exception as error:
            if not may_be_caused_by_streaming(error):
                raise
            reason = simple_agent.format_request_error(error)
        response = send(**request)
        note("streaming", f"Turned off, after this error: {reason}")
        is_streaming = False
        return response

    return send_with_fallback


def may_be_caused_by_streaming(error: Exception) -> bool:
    is_dropped = isinstance(error.__cause__, httpx2.RemoteProtocolError)
    is_broken = isinstance(error, BrokenStreamError | httpx2.RemoteProtocolError)
    return is_dropped or is_broken or get_http_status(error) in (400, 422)


PARSER = create_parser(__doc__)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = simple_agent.configure_process(argv, PARSER)
    printer = StreamPrinter()

    def connect_streaming(spec: str) -> Model:
        return printer.wrap_model(enable_streaming(connect(spec), printer.write))

    def show(message: Message) -> None:
        """Skip text that is already on the screen. A pipe needs its own copy."""
        if not printer.has_printed(message):
            show_message(message)
        elif message.get("calls"):
            show_message(message | {"content": ""})
        elif not (sys.stdout.isatty() and sys.stderr.isatty()):
            show_message(message)

    show_once = hide_steps_for_human(show, args)
    return main(connect=connect_streaming, show=show_once, argv=args)


if __name__ == "__main__":
    sys.exit(run_lesson())
