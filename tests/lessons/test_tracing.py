import os
import re

import pytest

from tests.fake_provider import Handler, Reply, Server, build_error_response

pytest.importorskip("opentelemetry.exporter.otlp.proto.http")
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

from lessons.tracing import run_lesson


class CollectorHandler(Handler):
    def do_POST(self):
        assert self.path == "/v1/traces"
        self.server.data += self.rfile.read(int(self.headers["content-length"]))
        self.write_response(200, b"")


@pytest.fixture
def collector():
    with Server(CollectorHandler) as collector:
        collector.data = b""
        yield collector


def test_spans_have_token_counts_and_no_text(server, collector, run_agent, spec):
    calls = [("ascii", {"text": "SECRET"}), ("read_file", {"path": "SECRET"})]
    server.script += [
        Reply("SECRET", calls),
        "SECRET",
        build_error_response(400, "SECRET"),
    ]
    flags = ["--model", spec, "--otlp", collector.url]
    run_agent(*flags, typed="SECRET\nSECRET\n", main=run_lesson)
    assert b"SECRET" not in collector.data

    export = trace_service_pb2.ExportTraceServiceRequest.FromString(collector.data)
    batches = export.resource_spans
    spans = [span for batch in batches for span in batch.scope_spans[0].spans]
    request = "generate_content test" if "gemini" in spec else "chat test"
    turn = "invoke_agent simple-agent"
    first_turn = [
        request,
        "execute_tool ascii",
        "execute_tool read_file",
        request,
        turn,
    ]
    assert [span.name for span in spans] == [*first_turn, request, turn]
    assert [span.status.code for span in spans] == [0, 0, 2, 0, 0, 2, 2]
    assert {span.parent_span_id for span in spans[:4]} == {spans[4].span_id}
    counts = {item.key: item.value.int_value for item in spans[0].attributes}
    assert counts["gen_ai.usage.input_tokens"] == 10
    assert counts["gen_ai.usage.output_tokens"] == 5


def test_console_exporter_writes_to_stderr(run_agent):
    result = run_agent("go", "--model=human", typed="done\n", main=run_lesson)
    assert result.out == "done\n"
    assert '"name": "invoke_agent simple-agent"' in result.err


def test_otel_variables_configure_the_exporter(collector, run_agent):
    os.environ["OTEL_SERVICE_NAME"] = "my-service"
    os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"{collector.url}/v1/traces"
    run_agent("go", "--model=human", typed="done\n", main=run_lesson)
    assert b"my-service" in collector.data


@pytest.mark.parametrize(
    ("name", "value"),
    [("OTEL_TRACES_EXPORTER", "zipkin"), ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")],
)
def test_unsupported_setting_is_a_usage_error(collector, run_agent, name, value):
    os.environ.update({"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, name: value})
    result = run_agent("go", "--model=human", main=run_lesson)
    assert result.status == 2 and "Set OTEL_" in result.err


def test_provider_attribute_follows_the_model_command(server, run_agent):
    server.script += ["one", "two"]
    result = run_agent("--model=chat:m", typed="a\n/model gemini\nb\n", main=run_lesson)
    providers = re.findall(r'"gen_ai.provider.name": "(.*)"', result.err)
    assert providers == ["chat", "chat", "gcp.gemini", "gcp.gemini"]
