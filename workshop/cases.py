"""The test cases of each exercise, easiest first. The models here are scripted.

Each generator yields a case's name and then runs the case. A failure raises a hint.
"""

import copy
from collections.abc import Iterator

from lessons.helpers.messages import build_reply
from simple_agent import Json, Message, Model, Tool, dispatch, run
from tools import get_workspace
from workshop.validation import InvalidRequestError, validate_tool_results


class CheckFailure(BaseException):
    """Its message is a hint. A learner's `except Exception` does not catch it."""


def expect(condition: object, hint: str) -> None:
    if not condition:
        raise CheckFailure(hint)


def expect_valid_history(messages: list[Message]) -> None:
    for message in messages:
        is_message = isinstance(message, dict) and "role" in message
        expect(is_message, "Each message is one dict, with a role.")
        expect(isinstance(message.get("content"), str), "Content is text: use str().")
    try:
        validate_tool_results(messages)
    except InvalidRequestError as error:
        raise CheckFailure(error) from None


def create_scripted_model(
    replies: list[Message], exhausted_hint: str = "Stop at a reply with no calls."
) -> Model:
    remaining_replies = list(replies)

    def ask_scripted_model(messages: list[Message], schemas: list[Json]) -> Message:
        expect(remaining_replies, exhausted_hint)
        has_schemas = schemas and isinstance(schemas, list)
        expect(has_schemas, "Pass the tools' schemas: model(messages, schemas).")
        hint = "The model is stateless: append every message, and send the whole list."
        expect(messages and messages[0]["role"] == "user", hint)
        expect_valid_history(messages)
        expect(len(messages) > len(replies) - len(remaining_replies), hint)
        return remaining_replies.pop(0)

    return ask_scripted_model


def divide(a: int, b: int) -> int:
    """Divide a by b."""
    return a // b


def build_divide_reply(*dividends: int, divisor: int = 2, name: str = "divide") -> Json:
    """Build a reply with one call for each dividend."""
    calls = [
        {"id": f"call_{a}", "name": name, "arguments": {"a": a, "b": divisor}}
        for a in dividends
    ]
    return build_reply(calls=calls)


def collect_results(loop: Tool, *replies: Message, error_hint: str = "") -> list[str]:
    """Run `loop` on `replies` and then an answer. Return the tool results' content."""
    messages = [{"role": "user", "content": "Go"}]
    shown_messages: list[Message] = []
    model = create_scripted_model([*replies, build_reply("Done")])
    try:
        answer = loop(messages, model, {"divide": divide}, shown_messages.append, 5)
    except ZeroDivisionError, KeyError:
        expect(not error_hint, error_hint)
        raise
    expect(answer == "Done", "Return the content of the first reply that has no calls.")
    expect(messages[-1]["content"] == "Done", "Append each reply to the caller's list.")
    expect(shown_messages == messages[1:], "Pass each new message to show().")
    return [message["content"] for message in messages if message["role"] == "tool"]


def run_loop_cases(loop: Tool) -> Iterator[str]:
    yield "a plain reply"
    collect_results(loop)

    yield "one call"
    results = collect_results(loop, build_divide_reply(14))
    expect(results == ["7"], "The content is what tools[name](**arguments) returned.")

    yield "two calls, with some text"
    results = collect_results(loop, build_divide_reply(12, 4) | {"content": "Wait."})
    expect(results == ["6", "2"], "Run each call, in order, with its own arguments.")

    yield "a failing tool"
    hint = "Catch the tool's exception, and give its text to the model as the result."
    results = collect_results(loop, build_divide_reply(1, divisor=0), error_hint=hint)
    expect("zero" in results[0].lower(), hint)

    yield "an unknown tool"
    hint = "Models invent tools. Answer with an error that names the requested tool."
    results = collect_results(loop, build_divide_reply(1, name="fly"), error_hint=hint)
    expect("fly" in results[0], hint)

    yield "endless calls"
    hint = "Ask the model exactly max_steps times, then raise RuntimeError."
    messages = [{"role": "user", "content": "Go"}]
    model = create_scripted_model(list(map(build_divide_reply, range(5))), hint)
    try:
        loop(messages, model, {"divide": divide}, lambda message: None, 5)
    except RuntimeError:
        expect(len(messages) == 11, hint)  # the task, five replies and five results
    else:
        raise CheckFailure(hint)


def run_edit_cases(edit_file: Tool) -> Iterator[str]:
    def apply_edit(old: str, new: str, path: str = "a.txt") -> tuple[str, str]:
        """Edit a file that contains "one two". Return its new text, and the result."""
        file = get_workspace() / path
        file.write_text("one two")
        call = {"name": "edit_file", "arguments": dict(path=path, old=old, new=new)}
        result = dispatch(call, {"edit_file": edit_file})
        if "NotImplementedError" in result:
            raise NotImplementedError
        return file.read_text(), result

    yield "one match"
    text, result = apply_edit("two", "2")
    expect(text == "one 2", f"Save it with save(file, text). The result was: {result}")
    hint = "Return a short message: it is all that the model sees."
    expect(result not in ("null", "(empty)"), hint)

    yield "a description"
    expect(edit_file.__doc__, "Write a docstring. It tells the model what this does.")

    for case_name, old in ("no match", "three"), ("two matches", "o"):
        yield case_name
        text, result = apply_edit(old, "X")
        hint = "Raise ValueError unless `old` occurs once."
        expect(text == "one two" and "Error" in result, hint)

    yield "a path outside the workspace"
    text, _ = apply_edit("one", "1", "../a.txt")
    expect(text == "one two", "Take the path from inside(path).")


def run_shorten_cases(shorten_history: Tool) -> Iterator[str]:
    history = [{"role": "user", "content": "Go"}]
    replies = [build_divide_reply(*group) for group in ([1, 2], [3], [4, 5, 6])]
    model = create_scripted_model([*replies, build_reply("Done")])
    run(history, model, {"divide": divide})
    history.insert(0, {"role": "system", "content": "Be brief."})

    expected_count_by_limit = {1: 1, 5: 5, 4: 1, 8: 7, 10: 10, 11: 10, 99: 10, 0: 0}
    for max_recent, expected_count in expected_count_by_limit.items():
        yield f"max_recent={max_recent}, with 10 messages after the task"
        argument = copy.deepcopy(history)
        shortened = shorten_history(argument, max_recent)
        expect(argument == history, "Return a new list, and do not change `messages`.")
        expect(isinstance(shortened, list), "Return a list of messages.")
        expect(shortened[:2] == history[:2], "Keep the first two messages.")
        expect_recent_messages(shortened[2:], history, max_recent, expected_count)


def expect_recent_messages(
    recent: list[Message], history: list[Message], max_recent: int, expected_count: int
) -> None:
    hint = "The task is there twice. Keep the slice after it: [-0:] is the whole list."
    expect(history[1] not in recent, hint)
    if recent and recent[0]["role"] == "user":  # the stretch task's note
        recent = recent[1:]
    hint = "You kept a tool result, but dropped its call. Skip every leading result."
    expect(not recent or recent[0]["role"] != "tool", hint)
    hint = f"You kept {len(recent)} recent messages. Move the cut later, not earlier."
    expect(len(recent) <= max_recent, hint)
    hint = f"The newest {expected_count} would fit. Keep them, unchanged and in order."
    expect(recent == history[len(history) - expected_count :], hint)
