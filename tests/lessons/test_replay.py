import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from lessons.helpers.conversation_store import read_conversation
from lessons.replay import render_page, run_lesson
from tests.conftest import ROOT
from tests.lessons.helpers.test_conversation_store import FORMAT_1_MESSAGES

MARKUP = "</pre></script><img src=x onerror=\"document.title='ran'\"> $cards &amp; <!--"
CHROMIUM = shutil.which("chromium")


def dump_dom(text, actions=""):
    """Return the DOM after Chromium has run the page's script and then `actions`."""
    Path("page.html").write_text(f"{text}<script>{actions}</script>", "utf-8")
    flags = "--headless --no-sandbox --disable-gpu --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update --dump-dom"
    command = [CHROMIUM, *flags.split(), f"--user-data-dir={Path('data').resolve()}"]
    command.append(Path("page.html").resolve().as_uri())
    return subprocess.run(command, capture_output=True, timeout=90).stdout.decode()


@pytest.mark.skipif(not CHROMIUM, reason="there is no Chromium")
@pytest.mark.parametrize(
    ("actions", "states"),
    [
        ("", ["new", "new", "reply", "result", ""]),
        ("next.click(); next.click()", ["old", "old", "new", "new", "reply"]),
        ("next.click(); back.click()", ["new", "new", "reply", "result", ""]),
    ],
)
def test_page_steps_through_messages_and_escapes_markup(actions, states):
    messages = [message | {"content": MARKUP} for message in FORMAT_1_MESSAGES]
    dom = dump_dom(render_page(messages, MARKUP), actions)
    assert re.findall(r'<li [^>]*data-state="(\w*)"', dom) == states
    assert "<img" not in dom and "<title>ran" not in dom
    card_texts = [
        html.unescape(text) for text in re.findall("(?s)<pre>(.*?)</pre>", dom)
    ]
    assert len(card_texts) == 5 and all(text.startswith(MARKUP) for text in card_texts)


def test_page_needs_no_network_and_replaces_only_its_own_output(run_agent):
    Path("a.json").write_text(json.dumps(FORMAT_1_MESSAGES), "utf-16")
    assert (
        run_agent("a.json", main=run_lesson).status
        == run_agent("a.json", main=run_lesson).status
        == 0
    )
    text = Path("a.html").read_text("utf-8")
    assert "I am Zoë" in text and not re.search("https?:|src=|href=", text)

    Path("a.html").write_text("user text")
    assert run_agent("a.json", main=run_lesson).status == 2
    assert Path("a.html").read_text() == "user text"


@pytest.mark.parametrize("text", ["{", json.dumps(FORMAT_1_MESSAGES[:2])])
def test_invalid_conversation_is_rejected(run_agent, text):
    Path("a.json").write_text(text)
    assert (
        run_agent("a.json", main=run_lesson).status == 2 and not Path("a.html").exists()
    )


def test_page_in_the_docs_matches_its_saved_conversation():
    published_page = (ROOT / "docs/replay.html").read_text("utf-8")
    rendered_page = render_page(read_conversation(ROOT / "docs/replay.json"), "")
    assert re.findall("(?s)<pre>.*?</pre>", published_page) == re.findall(
        "(?s)<pre>.*?</pre>", rendered_page
    )


@pytest.mark.parametrize(
    ("is_error", "expected"), [(False, "result"), (True, "failure")]
)
def test_only_the_error_flag_marks_a_failure(is_error, expected):
    result = FORMAT_1_MESSAGES[3] | {"content": "Error: a log", "is_error": is_error}
    page = render_page([*FORMAT_1_MESSAGES[:3], result], "")
    assert f"the {expected} of ping" in page
