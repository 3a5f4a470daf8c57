"""The rule that every provider enforces: each tool call has exactly one result.

The result comes directly after the reply that made the call, and repeats the call's id.
server.py and the exercises' checks both apply this rule.
"""

from simple_agent import Json, Message, format_call


class InvalidRequestError(ValueError):
    """A provider would reject the request. The message says how to correct it."""


def validate_tool_results(messages: list[Message], id_field: str = "id") -> None:
    """Raise InvalidRequestError unless the calls and the results pair up.

    `id_field` is the API's name for the id in a result, such as "tool_call_id".
    """
    calls: list[Json] = []  # those of the latest reply
    pending_calls: list[Json] = []  # those that have no result yet
    for message in messages:
        if message["role"] == "tool":
            call = find_answered_call(message, calls, pending_calls, id_field)
            pending_calls.remove(call)
        else:
            reject_pending_calls(pending_calls)
            calls = message.get("calls", [])
            validate_call_ids(calls)
            pending_calls = list(calls)
    reject_pending_calls(pending_calls)


def find_answered_call(
    result: Message, calls: list[Json], pending_calls: list[Json], id_field: str
) -> Json:
    """Return the pending call that `result` answers, or raise InvalidRequestError."""
    result_id = result.get("id")
    description = f"The tool result with {id_field}={result_id!r}"
    if not calls:
        raise InvalidRequestError(
            f"{description} has no call directly before it. The model is stateless, "
            "so append its reply, with the calls, before you append their results."
        )

    call_ids = ", ".join(repr(call["id"]) for call in calls)
    advice = f"Copy {id_field} from the call. The reply's calls have: {call_ids}."
    if not result_id:
        raise InvalidRequestError(f"A tool result has no {id_field}. {advice}")
    if all(call["id"] != result_id for call in calls):
        raise InvalidRequestError(f"{description} matches no call. {advice}")

    call = next((call for call in pending_calls if call["id"] == result_id), None)
    if call is None:
        raise InvalidRequestError(
            f"{description} is the second for that call. Send one result for each "
            f"call. {advice}"
        )
    if result.get("name") != call["name"]:
        raise InvalidRequestError(
            f"{description} has name={result.get('name')!r}, but its call has "
            f"name={call['name']!r}. Copy the name from the call."
        )
    return call


def validate_call_ids(calls: list[Json]) -> None:
    for call in calls:
        if not call["id"]:
            raise InvalidRequestError(
                f"The call {format_call(call)} has no id. Append the model's reply "
                "unchanged, because the id is what pairs a result with its call."
            )


def reject_pending_calls(pending_calls: list[Json]) -> None:
    if pending_calls:
        call = pending_calls[0]
        raise InvalidRequestError(
            f"The call {format_call(call)} with id {call['id']!r} has no result. "
            "Directly after a reply, append one result for each of its calls, even "
            "if the tool failed."
        )
