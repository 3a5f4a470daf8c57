"""The list is the agent's whole state, so saving a conversation is saving the list.

    python -m lessons.history

Say "My name is Ada", and then /save chat.json. Change the name in that file, /load it,
and ask "What is my name?". The model cannot tell that its past was edited.
Each session is also saved as it goes, and --continue resumes the last one.
"""

import functools
import os
import sys
import time
from pathlib import Path

from lessons.helpers import conversation_store as store
from lessons.helpers.messages import (
    Tools,
    build_conversation,
    enforce_role_alternation,
    get_dialogue,
)
from lessons.helpers.repl import Read, Run, Show, add_commands, track_private_sources
from lessons.helpers.startup import create_parser, exit_on_setup_error
from lessons.helpers.workspace_paths import (
    DATA_DIRECTORY_NAME,
    create_private_directory,
)
from simple_agent import (
    Message,
    Model,
    add_missing_results,
    configure_process,
    connect,
    main,
    note,
    read_line,
    run,
)
from tools import CONTEXT, get_workspace

PRIVATE_SOURCE = "a saved conversation"  # It may hold the text of any file.


def add_history_commands(read: Read, messages: list[Message]) -> Read:
    def save_conversation(argument: str) -> str:
        """FILE: write the conversation as JSON"""
        file = parse_file_argument(argument)
        if backup_file := store.back_up_conversation(file, messages):
            note("/save", f"The earlier save is now in {backup_file}")
        store.write_conversation(file, messages)
        return f"Saved {len(messages)} messages to {file}"

    def load_conversation(argument: str) -> str:
        """FILE: replace the conversation with a saved one"""
        file = parse_file_argument(argument)
        messages[:] = store.read_conversation(file)  # main() holds this same list.
        CONTEXT.get().reset()  # This conversation has not read what the last one had.
        CONTEXT.get().private_sources.add(PRIVATE_SOURCE)
        for message in messages:
            if message["role"] == "system":  # It outlasts /reset.
                message["private_source"] = PRIVATE_SOURCE
        return f"Loaded {len(messages)} messages"

    commands = {"/save": save_conversation, "/load": load_conversation}
    return track_private_sources(add_commands(read, commands), messages)


def parse_file_argument(argument: str) -> Path:
    if not argument:
        raise ValueError("Name a file, such as chat.json")
    return Path(argument.strip("'\"")).expanduser().resolve()


class Autosaver:
    """Saves the list after each message and each command, so a crash loses nothing."""

    def __init__(self, messages: list[Message]) -> None:
        self.messages = messages
        self.saved_dialogue = get_dialogue(messages)
        file_name = time.strftime(f"%Y%m%d-%H%M%S-{os.getpid()}.json")
        self.file = get_workspace() / DATA_DIRECTORY_NAME / file_name
        self.note_once = functools.cache(note)

    def wrap_read(self, read: Read) -> Read:
        def save_and_read(prompt: str) -> str:
            # A command such as /undo may have changed the list.
            self.save_messages(is_between_turns=True)
            return read(prompt)

        return save_and_read

    def wrap_run(self, run: Run) -> Run:
        def run_and_save(
            messages: list[Message],
            model: Model,
            tools: Tools,
            show: Show,
            max_steps: int,
        ) -> str:
            def save_and_show(message: Message) -> None:
                self.save_messages()
                show(message)

            self.save_messages(is_between_turns=True)
            return run(messages, model, tools, save_and_show, max_steps)

        return run_and_save

    def save_messages(self, is_between_turns: bool = False) -> None:
        messages = list(self.messages)
        add_missing_results(messages)  # A file with an open call would not load.
        if get_dialogue(messages) in ([], self.saved_dialogue):
            return
        try:
            create_private_directory(self.file.parent)
            if is_between_turns:  # After /reset or /load, the earlier save must stay.
                store.back_up_conversation(self.file, messages)
            store.write_conversation(self.file, messages)
            self.saved_dialogue = get_dialogue(messages)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or str(error)
            self.note_once("warning", f"The conversation is not saved: {reason}")


def load_latest_conversation() -> list[Message]:
    """Return this workspace's last conversation, without its old system prompt."""
    files = list((get_workspace() / DATA_DIRECTORY_NAME).glob("*.json"))
    if not files:
        raise ValueError("This workspace has no conversation to continue.")
    messages = get_dialogue(store.read_conversation(max(files, key=os.path.getmtime)))
    CONTEXT.get().private_sources.add(PRIVATE_SOURCE)
    note("continue", f"Loaded {len(messages)} messages. /context shows them.")
    return messages


PARSER = create_parser(__doc__)
PARSER.add_argument(
    "--continue", dest="resume", action="store_true", help="resume the last session"
)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    messages = build_conversation()
    if args.resume:
        messages += load_latest_conversation()
    autosaver = Autosaver(messages)
    return main(
        messages,
        connect=lambda spec: enforce_role_alternation(connect(spec)),
        read=autosaver.wrap_read(add_history_commands(read_line, messages)),
        run=autosaver.wrap_run(run),
        argv=args,
    )


if __name__ == "__main__":
    sys.exit(run_lesson())
