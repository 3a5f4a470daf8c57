"""Research is two tools: one finds URLs, and one converts a URL's page to Markdown.

    python -m lessons.web "What is new in the latest Python release? Cite the page."

    web_search(query) -> URLs -> read_page(url) -> Markdown, which links to more URLs

Raw HTML is mostly markup, and would fill the context. Markdown keeps what a model can
use: the text, the headings, and the links that lead to the next page.
"""

import functools
import io
import sys
import time
from contextlib import suppress
from urllib.parse import urljoin

import bs4
import httpx2

import tools
from lessons.helpers.messages import Tools
from lessons.helpers.startup import (
    create_parser,
    exit_on_setup_error,
    require_lessons_extra,
)
from simple_agent import configure_process, main
from tools import TIMEOUT_SECONDS, TOOLS, ResultText

with require_lessons_extra():
    import ddgs
    import pypdf
    from markdownify import MarkdownConverter

MAX_SEARCH_RESULTS = 8
MAX_SNIPPET_CHARS = 500
MAX_REDIRECTS = 5


def web_search(query: str) -> str:
    """Search the web: titles, URLs and snippets."""
    tools.approve_destination(f"A web search for {query!r}")  # A query can leak data.
    return "\n\n".join(
        f"{result['title']}\n{result['href']}\n{result['body'][:MAX_SNIPPET_CHARS]}"
        for result in ddgs.DDGS().text(query, max_results=MAX_SEARCH_RESULTS)
    )


def read_page(url: str, offset: int = 0) -> str:
    """Read a web page or PDF as Markdown, in parts, from a character offset."""
    response, body = fetch_following_redirects(url)
    footer = ""
    if body.startswith(b"%PDF"):
        text = extract_pdf_text(body)
    else:
        text, encoding = tools.decode_response(response, body)
        if "\0" in text:
            raise ValueError(f"{url} is binary data, not HTML, PDF or text")
        if tools.is_html(response):
            text = convert_html_to_markdown(text, str(response.url))
        if encoding != response.charset_encoding:  # It was guessed, not declared.
            footer = tools.format_encoding_footer("read_page", encoding)
    page = tools.paginate_text("read_page", text, offset)
    return ResultText(page + footer, value=text[offset:])


def fetch_following_redirects(url: str) -> tuple[httpx2.Response, bytes]:
    """Return the final response and its body. fetch_url() authorizes every hop."""
    for _ in range(MAX_REDIRECTS + 1):
        response, body = tools.fetch_url(url)
        if response.is_success:
            return response, body
        if not response.has_redirect_location:
            raise ValueError(f"HTTP {response.status_code} from {url}")
        url = urljoin(url, response.headers["location"])
    raise ValueError(f"more than {MAX_REDIRECTS} redirects")


def convert_html_to_markdown(html: str, base_url: str) -> str:
    """Make every link absolute, so that the model can pass it to read_page."""
    soup = bs4.BeautifulSoup(html, "html.parser")
    for tag in soup.select("base[href], a[href], img[src]"):
        attribute = "src" if tag.name == "img" else "href"
        url = ""
        with suppress(ValueError):  # A malformed URL is dropped, as inline data is.
            url = urljoin(base_url, str(tag[attribute]))
        tag[attribute] = "" if url.startswith("data:") else url
        if tag.name == "base":
            base_url = url
    try:
        return MarkdownConverter(heading_style="ATX").convert_soup(soup).strip()
    except RecursionError:  # The tags are nested too deeply for the converter.
        return soup.get_text(" ", strip=True)


@functools.lru_cache(maxsize=1)  # Parsing is slow, and each offset needs the text.
def extract_pdf_text(body: bytes) -> str:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    lines = []
    for page_number, page in enumerate(pypdf.PdfReader(io.BytesIO(body)).pages, 1):
        if time.monotonic() > deadline:
            lines.append(f"[Timed out before page {page_number}]")
            break
        lines += [f"[page {page_number}]", page.extract_text()]
        for annotation in page.annotations or []:
            action = annotation.get_object().get("/A")
            if action and "/URI" in action.get_object():
                lines.append(f"<{action.get_object()['/URI']}>")
    return "\n".join(lines)


WEB_TOOLS: Tools = {"web_search": web_search, "read_page": read_page}
PARSER = create_parser(__doc__)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    return main(tools=TOOLS | WEB_TOOLS, argv=configure_process(argv, PARSER))


if __name__ == "__main__":
    sys.exit(run_lesson())
