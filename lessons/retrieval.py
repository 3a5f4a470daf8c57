"""Search documents that do not fit in the context, and send only what matches.

    python -m lessons.retrieval --workspace docs "How long may a script run?"

    the files -> passages -> a full-text index -> search_documents() -> the best five

This is retrieval-augmented generation (RAG). SQLite ranks the passages with BM25: a
match counts for more if the word is rare and the passage is short. It matches words and
not meanings, so the model may have to try other words. Embeddings would match meanings.
"""

import re
import sqlite3
import sys
import textwrap
from collections.abc import Iterator
from contextlib import closing

from lessons.helpers.file_listing import read_visible_files
from lessons.helpers.messages import build_conversation
from lessons.helpers.startup import create_parser, exit_on_setup_error
from simple_agent import configure_process, main, note, replace_surrogates
from tools import CONTEXT, TOOLS, get_workspace

PROMPT = "To answer from the documents, call search_documents. Name your source."
MAX_PASSAGE_CHARS = 1_000
MAX_INDEX_CHARS = 100_000_000
MAX_QUERY_WORDS = 50

# `porter` reduces English words to their stems, so that "running" finds "runs".
CREATE_SQL = "CREATE VIRTUAL TABLE passages USING fts5(path, text, tokenize=porter)"
INSERT_SQL = "INSERT INTO passages VALUES (?, ?)"
SEARCH_SQL = "SELECT * FROM passages WHERE passages MATCH ? ORDER BY rank LIMIT 5"


class Index:
    """A full-text index of the workspace's files, as they were when it was built."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        database.execute(CREATE_SQL)
        file_count = char_count = 0
        for path, text in read_visible_files(get_workspace(), get_workspace()):
            file_count += 1 if text else 0
            char_count += len(text)
            if char_count > MAX_INDEX_CHARS:
                raise ValueError(
                    f"The text exceeds {MAX_INDEX_CHARS:,} characters. "
                    "Give --workspace a smaller directory."
                )
            self.add_document(replace_surrogates(path), text)
        note("index", f"{file_count} text files, with {char_count:,} characters")

    def add_document(self, path: str, text: str) -> None:
        passages = filter(str.strip, split_into_passages(text))
        self.database.executemany(INSERT_SQL, [(path, passage) for passage in passages])

    def search_documents(self, query: str) -> str:
        """Find the passages that best match some keywords, in all the documents."""
        words = re.findall(r"\w+", query)[:MAX_QUERY_WORDS]
        # In quotes, a word cannot be parsed as one of SQLite's operators, such as NOT.
        expression = " OR ".join(f'"{word}"' for word in words) or '""'
        rows = self.database.execute(SEARCH_SQL, [expression]).fetchall()
        CONTEXT.get().private_sources.update(path for path, _ in rows)
        results = [f"From {path}:\n{passage.strip()}" for path, passage in rows]
        return "\n\n".join(results) or "Nothing matches. Try other words."


def split_into_passages(text: str) -> Iterator[str]:
    """Split `text` between lines, or within a line that exceeds MAX_PASSAGE_CHARS."""
    passage = ""
    for line in text.splitlines():
        is_long = len(line) > MAX_PASSAGE_CHARS
        for segment in textwrap.wrap(line, MAX_PASSAGE_CHARS) if is_long else [line]:
            if len(passage) + len(segment) > MAX_PASSAGE_CHARS:
                yield passage
                passage = ""
            passage += f"{segment}\n"
    yield passage


PARSER = create_parser(__doc__)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    with closing(sqlite3.connect(":memory:")) as database:
        tools = TOOLS | {"search_documents": Index(database).search_documents}
        return main(build_conversation(PROMPT), tools, argv=args)


if __name__ == "__main__":
    sys.exit(run_lesson())
