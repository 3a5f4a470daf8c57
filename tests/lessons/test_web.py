import io
import os
import socket
from types import SimpleNamespace

import pytest

from simple_agent import ErrorText, dispatch
from tests.fake_provider import Handler, Server, build_call_reply
from tools import CONTEXT, PAGE_SIZE_CHARS

ddgs, pypdf = pytest.importorskip("ddgs"), pytest.importorskip("pypdf")
from lessons.web import WEB_TOOLS, run_lesson  # noqa: E402

HTML = {"content-type": "text/html"}


def build_pdf():
    from pypdf.annotations import Link
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def build_dictionary(**entries):
        return DictionaryObject(
            {NameObject(f"/{key}"): entries[key] for key in entries}
        )

    writer, content, buffer = pypdf.PdfWriter(), DecodedStreamObject(), io.BytesIO()
    page = writer.add_blank_page(200, 200)
    font = build_dictionary(
        Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica")
    )
    page[NameObject("/Resources")] = build_dictionary(Font=build_dictionary(F=font))
    content.set_data(b"BT /F 12 Tf 9 99 Td (In a PDF) Tj ET")
    page.replace_contents(content)
    writer.add_annotation(0, Link(rect=(0, 0, 9, 9), url="http://cited.test/"))
    writer.write(buffer)
    return buffer.getvalue()


PAGES = {
    "/a/page": (
        200,
        b"<script>x</script><h1>Caf\xe9</h1><p>See <a href=b>th<b>is</b></a>.",
        HTML,
    ),
    "/deep": (200, b"<div>" * 3000 + b"deep</html>after", HTML),
    "/blocks": (
        200,
        b"<base href=/z/><h5>A</h5><section>1</section><a href=b>2</a>",
        HTML,
    ),
    "/moved": (302, b"", {"location": "/a/page"}),
    "/redirect-loop": (302, b"", {"location": "/redirect-loop"}),
    "/to-link-local": (302, b"", {"location": "http://link-local.test/"}),
    "/long": (200, b"x" * PAGE_SIZE_CHARS + b"the end", {}),
    "/pdf": (200, build_pdf(), {}),
    "/declared": (200, b"Caf\xe9", {"content-type": "text/plain; charset=cp1252"}),
    "/log": (200, b"Error: disk full", {}),
    "/binary": (200, b"\x89PNG\0\0", {}),
    "/missing": (404, b"", {}),
    "/search": (
        200,
        b'<div class=body><h2>Cats</h2><a href="http://c.test/">On cats</a></div>',
        HTML,
    ),
}


class SiteHandler(Handler):
    def do_GET(self):
        self.write_response(*PAGES[self.path.split("?")[0]])

    do_POST = do_GET  # Releases of ddgs differ.


@pytest.fixture
def site(auto_approve):
    with Server(SiteHandler) as site:
        yield site.url


def call_web_tool(tool="read_page", **arguments):
    return dispatch({"name": tool, "arguments": arguments}, WEB_TOOLS)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/moved", "# Café\n\nSee [th**is**]({site}/a/b)."),
        ("/deep", "deep after"),
        ("/blocks", "##### A\n\n1\n\n[2]({site}/z/b)"),
        ("/pdf", "[page 1]\nIn a PDF\n<http://cited.test/>"),
    ],
)
def test_document_becomes_text_with_absolute_links(site, path, expected):
    result = WEB_TOOLS["read_page"](site + path)
    assert result.value == expected.format(site=site)
    assert result.startswith(result.value)


def test_long_page_is_paginated_and_its_value_is_whole(site):
    result = WEB_TOOLS["read_page"](f"{site}/long")
    footer = f"\n[read_page: go on with offset={PAGE_SIZE_CHARS}]"
    assert result == "x" * PAGE_SIZE_CHARS + footer
    assert result.value == "x" * PAGE_SIZE_CHARS + "the end"
    assert call_web_tool(url=f"{site}/long", offset=PAGE_SIZE_CHARS) == "the end"


def test_only_a_guessed_encoding_is_named(site):
    assert "[read_page: the encoding was guessed" in call_web_tool(url=f"{site}/a/page")
    assert call_web_tool(url=f"{site}/declared") == "Café"


@pytest.mark.parametrize(
    ("path", "expected"),
    [("/missing", "404"), ("/redirect-loop", "redirects"), ("/binary", "binary data")],
)
def test_unreadable_page_is_an_error(site, path, expected):
    result = call_web_tool(url=site + path)
    assert isinstance(result, ErrorText) and expected in result


def test_page_that_starts_with_error_is_not_a_failure(site):
    result = call_web_tool(url=f"{site}/log")
    assert result == "Error: disk full" and not isinstance(result, ErrorText)


def test_lesson_sends_the_page_to_the_model(site, server, run_agent):
    server.script += [build_call_reply("read_page", url=f"{site}/pdf"), "done"]
    assert run_agent("go", "--yes", main=run_lesson).out == "done\n"
    assert "In a PDF" in server.requests[1].text


def test_network_rules_apply_to_every_redirect(site, monkeypatch):
    resolve = socket.getaddrinfo

    def resolve_test_host(host, port, *args, **options):
        if host == "link-local.test":
            assert port is None, "the client tried to connect"
            return [(0, 0, 0, "", ("169.254.1.1", 0))]
        return resolve(host, port, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_test_host)
    assert "link-local address" in call_web_tool(url=f"{site}/to-link-local")
    del os.environ["AGENT_YES"]
    assert "needs approval" in call_web_tool(url=f"{site}/pdf")


def test_search_uses_ddgs_with_a_loopback_engine(site, monkeypatch):
    from ddgs.engines import ENGINES

    engine = ENGINES["text"]["duckduckgo"]
    monkeypatch.setattr(engine, "search_url", f"{site}/search")
    monkeypatch.setitem(ENGINES, "text", {"duckduckgo": engine})
    assert call_web_tool("web_search", query="cats") == "Cats\nhttp://c.test/\nOn cats"


def test_each_new_query_needs_approval_after_private_data(questions, monkeypatch):
    monkeypatch.setattr(ddgs, "DDGS", lambda: SimpleNamespace(text=lambda *_, **__: []))
    call_web_tool("web_search", query="before")
    CONTEXT.get().private_sources.add("notes.txt")
    for query in "before", "after", "after":
        call_web_tool("web_search", query=query)
    (question,) = questions
    assert "'after'" in question and "notes.txt" in question


def test_nothing_is_sent_without_approval_after_private_data(monkeypatch):
    attempts = []
    monkeypatch.setattr(ddgs, "DDGS", lambda: attempts.append("search"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_: attempts.append(host))
    CONTEXT.get().private_sources.add("notes.txt")
    assert "needs approval" in call_web_tool("web_search", query="private")
    assert "needs approval" in call_web_tool(url="http://public.test/?q=private")
    assert attempts == []


def test_later_offset_of_a_private_page_is_private_after_a_reset(site):
    call_web_tool(url=f"{site}/moved")
    CONTEXT.get().reset()
    assert "Café" in call_web_tool(url=f"{site}/moved", offset=1)
    assert CONTEXT.get().private_sources == {f"{site}/moved", f"{site}/a/page"}


@pytest.mark.parametrize("offset", [-1, 99_999])
def test_offset_outside_the_page_is_an_error(site, offset):
    assert f"offset {offset} is outside" in call_web_tool(
        url=f"{site}/long", offset=offset
    )
