"""A trace shows where the time went. It is made of spans: timed units of work.

    python -m lessons.tracing "Draw hi"                                # to stderr
    python -m lessons.tracing --otlp http://127.0.0.1:4318 "Draw hi"   # to a collector

    invoke_agent  |--------------------------------------|
    chat            |-----------|          |-----------|
    execute_tool                 |--------|

The turn is one span, and each request and each call is a span inside it.
Names follow OpenTelemetry's GenAI conventions. No span holds any text of a message.
"""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import simple_agent
from lessons.helpers.messages import count_tokens
from lessons.helpers.startup import (
    create_parser,
    exit_on_setup_error,
    require_lessons_extra,
)
from simple_agent import Json, Message, Model, Tool
from tools import TOOLS

with require_lessons_extra():
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, export
    from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer


@contextmanager
def start_span(
    tracer: Tracer, operation: str, target: str, kind: SpanKind = SpanKind.INTERNAL
) -> Iterator[Span]:
    """Time the block. An error's text may be private, so only its type is recorded."""
    with tracer.start_as_current_span(  # A span that starts in the block is its child.
        f"{operation} {target}",
        kind=kind,
        attributes={"gen_ai.operation.name": operation},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except BaseException as error:
            span.set_attribute("error.type", type(error.__cause__ or error).__name__)
            span.set_status(StatusCode.ERROR)
            raise


def connect_traced(tracer: Tracer, spec: str) -> Model:
    model = simple_agent.connect(spec)
    name = model.args[1] if isinstance(model, functools.partial) else spec
    operation = "generate_content" if spec.startswith("gemini") else "chat"

    def ask_traced(messages: list[Message], schemas: list[Json]) -> Message:
        with start_span(tracer, operation, name, SpanKind.CLIENT) as span:
            span.set_attribute("gen_ai.request.model", name)
            span.set_attribute("gen_ai.provider.name", get_provider_name(spec))
            reply = model(messages, schemas)
            if reply.get("usage"):
                tokens = count_tokens(reply)
                span.set_attribute("gen_ai.usage.input_tokens", tokens.input)
                span.set_attribute("gen_ai.usage.output_tokens", tokens.output)
            return reply

    return ask_traced


def trace_tool(tracer: Tracer, name: str, tool: Tool) -> Tool:
    @functools.wraps(tool)  # It keeps the hints and docstring, and so the schema.
    def call_traced(**arguments: Any) -> Any:
        with start_span(tracer, "execute_tool", name) as span:
            span.set_attribute("gen_ai.tool.name", name)
            return simple_agent.call_function(tool, arguments)

    return call_traced


def get_provider_name(spec: str) -> str:
    provider_name = spec.partition(":")[0]
    return "gcp.gemini" if provider_name == "gemini" else provider_name


def create_provider(url: str | None) -> TracerProvider:
    """Export to `url`, or else as OpenTelemetry's OTEL_ variables say."""
    # The second resource has OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES, and wins.
    resource = Resource.create({"service.name": "simple-agent"})
    provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))
    default_name = "otlp" if get_otlp_setting("ENDPOINT") else "console"
    names = "otlp" if url else os.getenv("OTEL_TRACES_EXPORTER", "").strip()
    for name in (names or default_name).replace(",", " ").split():
        if name != "none":
            provider.add_span_processor(create_processor(name, url))
    return provider


def create_processor(exporter_name: str, url: str | None) -> SpanProcessor:
    if exporter_name == "console":
        return export.SimpleSpanProcessor(export.ConsoleSpanExporter(out=sys.stderr))
    if exporter_name != "otlp":
        raise ValueError("Set OTEL_TRACES_EXPORTER to otlp, console or none.")
    if url:
        url = url.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
    elif get_otlp_setting("PROTOCOL") not in ("", "http/protobuf"):
        raise ValueError("Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to http/protobuf.")
    return export.BatchSpanProcessor(OTLPSpanExporter(endpoint=url))


def get_otlp_setting(name: str) -> str:
    value = os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}", "").strip()
    return value or os.getenv(f"OTEL_EXPORTER_OTLP_{name}", "").strip()


PARSER = create_parser(__doc__)
PARSER.add_argument("--otlp", metavar="URL", help="a collector, or use OTEL_ variables")


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = simple_agent.configure_process(argv, PARSER)
    provider = create_provider(args.otlp)
    tracer = provider.get_tracer("simple-agent")

    def run_traced(*arguments: Any) -> str:
        with start_span(tracer, "invoke_agent", "simple-agent") as span:
            span.set_attribute("gen_ai.agent.name", "simple-agent")
            span.set_attribute("gen_ai.provider.name", get_provider_name(args.model))
            return simple_agent.run(*arguments)

    tools = {name: trace_tool(tracer, name, tool) for name, tool in TOOLS.items()}
    connect = functools.partial(connect_traced, tracer)
    try:
        return simple_agent.main(
            tools=tools, connect=connect, run=run_traced, argv=args
        )
    finally:
        provider.shutdown()  # This exports the spans that are still queued.


if __name__ == "__main__":
    sys.exit(run_lesson())
