"""List and read the user's own files: not the secret, git-ignored or installed ones.

The loops here run once for each file, so they use strings: a Path is slow to create.
"""

import os
import re
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lessons.helpers.startup import require_lessons_extra
from sandbox.file_scan import is_package_directory, list_parent_names
from tools import BINARY_SUFFIXES, CONTEXT, MAX_BYTES, decode_text, is_secret_name

with require_lessons_extra():
    from pathspec import GitIgnoreSpec

IgnoreCache = dict[Path, "IgnoreFile | None"]  # each directory's .gitignore


def list_visible_files(start_directory: Path, root: Path) -> Iterator[str]:
    """Yield the files of walk_unignored(), without the hidden ones."""
    names = walk_unignored(start_directory, root, {}, with_hidden=False)
    return (name for name in names if not name.endswith("/"))


def read_visible_files(start_directory: Path, root: Path) -> Iterator[tuple[str, str]]:
    """Yield each visible file's name and text. The caller records private_sources."""
    for name in list_visible_files(start_directory, root):
        yield name, _read_text(f"{root}/{name}")


def walk_unignored(
    start_directory: Path,
    root: Path,
    ignore_cache: IgnoreCache,
    with_hidden: bool = True,
) -> Iterator[str]:
    """Yield a directory's entries breadth-first, relative to `root`: "a.py", "src/"."""
    start_prefix = format_prefix(start_directory, root)
    start_rules = _load_rules(start_prefix, root, ignore_cache)
    if start_prefix and _is_ignored(start_prefix, start_rules):
        # Naming an ignored directory overrides its parents' rules.
        ignore_cache = dict.fromkeys(start_directory.parents)
    protected_paths = set(map(os.path.normcase, CONTEXT.get().protected_paths))

    pending_prefixes = deque([start_prefix])
    while pending_prefixes:
        prefix = pending_prefixes.popleft()
        rules = _load_rules(prefix, root, ignore_cache)
        with suppress(OSError):
            for entry in sorted(os.scandir(root / prefix), key=lambda item: item.name):
                is_link = entry.is_symlink() or entry.is_junction()
                is_directory = not is_link and entry.is_dir()
                name = prefix + entry.name + ("/" if is_directory else "")
                if (
                    (entry.name.startswith(".") and not with_hidden)
                    or is_secret_name(entry.name)
                    or os.path.normcase(entry.path) in protected_paths
                    or _is_ignored(name, rules)
                ):
                    continue
                if not is_directory:
                    yield name
                elif not is_package_directory(root / name):
                    yield name
                    pending_prefixes.append(name)


def format_prefix(directory: Path, root: Path) -> str:
    """Return "src/app/" for root/src/app, and "" for `root` itself."""
    return "".join(f"{name}/" for name in directory.relative_to(root).parts)


def _read_text(path: str) -> str:
    """Return "" for a symlink, or a missing, unreadable, oversized or binary file."""
    with suppress(OSError):
        status = os.lstat(path)
        is_loadable = stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES
        if is_loadable and not path.lower().endswith(BINARY_SUFFIXES):
            with open(path, "rb", buffering=0) as file:
                text, _ = decode_text(file.read())
            return "" if "\0" in text else text
    return ""


def normalize_line_endings(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


class IgnoreFile:
    """A parsed .gitignore."""

    def __init__(self, text: str) -> None:
        patterns: list[Any] = []
        for line in text.splitlines():
            with suppress(ValueError, re.error):  # Git also skips a line like *.[a-Z].
                patterns += GitIgnoreSpec.from_lines([line]).patterns
        self.spec = GitIgnoreSpec(patterns)
        # Most names match no pattern, and one combined regex finds that out faster.
        regexes = [pattern.regex.pattern for pattern in patterns if pattern.regex]
        self.prefilter = re.compile(re.sub(r"\(\?P<\w+>", "(?:", "|".join(regexes)))


def _load_rules(
    prefix: str, root: Path, ignore_cache: IgnoreCache
) -> dict[str, IgnoreFile]:
    """Return the .gitignore files that apply in `prefix`, by prefix, deepest first."""
    rules = {}
    parent_prefixes = [f"{name}/" for name in list_parent_names(prefix)]
    for parent_prefix in reversed(["", *parent_prefixes]):
        directory = root / parent_prefix
        if directory not in ignore_cache:
            text = _read_text(f"{directory}/.gitignore")
            ignore_cache[directory] = IgnoreFile(text) if text else None
        if ignore_file := ignore_cache[directory]:
            rules[parent_prefix] = ignore_file
    return rules


def _is_ignored(name: str, rules: dict[str, IgnoreFile]) -> bool:
    for prefix, ignore_file in rules.items():
        relative_name = name.removeprefix(prefix)
        if ignore_file.prefilter.search(relative_name):
            is_ignored = ignore_file.spec.check_file(relative_name).include
            if is_ignored is not None:
                return is_ignored
    return False
