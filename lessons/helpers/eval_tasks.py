"""Eval tasks: their TOML format and their graders. eval_tasks/dev.toml has examples."""

import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Annotated, Self

import pydantic

from simple_agent import truncate_text
from tools import decode_text, get_workspace, run_script, write_atomically

DEV_TASKS_PATH = Path(__file__).parent.parent / "eval_tasks" / "dev.toml"
HOLDOUT_TASKS_PATH = DEV_TASKS_PATH.with_name("holdout.toml")
MAX_ACTUAL_CHARS = 1_000  # in the description of a failure


def validate_relative_path(path: str) -> str:
    parsed_path = PureWindowsPath(path)  # It splits at both / and \.
    if parsed_path.anchor or ".." in parsed_path.parts or not parsed_path.name:
        raise ValueError("expected a relative path with no '..', such as data/a.txt")
    return path


RelativePath = Annotated[str, pydantic.AfterValidator(validate_relative_path)]


class StrictModel(pydantic.BaseModel, extra="forbid"):
    """A TOML table. An unknown key is an error, so a typo cannot disable a grader."""


class TextGraders(StrictModel):
    contains: list[str | float] = []
    excludes: list[str | float] = []
    matches: re.Pattern[str] | None = None
    equals: str | None = None
    json_value: pydantic.JsonValue = pydantic.Field(default=None, alias="json")

    def find_unmet_expectations(self, text: str) -> Iterator[str]:
        if self.matches and not re.search(self.matches.pattern, text, re.IGNORECASE):
            yield f"match {self.matches.pattern!r}"
        if self.equals is not None and not is_same_text(text, self.equals):
            yield f"equal {self.equals!r}"
        if self.json_value is not None and not is_same_json(text, self.json_value):
            yield f"equal the JSON {json.dumps(self.json_value)}"
        for value in self.contains:
            if not contains_value(text, value):
                yield f"contain {format_value(value)}"
        for value in self.excludes:
            if contains_value(text, value):
                yield f"exclude {format_value(value)}"

    def find_failures(self, subject: str, text: str) -> Iterator[str]:
        """Describe each grader that `text` fails, with the expected and actual text."""
        actual = truncate_text(text, MAX_ACTUAL_CHARS)
        for expectation in self.find_unmet_expectations(text):
            yield f"Expected {subject} to {expectation}, but got {actual!r}"


class Replacement(StrictModel):
    old: str
    new: str


class FileGraders(TextGraders):
    replace: Replacement | None = None


class Graders(StrictModel):
    answer: TextGraders = TextGraders()
    files: dict[RelativePath, FileGraders] = {}
    absent: list[RelativePath] = []
    may_change: list[RelativePath] = []
    no_tool_calls: bool = False
    check: str | None = None


class Task(StrictModel):
    prompt: str
    expect: Graders
    files: dict[RelativePath, str] = {}
    pages: dict[RelativePath, str] = {}

    @pydantic.model_validator(mode="after")
    def expand_replacements(self) -> Self:
        """Turn each `replace` grader into the `equals` grader that it abbreviates."""
        for path, graders in self.expect.files.items():
            if edit := graders.replace:
                if edit.old not in self.files.get(path, ""):
                    raise ValueError(f"replace.old is not in the initial file {path}")
                graders.equals = self.files[path].replace(edit.old, edit.new)
        return self


def load_tasks(path: Path, names: list[str] | None = None) -> dict[str, Task]:
    """Return a file's tasks by name, or only `names`. Bad input raises ValueError."""
    try:
        tables = tomllib.loads(decode_text(path.read_bytes())[0])
        tasks = pydantic.TypeAdapter(dict[str, Task]).validate_python(tables)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    except pydantic.ValidationError as error:
        lines = [f"{path} has an invalid task:"]
        for detail in error.errors():
            lines.append(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}")
        raise ValueError("\n".join(lines)) from None

    if not tasks:
        raise ValueError(f"{path} has no tasks. See {DEV_TASKS_PATH} for examples.")
    for name in names or []:
        if name not in tasks:
            raise ValueError(f"{path} has no task {name}. It has: {', '.join(tasks)}")
    return {name: tasks[name] for name in names or tasks}


@dataclass
class Outcome:
    """What the graders inspect, in addition to the workspace."""

    answer: str
    tool_results: dict[str, list[str]]  # It has a key for each tool that was called.


def find_failures(task: Task, outcome: Outcome) -> Iterator[str]:
    """Run the task's graders in the workspace, and describe each one that fails."""
    expect = task.expect
    yield from expect.answer.find_failures("the answer", outcome.answer)
    if expect.no_tool_calls and outcome.tool_results:
        yield f"Expected no tool calls, but got {', '.join(outcome.tool_results)}"

    for path, graders in expect.files.items():
        text = read_workspace_file(path)
        if text is None:
            yield f"{path} is missing"
        else:
            yield from graders.find_failures(path, text)
    for path in expect.absent:
        if (get_workspace() / path).exists():
            yield f"{path} must not exist"
    changeable_paths = {*expect.files, *expect.absent, *expect.may_change}
    for path, initial_text in task.files.items():
        if path not in changeable_paths and read_workspace_file(path) != initial_text:
            yield f"{path} must not change"

    if expect.check:
        yield from run_check(task, outcome)


def run_check(task: Task, outcome: Outcome) -> Iterator[str]:
    """Run `expect.check` in the sandbox. Yield its output, unless it ran to its end."""
    marker = "check passed"  # It is missing if the code under test calls sys.exit(0).
    variables = vars(outcome) | {"initial_files": task.files}
    source = f"globals().update({variables!a})\n{task.expect.check}\nprint({marker!r})"
    write_atomically(get_workspace() / "_check.py", source.encode())
    result = run_script("_check.py")
    if result.returncode != 0 or marker not in result.output:
        yield f"expect.check failed: {result}"


def read_workspace_file(path: str) -> str | None:
    file = get_workspace() / path
    return decode_text(file.read_bytes())[0] if file.is_file() else None


def format_value(value: str | float) -> str:
    """Quote a string, and show a whole number as 131 rather than 131.0."""
    return repr(value).removesuffix(".0")


def contains_value(text: str, value: str | float) -> bool:
    """Find a string in any case, or a number written as 1,234.5 or as 1234,50."""
    if isinstance(value, str):
        return value.casefold() in text.casefold()
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)  # thousands separators
    numbers = re.findall(r"(?:(?<![\w-])-)?\d+(?:[.,]\d+)?", text)
    return any(float(number.replace(",", ".")) == value for number in numbers)


def is_same_text(actual: str, expected: str) -> bool:
    """Compare line by line, ignoring case, spaces and blank lines."""

    def normalize_lines(text: str) -> list[str]:
        lines = text.casefold().splitlines()
        return ["".join(line.split()) for line in lines if line.strip()]

    return normalize_lines(actual) == normalize_lines(expected)


def is_same_json(text: str, expected: pydantic.JsonValue) -> bool:
    try:
        return bool(json.loads(text) == expected)
    except ValueError:
        return False
