import re
import tomllib

import pytest

from lessons.helpers.eval_tasks import DEV_TASKS_PATH, HOLDOUT_TASKS_PATH, load_tasks
from lessons.helpers.small_model_prompt import EXAMPLES_PATH, build_preview
from tests.conftest import call_tool
from tools import CONTEXT, TOOLS


@pytest.mark.parametrize(
    ("task", "is_previewed"),
    [
        ("What is in a.txt?", True),
        ("Read 'a.txt'.", True),
        ("Read ./a.txt", True),
        ("Read data.txt", False),
        ("Read a.txt.bak", False),
        ("Read my notes", False),
    ],
)
def test_only_a_named_file_is_previewed(workspace, task, is_previewed):
    (workspace / "a.txt").write_text("private")
    preview = build_preview(task, TOOLS)
    assert preview.startswith("Files: a.txt\n")
    assert ("private" in preview) == is_previewed
    assert bool(CONTEXT.get().private_sources) == is_previewed


@pytest.mark.parametrize(
    ("task", "expected_texts"),
    [("Fix src/", "one two"), ("Fix src/a.py", "one"), ("Fix b.py", "two")],
)
def test_named_directory_is_previewed_unless_a_file_is_named(
    workspace, task, expected_texts
):
    (workspace / "src").mkdir()
    (workspace / "src/a.py").write_text("one")
    (workspace / "src/b.py").write_text("two")
    assert re.findall("one|two", build_preview(task, TOOLS)) == expected_texts.split()


def test_secret_and_binary_files_are_not_previewed(workspace):
    (workspace / "secrets.txt").write_text("private")
    (workspace / "a.bin").write_bytes(b"private\0")
    assert "private" not in build_preview("Read secrets.txt and a.bin", TOOLS)


@pytest.mark.parametrize(("line_count", "is_whole"), [(3, True), (300, False)])
def test_only_a_whole_preview_counts_as_a_read(workspace, line_count, is_whole):
    (workspace / "a.csv").write_text("tea,2\n" * line_count)
    preview = build_preview("Change a.csv", TOOLS)
    assert ("[295 more lines]" in preview) != is_whole
    result = call_tool("write_file", path="a.csv", content="tea,3\n" * line_count)
    assert result.startswith("Wrote") == is_whole


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_preview_does_not_depend_on_the_encoding(workspace, encoding):
    (workspace / "a.txt").write_bytes("café".encode(encoding))
    assert '<file name="a.txt">\ncafé\n</file>' in build_preview("a.txt", TOOLS)


def test_example_code_is_valid_python():
    examples = tomllib.loads(EXAMPLES_PATH.read_text("utf-8"))["examples"]
    sources = [example["code"] for example in examples if "code" in example]
    assert sources and all(compile(source, "example", "exec") for source in sources)


@pytest.mark.parametrize(
    "path", [DEV_TASKS_PATH, HOLDOUT_TASKS_PATH], ids=["dev", "holdout"]
)
def test_examples_quote_no_eval_task(path):
    example_text = " ".join(
        re.findall(r"\w+", EXAMPLES_PATH.read_text("utf-8").lower())
    )
    for name, task in load_tasks(path).items():
        words = re.findall(r"\w+", task.prompt.lower())
        for index in range(len(words) - 4):
            is_quoted = " ".join(words[index : index + 5]) in example_text
            assert not is_quoted, name
