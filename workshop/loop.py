"""Exercise 1: write the agent loop.

`model(messages, schemas)` returns a reply, and each call in the reply needs a result:

    {"role": "assistant", "content": "", "calls": [
        {"id": "1", "name": "ping", "arguments": {"host": "localhost"}}]}
    {"role": "tool", "content": "what ping returned", "id": "1", "name": "ping"}
"""

import sys
from collections.abc import Callable

from simple_agent import Message, Model, Tool, describe, main


def run(
    messages: list[Message],
    model: Model,
    tools: dict[str, Tool],
    show: Callable[[Message], None],
    max_steps: int,
) -> str:
    schemas = [describe(name, tool) for name, tool in tools.items()]
    # Up to max_steps times:
    #   Ask the model. Append its reply to `messages`, and show() it.
    #   If reply["calls"] is empty, return the reply's content.
    #   For each call, run tools[name](**arguments). Append and show() a tool message.
    #   If that raises, the content of the tool message is the error.
    # Then raise RuntimeError.
    raise NotImplementedError


if __name__ == "__main__":
    sys.exit(main(run=run))
