"""Task files (format 1), and the inbox: a directory that serves as a durable queue.

A task stays in the inbox until its answer is on disk, so after a crash it runs again.
It is archived under its checksum, so it also runs again if its text changes.
"""

import re
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NoReturn

from pydantic import BaseModel, BeforeValidator, Field

from lessons.helpers.file_listing import normalize_line_endings
from lessons.helpers.startup import require_lessons_extra
from simple_agent import note, replace_surrogates
from tools import MAX_BYTES, decode_text, write_atomically

with require_lessons_extra():
    import yaml

DEBOUNCE_SECONDS = 2.0  # A file counts as complete after this long with no write.
ARCHIVE_NAME_PATTERN = re.compile(r"\d{8}-\d{6}-\w{8}-([0-9a-f]{8}|unreadable)")
# What YAML drops from unquoted text: a leading !word, and " #42" on this or next lines.
TAG_PATTERN = re.compile(r"!(?!!str\b)")
COMMENT_PATTERN = re.compile(r"([ \t]+#.*)?(\n[ \t]+#\w.*)*")
Text = Annotated[str, Field(pattern=r"\S")]


class Task(BaseModel, extra="forbid", hide_input_in_errors=True):
    goal: Text
    steps: Annotated[list[Text], BeforeValidator(lambda steps: steps or [])] = []


class TaskResult(NamedTuple):
    is_success: bool
    text: str  # the answers, and then any error


class LosslessLoader(yaml.BaseLoader):
    """Load every scalar as a string, so that "no" stays "no", and drop no word."""

    def construct_scalar(self, node: Any) -> str:
        source = node.start_mark.buffer.removesuffix("\0")  # PyYAML appends a NUL.
        if TAG_PATTERN.match(source, node.start_mark.pointer):
            raise ValueError(f"quote the text that begins with !\n{node.start_mark}")
        comment = COMMENT_PATTERN.match(source, node.end_mark.pointer)
        if node.value and not node.style and comment:  # A style is quotes or a block.
            return " ".join([node.value, *comment[0].split()])
        # JSON escapes an emoji as two surrogates, which this round trip combines.
        return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise ValueError("a key is repeated")
        return mapping


def load_task(file: Path) -> Task:
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        raise ValueError(f"{file} is not a file of at most {MAX_BYTES} bytes.")
    source = normalize_line_endings(decode_text(file.read_bytes())[0])
    try:
        return Task.model_validate(yaml.load(source, LosslessLoader))
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        hint = "Expected `goal` and an optional list of `steps`. Quote text with ': '"
        raise ValueError(f"{file.name} is invalid. {hint}\n{error}") from None


def watch_inbox(inbox: Path, run_file: Callable[[Path], TaskResult]) -> NoReturn:
    inbox.mkdir(parents=True, exist_ok=True)
    note("inbox", f"Watching {inbox} for *.task.yaml. Ctrl-C stops.")
    while True:
        process_inbox(inbox, run_file)
        time.sleep(DEBOUNCE_SECONDS / 2)


def process_inbox(inbox: Path, run_file: Callable[[Path], TaskResult]) -> None:
    archived = [*inbox.glob("done/*/*.task.yaml"), *inbox.glob("failed/*/*.task.yaml")]
    for file in [*sorted(inbox.glob("[!.]*.task.yaml")), *archived]:
        with suppress(FileNotFoundError):  # The user removed the file meanwhile.
            checksum = compute_checksum(file)
            is_pending = file.parent == inbox or is_archive_stale(file, checksum)
            if is_pending and is_write_complete(file):
                try:
                    result = run_file(file)
                except Exception as error:  # One invalid task must not stop the others.
                    result = TaskResult(is_success=False, text=f"Failed: {error}")
                archive_task(inbox, file, checksum, result)


def compute_checksum(file: Path) -> str:
    if file.is_file():
        with suppress(PermissionError), file.open("rb") as stream:
            return f"{zlib.crc32(stream.read(MAX_BYTES)):08x}"
    return "unreadable"


def is_archive_stale(file: Path, checksum: str) -> bool:
    """Return whether `file` changed after it ran. A renamed archive is never stale."""
    match = ARCHIVE_NAME_PATTERN.fullmatch(file.parent.name)
    return match is not None and match[1] != checksum


def is_write_complete(file: Path) -> bool:
    is_idle = abs(time.time() - file.stat().st_mtime) >= DEBOUNCE_SECONDS
    return is_idle and file.is_file() and try_rename(file, file)


def try_rename(file: Path, destination: Path) -> bool:
    """Return whether it succeeded. Windows cannot rename a file that is open."""
    with suppress(PermissionError):
        file.rename(destination)
        return True
    return False


def archive_task(inbox: Path, file: Path, checksum: str, result: TaskResult) -> None:
    parent = inbox / ("done" if result.is_success else "failed")
    parent.mkdir(exist_ok=True)
    timestamp = time.strftime("%Y%m%d-%H%M%S-")
    archive = Path(tempfile.mkdtemp(f"-{checksum}", timestamp, parent))
    answer = replace_surrogates(f"{result.text}\n")
    write_atomically(archive / "answer.txt", answer.encode())
    while not try_rename(file, archive / file.name):  # Otherwise it would run twice.
        note("inbox", f"Cannot move {file.name}. Close any program that has it open.")
        time.sleep(DEBOUNCE_SECONDS)
    note("inbox", f"Archived {file.name} in {archive}")
