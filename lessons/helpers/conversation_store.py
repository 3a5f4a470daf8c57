"""Read and write a conversation as a JSON file, in format 1."""

import contextlib
import itertools
import json
import os
import re
import shutil
from pathlib import Path
from typing import Literal, Self

import pydantic

from lessons.helpers.messages import get_dialogue
from simple_agent import Message, replace_surrogates
from tools import decode_text, write_atomically

FORMAT_MARKER_PATTERN = re.compile(r'\s*\[\s*\{\s*"simple_agent_format":\s*1\b')


class StoredCall(pydantic.BaseModel, strict=True, extra="allow", allow_inf_nan=False):
    id: str = pydantic.Field(pattern=r"\S")
    name: str = pydantic.Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    arguments: pydantic.JsonValue


class StoredMessage(pydantic.BaseModel, strict=True):
    """There is no "raw" field: that second copy of a reply would hide an edit."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    calls: list[StoredCall] = []
    id: str = ""
    name: str = ""
    is_error: bool = False

    @pydantic.model_validator(mode="after")
    def validate_role(self) -> Self:
        if self.calls and self.role != "assistant":
            raise ValueError("only an assistant message may have calls")
        if not (self.content.strip() or self.calls or self.role == "tool"):
            raise ValueError("content is blank")
        return self


def strip_messages(messages: list[Message]) -> list[Message]:
    """Keep only the stored fields, and omit prompts that each session rebuilds."""
    return [
        {key: message[key] for key in StoredMessage.model_fields if key in message}
        for message in messages
        if "is_injected" not in message
    ]


def write_conversation(file: Path, messages: list[Message]) -> None:
    stored_messages = strip_messages(messages)
    if not stored_messages:
        raise ValueError("There is nothing to save.")
    if file.exists() and not os.access(file, os.W_OK):
        raise PermissionError(f"{file.name} is read-only")
    stored_messages[0] = {"simple_agent_format": 1} | stored_messages[0]
    text = json.dumps(stored_messages, indent=2, ensure_ascii=False)
    write_atomically(file, replace_surrogates(text).encode() + b"\n")


def back_up_conversation(file: Path, messages: list[Message]) -> Path | None:
    """Copy an earlier save to a new name, unless `messages` continues it."""
    if not file.exists():
        return None
    text = decode_text(file.read_bytes())[0] if file.is_file() else ""
    if not FORMAT_MARKER_PATTERN.match(text):
        raise ValueError(f"{file.name} is not an earlier save. Pick another name.")
    with contextlib.suppress(ValueError):
        saved_messages = read_conversation(file)
        if saved_messages == strip_messages(messages)[: len(saved_messages)]:
            return None
    backup_file = find_unused_path(file)
    shutil.copy2(file, backup_file)
    return backup_file


def find_unused_path(file: Path) -> Path:
    """For chat.json, return chat.1.json, or else chat.2.json, and so on."""
    paths = (file.with_stem(f"{file.stem}.{number}") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def read_conversation(file: Path) -> list[Message]:
    try:
        if not file.is_file():
            raise ValueError("there is no such file")
        return parse_conversation(decode_text(file.read_bytes())[0])
    except (ValueError, RecursionError) as error:
        raise ValueError(f"Nothing was loaded from {file.name}: {error}") from None


def parse_conversation(text: str) -> list[Message]:
    """Return the messages, or raise ValueError if a provider would reject them."""
    # An escape such as \ud800 decodes to a lone surrogate, which UTF-8 cannot send.
    text = replace_surrogates(json.dumps(json.loads(text), ensure_ascii=False))
    messages = json.loads(text)
    if not isinstance(messages, list) or not messages:
        raise ValueError("it is not a list of messages")
    for number, message in enumerate(messages, 1):
        try:
            StoredMessage.model_validate(message)
        except pydantic.ValidationError as error:
            detail = error.errors()[0]
            parts = [f"message {number}", *map(str, detail["loc"][:3]), detail["msg"]]
            raise ValueError(": ".join(parts)) from None
    validate_order(messages)
    return strip_messages(messages)


def validate_order(messages: list[Message]) -> None:
    """The user speaks first, and each call's result follows it, in order."""
    pending_calls: list[tuple[str, str]] = []
    for number, message in enumerate(messages, 1):
        if message["role"] == "tool":
            if pending_calls[:1] != [(message.get("id"), message.get("name"))]:
                raise ValueError(f"message {number}: its id and name match no call")
            pending_calls.pop(0)
        elif pending_calls:
            raise ValueError(f"message {number}: no result for {pending_calls}")
        pending_calls += [
            (call["id"], call["name"]) for call in message.get("calls", [])
        ]
    if pending_calls:
        raise ValueError(f"message {len(messages)}: no result for {pending_calls}")
    if any(message["role"] != "user" for message in get_dialogue(messages)[:1]):
        raise ValueError("the first message after the system prompt must be the user's")
