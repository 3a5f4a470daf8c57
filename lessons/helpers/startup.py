"""What a lesson does before its REPL starts: declare flags, and report a bad setup."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from simple_agent import EXIT_USAGE, note, report_error

# As the default of --model, it keeps configure_process() from choosing a model.
UNSET_MODEL = sentinel("UNSET_MODEL")


def create_parser(
    docstring: str | None, *parents: argparse.ArgumentParser
) -> argparse.ArgumentParser:
    """Create a parser for configure_process(). --help shows the first paragraph."""
    description = (docstring or "").partition("\n\n")[0]
    return argparse.ArgumentParser(
        description=description, parents=parents, add_help=False
    )


def validate_without_flag(args: argparse.Namespace) -> None:
    if args.without and not args.small_models:
        raise ValueError("--without turns off a technique, so it needs --small-models.")


@contextmanager
def exit_on_setup_error() -> Iterator[None]:
    """Report an invalid setting as main() does: one line, and exit status 2."""
    try:
        yield
    except (ValueError, OSError, RuntimeError, KeyboardInterrupt) as error:
        sys.exit(report_error(error, EXIT_USAGE))


@contextmanager
def require_lessons_extra() -> Iterator[None]:
    """Wrap the import of an optional library. If it is missing, say how to get it."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = 'Run with uv run --extra lessons, or pip install -e ".[lessons]"'
        note("error", f"{error}. {remedy}")
        sys.exit(EXIT_USAGE)
