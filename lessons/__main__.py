"""The simple-agent-lesson command, which runs an installed lesson in any directory.

Unlike `python -m`, it imports nothing from the current directory.
"""

import argparse
import ast
import runpy
import sys
from pathlib import Path

DESCRIPTION = """Run one of Simple Agent's lessons. Each adds one idea to a minimal
agent. For a lesson's flags, run: simple-agent-lesson NAME --help"""
EXIT_USAGE = 2


def main() -> int:
    paths = sorted(Path(__file__).parent.glob("[!_]*.py"))
    if len(sys.argv) > 1 and sys.argv[1] in [path.stem for path in paths]:
        runpy.run_module(f"lessons.{sys.argv.pop(1)}", run_name="__main__")
        return 0

    parser = build_help_parser(paths)
    parser.parse_args()  # This exits after --help or an unknown name.
    parser.print_help(sys.stderr)
    return EXIT_USAGE


def build_help_parser(paths: list[Path]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("simple-agent-lesson", description=DESCRIPTION)
    subparsers = parser.add_subparsers(title="lessons", metavar="NAME")
    for path in paths:
        summary = read_summary(path).replace("%", "%%")  # help is a format string.
        subparsers.add_parser(path.stem, help=summary)
    return parser


def read_summary(path: Path) -> str:
    """Return the first paragraph of a module's docstring, without importing it."""
    docstring = ast.get_docstring(ast.parse(path.read_bytes())) or ""
    return docstring.partition("\n\n")[0]


if __name__ == "__main__":
    sys.exit(main())
