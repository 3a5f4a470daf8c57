"""Exercise 3: shorten a history.

Every request carries the whole history, and a model accepts only so much text. Drop the
oldest messages, without separating a tool call from its result.
"""

from simple_agent import Message


def shorten_history(messages: list[Message], max_recent: int) -> list[Message]:
    # `messages` begins with the system prompt and the user's task. Return a new list:
    # those two, and then as many of the newest messages as you can, up to `max_recent`.
    # Providers reject a list in which a result has no call, or a call has no result.
    raise NotImplementedError
