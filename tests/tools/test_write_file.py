"""write_file prevents accidental data loss, and changes only the edited bytes."""

import codecs
import locale
import os
import random
import re
from pathlib import Path

import pytest

from tests.conftest import call_tool, list_names, read_backups
from tests.fake_provider import Reply
from tests.tools.test_read_file import LINE_BY_CODE_PAGE, read_all_pages
from tools import CONTEXT, PAGE_SIZE_CHARS, read_file, write_file


def test_overwrite_requires_a_read_of_the_current_content(workspace):
    (workspace / "a").write_text("mine")
    with pytest.raises(ValueError, match="Call read_file"):
        write_file("a", "new")
    read_file("a")
    (workspace / "a").write_text("mine, and more")
    with pytest.raises(ValueError, match="have not read"):
        write_file("a", "new")
    read_file("a")
    write_file("a", "mine, and new")
    write_file("a", "mine, and newer")
    assert (workspace / "a").read_text() == "mine, and newer"


def test_reset_marks_every_file_as_unread():
    write_file("a", "one")
    CONTEXT.get().reset()
    with pytest.raises(ValueError, match="have not read"):
        write_file("a", "two")


def test_long_file_can_be_replaced_once_every_page_is_read(workspace):
    text = "word " * 4000
    (workspace / "a").write_text(text)
    for offset in 0, 19_600:
        read_file("a", offset)
    with pytest.raises(ValueError, match="have not read"):
        write_file("a", text + "more")
    for offset in 9800, 19_600, 0:
        read_file("a", offset)
    assert write_file("a", text + "more").startswith("Wrote")


def test_page_with_its_footer_is_not_written_as_a_copy(workspace):
    (workspace / "a").write_text("word " * PAGE_SIZE_CHARS)
    with pytest.raises(ValueError, match="Read every page and omit the footers"):
        write_file("copy", read_file("a"))
    assert list_names(workspace) == ["a"]


def test_redacted_key_is_not_written_over_the_real_one(workspace):
    os.environ["OPENAI_API_KEY"] = "dummy-key-1234"
    (workspace / "a").write_text("key = dummy-key-1234")
    content = call_tool("read_file", path="a") + "\nport = 80"
    with pytest.raises(ValueError, match="redacted API key"):
        write_file("a", content)
    assert (workspace / "a").read_text() == "key = dummy-key-1234"


@pytest.mark.parametrize("length", [PAGE_SIZE_CHARS + 1, 1_000_000])
def test_single_page_cannot_replace_the_file(workspace, length):
    text = " ".join(map(str, range(length)))[:length]
    (workspace / "a").write_text(text)
    result = read_file("a")
    page = result.partition("\n")[0]
    edited_pages = [f"# top\n{page}\n# end\n", page.replace("1", "one")]
    for content in result, page, *edited_pages, text[-100:], "":
        assert call_tool("write_file", path="a", content=content).startswith("Error")
    assert (workspace / "a").read_text() == text

    assert read_all_pages("a") == text
    for content in text + "more", "X" + text[1:] + "more":
        assert write_file("a", content).startswith("Wrote")


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        ("41", "42"),
        ("Good morning, everyone.", "Bonjour à tous."),
        ("debug", "info"),
        ("abcd", "ab"),
    ],
)
def test_rewrite_of_similar_length_needs_no_confirmation(workspace, old_text, new_text):
    (workspace / "a").write_text(old_text)
    read_file("a")
    write_file("a", new_text)
    assert (workspace / "a").read_text("utf-8") == new_text


@pytest.mark.parametrize("old_text", ["x" * 8000, "a line\n" * 1200, "thirteen long"])
def test_write_that_removes_over_half_of_a_file_needs_confirmation(workspace, old_text):
    (workspace / "a").write_bytes(old_text.encode())
    read_file("a")
    for content in "", "a line":  # A different call confirms nothing.
        with pytest.raises(ValueError, match="repeat the same call"):
            write_file("a", content)
    assert (workspace / "a").read_text() == old_text and not read_backups("a")

    write_file("a", "a line")
    assert (workspace / "a").read_text() == "a line"
    assert read_backups("a") == [old_text.encode()]


def test_short_write_in_the_same_reply_as_the_read_is_rejected(
    server, run_agent, workspace
):
    old_text = "Water plants\nCall Sam\nPay the rent\n"
    (workspace / "a").write_text(old_text)
    read_call = ("read_file", {"path": "a"})
    write_call = ("write_file", {"path": "a", "content": "Buy stamps"})
    server.script += [Reply(calls=[read_call, write_call]), "done"]
    assert "nothing was written" in run_agent("go").err
    assert (workspace / "a").read_text() == old_text


@pytest.mark.parametrize("is_system_code_page", [True, False])
@pytest.mark.parametrize(
    "encoding", [*LINE_BY_CODE_PAGE, "utf-8", "utf-8-sig", "utf-16", "utf-32"]
)
def test_edit_changes_no_other_bytes(
    workspace, monkeypatch, encoding, is_system_code_page
):
    is_legacy_encoding = encoding in LINE_BY_CODE_PAGE
    code_page = encoding if is_system_code_page and is_legacy_encoding else "UTF-8"
    monkeypatch.setattr(locale, "getencoding", lambda: code_page)
    sample_line = LINE_BY_CODE_PAGE.get(encoding, LINE_BY_CODE_PAGE["gbk"])
    rng = random.Random(encoding)
    for _ in range(20):
        lines = [
            sample_line,
            "port = 80",
            *rng.choices([sample_line, "", "# a", "\tb "], k=6),
        ]
        rng.shuffle(lines)
        line_endings = rng.choice([["\n"], ["\r\n"], ["\r"], ["\n", "\r\n"]])
        text = "".join(line + rng.choice(line_endings) for line in lines)
        text += rng.choice("\tx")
        (workspace / "a").write_bytes(text.encode(encoding))

        content = read_all_pages("a")
        if is_system_code_page or not is_legacy_encoding:
            assert content == text
        if len(line_endings) == 1 and rng.random() < 0.5:  # Models omit the \r.
            content = re.sub(r"\r\n?", "\n", content)
        write_file("a", content.replace("80", "9090"))
        expected = text.replace("80", "9090").encode(encoding)
        assert (workspace / "a").read_bytes() == expected


@pytest.mark.parametrize("byte_order_mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("utf8_line", ["café", "“quoted”", "Á 漢字 🙂"])
def test_edit_preserves_mixed_encodings(workspace, byte_order_mark, utf8_line):
    data = byte_order_mark + f"{utf8_line}\n".encode() + b"Fran\xe7ois\nport = 80"
    (workspace / "a").write_bytes(data)
    write_file("a", read_all_pages("a").replace("80", "90"))
    assert (workspace / "a").read_bytes() == data.replace(b"= 80", b"= 90")


@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        ("utf-8", "“quoted”\n".encode() * 30_000 + b"Fran\xe7ois"),
        ("cp932", b"\x87\x90"),  # It decodes to U+2252, which encodes to 81 E0.
    ],
    ids=["utf-8", "cp932"],
)
def test_edit_is_rejected_if_decoding_lost_bytes(
    workspace, monkeypatch, encoding, data
):
    monkeypatch.setattr(locale, "getencoding", lambda: encoding)
    (workspace / "a").write_bytes(data)
    with pytest.raises(ValueError, match=f"not valid {encoding}.*with a script"):
        write_file("a", read_all_pages("a") + "more")
    assert (workspace / "a").read_bytes() == data


@pytest.mark.parametrize("character", ["✓", "🙂"])
def test_unencodable_character_is_rejected_with_a_workaround(workspace, character):
    (workspace / "a").write_bytes(b"caf\xe9")
    read_file("a")
    with pytest.raises(ValueError, match=f"cp1252.*{character}.*write a new file"):
        write_file("a", f"café {character}")
    assert (workspace / "a").read_bytes() == b"caf\xe9" and not read_backups("a")


def test_rewrite_preserves_line_endings_and_mode(workspace):
    file = workspace / "a"
    file.write_bytes(b"a\r\nb\r\n")
    file.chmod(0o750)
    mode = file.stat().st_mode
    for content in read_file("a"), "a\nb\n":
        write_file("a", content)
        assert file.read_bytes() == b"a\r\nb\r\n" and file.stat().st_mode == mode


def test_binary_file_is_not_replaced(workspace):
    (workspace / "a").write_bytes(b"\1\2\0")
    assert "binary" in call_tool("write_file", path="a", content="x")
    assert (workspace / "a").read_bytes() == b"\1\2\0"


@pytest.mark.parametrize(
    "path", ["a.xlsx", "a.PDF", "a.png", "letter.docx", "new/", "new\\"]
)
def test_path_of_a_binary_format_or_a_directory_is_rejected(workspace, path):
    with pytest.raises(ValueError, match="not a text file.*such as notes.txt"):
        write_file(path, "Dear Ada")
    assert os.listdir(workspace) == []


def test_failed_write_leaves_the_old_file_intact(workspace, monkeypatch):
    def write_partially(path, data):
        with open(path, "wb") as file:
            file.write(data[:2])
        raise OSError("No space left on device")

    write_file("a", "old")
    monkeypatch.setattr(Path, "write_bytes", write_partially)
    assert "No space" in call_tool("write_file", path="a", content="old and new")
    assert list_names(workspace) == ["a"] and (workspace / "a").read_text() == "old"


def test_result_names_a_file_that_is_open_elsewhere(workspace):
    """Windows refuses to replace an open file. Other systems allow it."""
    write_file("a.txt", "old")
    with open(workspace / "a.txt"):
        result = call_tool("write_file", path="a.txt", content="new")
    assert "a.txt" in result and list_names(workspace) == ["a.txt"]
