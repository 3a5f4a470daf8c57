"""curl and ping, against a loopback server. test_network_rules.py covers approval."""

import dataclasses
import gzip
import os
import re
import shutil
import socket
import time

import httpx2
import pytest

import tools
from simple_agent import MAX_RESULT_CHARS
from tests.conftest import call_tool
from tests.fake_provider import Handler, Server

HTML_HEADERS = {"content-type": "text/html"}
HTML_BODY = b"<style>p{}</style><script>x()</script><h1>Hi</h1>\n\n<p>a &amp; b"
GZIP_HEADERS = {"content-encoding": "gzip"}
META_TAG = '<meta charset="koi8-r">'
LONG_TEXT = "".join(f"{number:05}漢" for number in range(4000))
RESPONSE_BY_PATH = {
    "/html": (200, HTML_BODY, HTML_HEADERS),
    "/gzip": (200, gzip.compress(b"unzipped"), GZIP_HEADERS),
    "/gzip-bomb": (200, gzip.compress(b"a" * 30_000_000), GZIP_HEADERS),
    "/latin": (200, b"caf\xe9", {"content-type": "text/plain; charset=ISO-8859-1"}),
    "/undeclared": (200, b"caf\xe9", {}),
    "/misdeclared": (200, b"caf\xe9", {"content-type": "text/plain; charset=utf-8"}),
    "/unknown": (200, b"caf\xe9", {"content-type": "text/plain; charset=unknown"}),
    "/meta": (200, f"{META_TAG}привет".encode("koi8-r"), HTML_HEADERS),
    "/source": (200, f"{META_TAG}é".encode(), {"content-type": "text/plain"}),
    "/long": (200, LONG_TEXT.encode(), {}),
    "/long-headers": (200, LONG_TEXT.encode(), {"x-padding": "x" * 20_000}),
    "/binary": (200, b"\0\1\2", {}),
    "/redirect": (302, b"", {"location": "/html"}),
    "/missing": (404, b"not found", {}),
}
STREAM_BY_PATH = {  # (prefix, repeated chunk, delay in seconds)
    "/endless": (b"HTTP/1.1 200 OK\r\n\r\n", b"x" * 65536, 0),
    "/slow-body": (b"HTTP/1.1 200 OK\r\n\r\n", b"x", 0.02),
    "/slow-headers": (b"HTTP/1.1 200 OK\r\nX: ", b"x", 0.02),
}


class SiteHandler(Handler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.server.user_agent = self.headers["user-agent"]
        if self.path in RESPONSE_BY_PATH:
            self.write_response(*RESPONSE_BY_PATH[self.path])
            return
        prefix, chunk, delay_seconds = STREAM_BY_PATH[self.path]
        self.wfile.write(prefix)
        for _ in range(1000):
            self.wfile.write(chunk)
            time.sleep(delay_seconds)
        self.server.paths.append("stream completed")


@pytest.fixture
def site(auto_approve):
    with Server(SiteHandler) as site:
        site.paths = []
        yield site


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/html", "Hi a & b"),
        ("/gzip", "unzipped"),
        ("/latin", "café"),
        ("/source", f"{META_TAG}é"),
        ("/binary", "[This is not text.]"),
    ],
)
def test_body_is_converted_to_text(site, path, expected):
    result = tools.curl(site.url + path)
    assert result.startswith("HTTP 200 OK\n") and result.endswith(f"\n\n{expected}")


@pytest.mark.parametrize("path", ["/undeclared", "/misdeclared", "/unknown"])
def test_guessed_encoding_is_reported(site, path):
    result = tools.curl(site.url + path)
    assert result.endswith("café\n[curl: the encoding was guessed to be cp1252]")


def test_meta_tag_declares_the_encoding(site):
    assert "\n\nпривет" in tools.curl(site.url + "/meta")


def test_raw_preserves_the_markup(site):
    assert "<h1>Hi</h1>" in tools.curl(site.url + "/html", raw=True)


@pytest.mark.parametrize("path", ["/long", "/long-headers"])
def test_pages_concatenate_to_the_body(site, path):
    text, offset = "", 0
    while True:
        result = call_tool("curl", url=site.url + path, offset=offset)
        assert len(result) <= MAX_RESULT_CHARS
        page, _, footer = result.partition("\n\n")[2].partition("\n[curl: ")
        text += page
        if not (match := re.search(r"offset=(\d+)", footer)):
            break
        offset = int(match[1])
    assert text == LONG_TEXT


@pytest.mark.parametrize("offset", [-1, 24_000])
def test_invalid_offset_is_reported_with_the_length(site, offset):
    with pytest.raises(ValueError, match=f"offset {offset} .* length is 24000"):
        tools.curl(site.url + "/long", offset=offset)


def test_redirect_is_reported_and_not_followed(site):
    result = tools.curl(site.url + "/redirect")
    assert "HTTP 302" in result and "location: /html" in result
    assert site.paths == ["/redirect"]


@pytest.mark.parametrize("path", ["/gzip-bomb", "/endless"])
def test_response_size_is_limited(site, path):
    assert f"limit of {tools.MAX_BYTES} bytes" in call_tool("curl", url=site.url + path)
    assert site.paths == [path]


@pytest.mark.parametrize("path", ["/slow-body", "/slow-headers"])
def test_total_time_is_limited(site, path):
    with pytest.raises((TimeoutError, httpx2.TransportError)):
        tools.fetch_url(site.url + path, timeout_seconds=0.3)
    assert site.paths == [path]


def test_no_proxy_is_used(site):
    os.environ["HTTP_PROXY"] = site.url
    assert "HTTP 200" in tools.curl(site.url + "/html")
    assert site.paths == ["/html"]  # A proxy would have received the full URL.


def test_loopback_needs_approval(site):
    del os.environ["AGENT_YES"]
    assert "needs approval" in call_tool("curl", url=site.url + "/html")
    assert site.paths == []


def test_user_agent_names_the_product(site):
    tools.curl(site.url + "/html")
    assert site.user_agent.startswith("simple-agent/")


def test_dns_rebinding_sends_no_request(site, monkeypatch):
    stubbed_dns_answers = [[(0, 0, 0, "", ("127.0.0.2", 0))]]
    getaddrinfo = socket.getaddrinfo

    def resolve_host(*args, **kwargs):
        return (
            stubbed_dns_answers.pop()
            if stubbed_dns_answers
            else getaddrinfo(*args, **kwargs)
        )

    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    assert "changed its address" in call_tool("curl", url=site.url + "/html")
    assert site.paths == []


@pytest.mark.parametrize(
    "host", ["-h", "x; echo hi", "", "a b", "$(id)", "localhost\n", "http://a"]
)
def test_ping_rejects_an_invalid_host(host):
    assert "bare host name" in call_tool("ping", host=host)


@pytest.mark.skipif(not shutil.which("ping"), reason="ping is not installed")
def test_ping_runs_the_system_program(auto_approve):
    result = tools.ping("127.0.0.1")
    assert result.startswith("Exit status 0") and "ttl=" in result.lower()


def test_ping_falls_back_to_a_tcp_connect(site, monkeypatch):
    os.environ["PATH"] = "/nonexistent"
    monkeypatch.setattr(tools, "PING_FALLBACK_PORT", site.server_port)
    expected = f"A TCP connect to 127.0.0.1 port {site.server_port} took"
    assert tools.ping("127.0.0.1").startswith(expected)


@pytest.mark.parametrize(
    ("path", "offset", "expected"),
    [
        ("/html", 0, "Hi a & b"),
        ("/undeclared", 0, "café"),
        pytest.param("/long", 6, LONG_TEXT[6:], id="/long"),
        ("/binary", 0, None),
        ("/redirect", 0, None),
        ("/missing", 0, None),
    ],
)
def test_curl_value_is_the_text_of_a_successful_response(site, path, offset, expected):
    assert tools.curl(site.url + path, offset=offset).value == expected


def test_page_size_includes_the_response_head(site):
    context = dataclasses.replace(tools.CONTEXT.get(), page_size_chars=500)
    with tools.CONTEXT.set(context):
        result = tools.curl(site.url + "/long")
    assert result.startswith("HTTP 200") and result.index("\n[curl: ") == 500


@pytest.mark.parametrize(("returncode", "expected"), [(0, "output"), (1, None)])
def test_ping_value_is_the_output_of_a_successful_run(
    auto_approve, monkeypatch, returncode, expected
):
    """The program is a stub, so no packet is sent."""
    process_result = tools.ProcessResult(returncode, "output")
    monkeypatch.setattr(shutil, "which", lambda program: "/bin/ping")
    monkeypatch.setattr(tools, "run_subprocess", lambda command: process_result)
    result = tools.ping("127.0.0.1")
    assert (result, result.value) == (f"Exit status {returncode}\noutput", expected)
