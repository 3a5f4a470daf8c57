"""read_file: decoding, pagination, and files that are not text."""

import codecs
import dataclasses
import locale
import os
import random
import re
from pathlib import Path

import pytest

from simple_agent import MAX_RESULT_CHARS, dispatch
from tests.conftest import call_tool, posix_only
from tools import CONTEXT, MAX_BYTES, PAGE_SIZE_CHARS, read_file, write_file

CSV_TEXT = "name;price\r\nCafé “Zoë”;€3,50\r\n"
CP1252_FOOTER = "\n[read_file: the encoding was guessed to be cp1252]"
LINE_BY_CODE_PAGE = {
    "gbk": "今天的会议推迟到星期五下午三点举行，请大家准时参加。",
    "koi8-r": "Встреча перенесена на пятницу, просим не опаздывать.",
    "cp1251": "Встреча перенесена на пятницу, просим не опаздывать.",
    "shift_jis": "会議は金曜日の午後三時に延期されました。",
    "euc-jp": "会議は金曜日の午後三時に延期されました。",
    "euc-kr": "회의가 금요일 오후 세 시로 연기되었습니다.",
    "cp1252": "La réunion est reportée à vendredi après-midi, près du café.",
    "cp1253": "Η συνάντηση μεταφέρθηκε την Παρασκευή το απόγευμα.",
}


def read_all_pages(path):
    """Follow each footer's offset, and return the text without the footers."""
    text, offset = "", 0
    while True:
        result = call_tool("read_file", path=path, offset=offset)
        assert len(result) <= MAX_RESULT_CHARS
        page, _, footer = result.partition("\n[read_file: ")
        text += page
        if not (match := re.search(r"offset=(\d+)", footer)):
            return text
        offset = int(match[1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_encodings_decode_to_the_same_text(workspace, monkeypatch, encoding):
    monkeypatch.setattr(locale, "getencoding", lambda: "cp1251")
    (workspace / "a.csv").write_bytes(CSV_TEXT.encode(encoding))
    assert read_file("a.csv") == CSV_TEXT


@pytest.mark.parametrize("text", [CSV_TEXT, "name\nFrançois\n", "é", "£5"])
def test_short_cp1252_file_is_decoded_and_the_guess_is_reported(workspace, text):
    (workspace / "a.csv").write_bytes(text.encode("cp1252"))
    assert read_file("a.csv") == text + CP1252_FOOTER


def test_encoding_is_detected_from_the_entire_file(workspace):
    (workspace / "a.csv").write_bytes(b"a,b\n" * 170_000 + b"Fran\xe7ois")
    assert read_file("a.csv", offset=680_000) == "François" + CP1252_FOOTER
    assert call_tool("read_file", path="a.csv").endswith("=9800]" + CP1252_FOOTER)


@pytest.mark.parametrize(("code_page", "line"), LINE_BY_CODE_PAGE.items())
def test_system_code_page_is_used(workspace, monkeypatch, code_page, line):
    monkeypatch.setattr(locale, "getencoding", lambda: code_page)
    (workspace / "a").write_bytes(line.encode(code_page))
    footer = f"\n[read_file: the encoding was guessed to be {code_page}]"
    assert read_file("a") == line + footer


@pytest.mark.parametrize(("code_page", "line"), LINE_BY_CODE_PAGE.items())
def test_guess_for_another_code_page_is_reported(
    workspace, monkeypatch, code_page, line
):
    monkeypatch.setattr(locale, "getencoding", lambda: "UTF-8")
    (workspace / "a").write_bytes(line.encode(code_page))
    text, _, footer = read_file("a").partition("\n[read_file: ")
    guessed_encoding = footer.removeprefix("the encoding was guessed to be ")[:-1]
    assert text.encode(guessed_encoding) == line.encode(code_page)


@pytest.mark.parametrize("data", [b"", codecs.BOM_UTF8])
def test_empty_file_is_reported_as_empty(workspace, data):
    (workspace / "a").write_bytes(data)
    assert call_tool("read_file", path="a") == "(empty)"


@pytest.mark.parametrize(
    "length",
    [1, PAGE_SIZE_CHARS - 1, PAGE_SIZE_CHARS, PAGE_SIZE_CHARS + 1]
    + [2 * PAGE_SIZE_CHARS, 54_321],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_pages_concatenate_to_the_text(workspace, encoding, length):
    characters = "a \n\ré漢🙂\x1b\u2028"
    text = "".join(random.Random(length).choices(characters, k=length))
    (workspace / "a").write_bytes(text.encode(encoding))
    assert read_all_pages("a") == text


@pytest.mark.parametrize(
    ("text", "offset"), [("hello", -1), ("hello", 5), ("hello", 9800), ("", 1)]
)
def test_invalid_offset_is_reported_with_the_length(workspace, text, offset):
    (workspace / "a").write_text(text)
    with pytest.raises(ValueError, match=f"offset {offset} .* length is {len(text)}"):
        read_file("a", offset)


def test_binary_file_is_rejected(workspace, caplog):
    (workspace / "a").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\x81")
    assert "binary" in call_tool("read_file", path="a")
    assert caplog.text == ""


@pytest.mark.parametrize("name", ["a.xlsx", "a.PDF", "a.png", "letter.docx"])
def test_document_or_image_is_rejected_by_its_suffix(workspace, name):
    (workspace / name).write_bytes(b"%PDF-1.4 all in ASCII")
    result = call_tool("read_file", path=name)
    assert f"binary {Path(name).suffix} file" in result and "script" in result


def test_oversized_file_is_rejected(workspace):
    with open(workspace / "a", "wb") as file:
        file.truncate(MAX_BYTES + 1)
    assert f"limit of {MAX_BYTES} bytes" in call_tool("read_file", path="a")


@posix_only
def test_named_pipe_is_not_opened(workspace):
    os.mkfifo(workspace / "pipe")
    assert "no file pipe" in call_tool("read_file", path="pipe")


def test_error_for_a_missing_file_lists_the_existing_names():
    call_tool("write_file", path="home/contacts.txt", content="x")
    assert "contacts.txt" in call_tool("read_file", path="home/contact.txt")
    assert "contacts.txt" in call_tool("read_file", path="home")
    for path in "contacts.txt", "/contacts.txt":
        assert "home/" in call_tool("read_file", path=path)


def test_rereading_a_page_leaves_later_pages_marked_as_read(workspace):
    text = "x" * (3 * PAGE_SIZE_CHARS)
    (workspace / "a").write_text(text)
    for page_index in 0, 1, 0, 2:
        call_tool("read_file", path="a", offset=page_index * PAGE_SIZE_CHARS)
    assert call_tool("write_file", path="a", content=text + "y").startswith("Wrote")


@pytest.mark.parametrize("offset", [0, 1, PAGE_SIZE_CHARS])
def test_value_has_no_footer_or_page_limit(workspace, offset):
    text = "é" + "x" * 2 * PAGE_SIZE_CHARS
    (workspace / "a").write_bytes(text.encode("cp1252"))
    result = read_file("a", offset)
    assert "go on with offset=" in result and result.endswith(CP1252_FOOTER)
    assert result.value == text[offset:]


def test_value_of_an_empty_file_is_an_empty_string(workspace):
    (workspace / "a").touch()
    assert read_file("a").value == ""


def set_page_size(page_size_chars):
    context = dataclasses.replace(CONTEXT.get(), page_size_chars=page_size_chars)
    return CONTEXT.set(context)


def test_context_sets_the_page_size(workspace):
    (workspace / "a").write_text("0123456789")
    with set_page_size(4):
        assert read_file("a", 4) == "4567\n[read_file: go on with offset=8]"
        assert read_all_pages("a") == "0123456789"
    assert read_file("a") == "0123456789"


def test_only_the_returned_page_is_marked_as_read(workspace):
    (workspace / "a").write_text("01234567")
    with set_page_size(4):
        read_file("a")
        with pytest.raises(ValueError, match="have not read"):
            write_file("a", "new content")
        read_file("a", 4)
        assert write_file("a", "new content").startswith("Wrote")


def test_max_result_chars_lets_a_large_page_through_dispatch(workspace):
    def read_large_page():
        with set_page_size(len(text)):
            return read_file("a")

    text = "x" * 3 * MAX_RESULT_CHARS
    (workspace / "a").write_text(text)
    call, tools = {"name": "read", "arguments": {}}, {"read": read_large_page}
    assert len(dispatch(call, tools)) <= MAX_RESULT_CHARS

    read_large_page.max_result_chars = len(text)
    assert dispatch(call, tools) == text

    read_large_page.max_result_chars = 100
    result = dispatch(call, tools)
    assert len(result) <= 100 and f"cut from {len(text)} characters" in result
