import random
import sqlite3
import sys
from contextlib import closing

import pytest

from lessons import retrieval
from lessons.retrieval import Index, run_lesson, split_into_passages
from tests.conftest import create_symlink
from tests.fake_provider import build_call_reply
from tools import CONTEXT


@pytest.fixture
def database():
    with closing(sqlite3.connect(":memory:")) as database:
        yield database


def test_best_passage_is_ranked_first(server, run_agent, spec, workspace):
    for number in range(300):
        (workspace / f"{number}.txt").write_text("The shop opens daily.\n" * 200)
    (workspace / "rules.md").write_text("Filler.\n" * 999 + "The shop refunds in cash.")
    server.script += [build_call_reply("search_documents", query="shop refund"), "done"]
    result = run_agent("go", "--model", spec, "--verbose", main=run_lesson)
    assert "tool | From rules.md:" in result.err and result.err.count("From ") == 5
    assert "refunds in cash" in server.requests[1].text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_common_encodings_are_indexed(workspace, database, encoding):
    (workspace / "a.txt").write_bytes("Le café est fermé\r\nlundi".encode(encoding))
    result = Index(database).search_documents("CAFE")
    assert result == "From a.txt:\nLe café est fermé\nlundi"


def test_no_secret_is_indexed(workspace, database, tmp_path):
    for file in workspace / "id_rsa", tmp_path / "outside":
        file.write_text("hunter2")
    create_symlink(workspace / "a.txt", tmp_path / "outside")
    create_symlink(workspace / "b.txt", workspace / "id_rsa")
    assert Index(database).search_documents("hunter2").startswith("Nothing")


def test_query_operators_are_treated_as_words(workspace, database):
    (workspace / "a.txt").write_text("tea NOT coffee")
    index, rng = Index(database), random.Random(0)
    tokens = [*"\"'*^:(){}-+;_\0é", "NOT", "NEAR", "path:", "tea", " "]
    for _ in range(300):
        query = " ".join(rng.choices(tokens, k=rng.randrange(6)))
        is_match_expected = "tea" in query or "NOT" in query
        assert index.search_documents(query).startswith("From") == is_match_expected


def test_passages_are_bounded_and_lossless():
    rng = random.Random(0)
    for _ in range(50):
        text = "".join(rng.choices(["a", "b c", "\n", "d" * 700], k=40))
        passages = list(split_into_passages(text))
        assert max(map(len, passages)) <= retrieval.MAX_PASSAGE_CHARS + 1
        assert "".join("".join(passages).split()) == "".join(text.split())


def test_oversized_corpus_is_rejected(run_agent, workspace, monkeypatch):
    monkeypatch.setattr(retrieval, "MAX_INDEX_CHARS", 5)
    (workspace / "a.txt").write_text("too much")
    result = run_agent(main=run_lesson)
    assert result.status == 2 and "smaller directory" in result.err


def test_only_retrieved_passages_count_as_private_data(workspace, database):
    (workspace / "a.txt").write_text("tea")
    (workspace / "b.txt").write_text("coffee")
    index = Index(database)
    index.search_documents("juice")
    assert not CONTEXT.get().private_sources
    index.search_documents("tea")
    assert CONTEXT.get().private_sources == {"a.txt"}


@pytest.mark.skipif(sys.platform != "linux", reason="the name is not valid Unicode")
def test_file_with_an_undecodable_name_is_indexed(workspace, database):
    (workspace / "caf\udce9.txt").write_text("tea")
    assert Index(database).search_documents("tea") == "From caf?.txt:\ntea"
