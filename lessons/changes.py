"""To know what an agent did, look at the files and not at its calls: scripts write too.

    python -m lessons.changes

Say "Write a script that saves ten primes to primes.txt, and run it". Read the diff, and
then type /undo.

    scan the files -> the tool runs -> scan them again -> the difference is its work

The core backs up each file that it replaces, so the old versions are already there.
"""

import argparse
import functools
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lessons.helpers import snapshots, undo
from lessons.helpers.messages import (
    READ_ONLY_TOOL_NAMES,
    build_conversation,
    build_feedback_message,
    enforce_role_alternation,
)
from lessons.helpers.repl import Run, add_commands
from lessons.helpers.startup import create_parser, exit_on_setup_error
from lessons.helpers.workspace_paths import use_workspace
from sandbox.commit import CommitError, RollbackError, defer_signals
from sandbox.file_scan import FileState
from sandbox.transaction import format_names
from simple_agent import (
    MAX_RESULT_CHARS,
    Json,
    Message,
    Tool,
    call_function,
    configure_process,
    connect,
    main,
    note,
    read_line,
    run,
    truncate_text,
)
from tools import CONTEXT, TOOLS, get_workspace, is_auto_approved

UNWATCHED_TOOL_NAMES = READ_ONLY_TOOL_NAMES | {
    "delegate",
    "remember",
    "forget",
    "search_tools",
}
# These tools change only the paths in their arguments. Others could change any file.
FILE_TOOL_NAMES = {"write_file", "edit_file", "delete", "move"}
PATH_PARAMETERS = ("path", "source", "destination")
TOOL_NAMES_WITH_BACKUPS = FILE_TOOL_NAMES | {"run_python", "run_code"}


def get_target_paths(tool_name: str, arguments: Json) -> list[str]:
    """Return the paths that a call can change, or [] if it can change any file."""
    if tool_name not in FILE_TOOL_NAMES:
        return []
    return [arguments[key] for key in PATH_PARAMETERS if key in arguments]


class Journal:
    """Records the files that each turn changed, so that it can be shown or undone."""

    def __init__(self, messages: list[Message]) -> None:
        self.messages = messages
        self.turns: list[snapshots.ChangeSet] = []
        self.snapshot: snapshots.Snapshot | None = None  # set while a tool runs
        self.has_backups = True  # whether that tool backs up what it replaces
        self.content_cache: dict[FileState, bytes] = {}
        self.aliases: undo.Aliases = {}

    def watch_tool(self, name: str, tool: Tool) -> Tool:
        """Watch only while a tool runs. At other times, a change is the user's work."""

        @functools.wraps(tool)
        def watched_tool(**arguments: Any) -> Any:
            if CONTEXT.get().workspace_copy or self.snapshot:  # Its caller is watched.
                return call_function(tool, arguments)
            self.has_backups = name in TOOL_NAMES_WITH_BACKUPS
            self.start_watching(snapshots.Snapshot(get_target_paths(name, arguments)))
            try:
                return call_function(tool, arguments)
            finally:
                self.stop_watching()

        return tool if name in UNWATCHED_TOOL_NAMES else watched_tool

    def start_watching(self, snapshot: snapshots.Snapshot) -> None:
        snapshot.update_scan()
        if not self.has_backups:
            self.content_cache = snapshot.read_contents(self.content_cache)
        self.snapshot = snapshot

    def stop_watching(self) -> None:
        with defer_signals():  # Ctrl-C must not leave a change unrecorded.
            snapshot, self.snapshot = self.snapshot, None
            if snapshot:
                self.turns[-1].record_changes(snapshot, self.content_cache)

    def wrap_run(self, run: Run) -> Run:
        """Wrap `run`, so that each turn is recorded and always ends with a diff."""

        def run_with_diff(*arguments: Any) -> str:
            approve = CONTEXT.get().approval_handler

            def approve_unwatched(question: str) -> None:
                """The user may edit a file while the question waits."""
                snapshot = self.snapshot
                if not snapshot or is_auto_approved():
                    return approve(question)
                self.stop_watching()
                try:
                    approve(question)
                finally:
                    self.start_watching(snapshot)

            self.turns.append(snapshots.ChangeSet(get_workspace()))
            context = replace(CONTEXT.get(), approval_handler=approve_unwatched)
            try:
                with CONTEXT.set(context):
                    return run(*arguments)
            finally:
                if diff := snapshots.format_diff(self.turns[-1:]):
                    note("changes", truncate_text(diff, MAX_RESULT_CHARS))

        return run_with_diff

    def format_session_diff(self, argument: str) -> str:
        """show the files that the agent has changed since it started"""
        return snapshots.format_diff(self.turns) or "Nothing has changed."

    def undo_turn(self, argument: str) -> str:
        """revert the files that the latest turn changed"""
        if not self.turns:
            raise ValueError("There is nothing to undo.")
        notice = "Interrupted. Nothing was undone."
        # Ctrl-C waits, so that the files, the journal and the conversation agree.
        with suppress(KeyboardInterrupt), defer_signals():
            try:
                notice = self.revert_latest_turn()
            except undo.IrreversibleError as error:
                raise ValueError(
                    f"Nothing was undone: {error}.\n{self.skip_turn()}"
                ) from None
            except (CommitError, OSError) as error:
                raise ValueError(f"Nothing was undone: {error}") from None
            except RollbackError as error:
                raise ValueError(f"Only part of the turn was undone: {error}") from None
        return notice

    def revert_latest_turn(self) -> str:
        turn = self.turns[-1]
        undo.revert_changes(turn, self.aliases)
        self.turns.pop()
        notice = f"I undid the changes to: {format_names(sorted(turn.names))}"
        if untracked_names := turn.list_unrestored_names():
            notice += f"\nNot tracked, so not undone: {format_names(untracked_names)}"
        # Without this, the model would believe that its work was still there.
        self.messages.append(build_feedback_message(notice))
        return notice

    def skip_turn(self) -> str:
        """Drop a turn that can never be undone, and say what the next /undo will do."""
        self.turns.pop()
        while self.turns and not self.turns[-1].names:
            self.turns.pop()
        if not self.turns:
            return "No earlier turn changed a file."
        names = format_names(sorted(self.turns[-1].names))
        return f"Another /undo reverts the earlier turn that changed:\n{names}"


PARSER = create_parser(__doc__)
PARSER.add_argument(
    "--fresh", action="store_true", help="work in a new subdirectory of the workspace"
)


def choose_workspace(args: argparse.Namespace) -> Path:
    if not args.fresh:
        return get_workspace()
    prefix = time.strftime("run-%Y%m%d-%H%M%S-")
    return Path(tempfile.mkdtemp(prefix=prefix, dir=get_workspace()))


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    with use_workspace(choose_workspace(args)):
        messages = build_conversation()
        journal = Journal(messages)
        commands = {"/undo": journal.undo_turn, "/diff": journal.format_session_diff}
        return main(
            messages,
            tools={
                name: journal.watch_tool(name, tool) for name, tool in TOOLS.items()
            },
            connect=lambda spec: enforce_role_alternation(connect(spec)),
            read=add_commands(read_line, commands),
            run=journal.wrap_run(run),
            argv=args,
        )


if __name__ == "__main__":
    sys.exit(run_lesson())
