# /// script
# requires-python = ">=3.15"
# dependencies = ["openai>=3.77,<4", "python-dotenv>=1.2.5,<2"]
# ///
"""A whole agent on Chat Completions, the API of Ollama and most other servers.

    uv run chat_agent.py [MODEL]        # and ask it to roll a 20-sided die

Set CHAT_BASE_URL, CHAT_API_KEY and AGENT_MODEL=chat:NAME in .env or in the shell.
The default server is Ollama. For OpenAI's own models, use openai_agent.py.
"""

import json
import os
import random
import sys
from contextlib import suppress
from typing import Any

from dotenv import dotenv_values
from openai import OpenAI, OpenAIError

DOTENV = dotenv_values(".env", interpolate=False)
SYSTEM_PROMPT = "You are a helpful agent. Use your tools, and then answer briefly."
MAX_STEPS = 10
MAX_RESULT_CHARS = 10_000  # A result is resent, and paid for, at every later step.


def roll(sides: int) -> int:
    return random.randint(1, sides)


TOOLS = {"roll": roll}

# This JSON is all that the model knows of the function.
ROLL_SCHEMA: Any = {
    "type": "function",
    "function": {
        "name": "roll",
        "description": "Roll a die, and return the number that comes up.",
        "parameters": {
            "type": "object",
            "properties": {"sides": {"type": "integer"}},
            "required": ["sides"],
        },
    },
}
SCHEMAS = [ROLL_SCHEMA]


def call_tool(name: str, arguments: str) -> str:
    """A failure is a result too, so that the model can try again."""
    print(f"  calling {name!r} with {arguments!r}")
    try:
        result = str(TOOLS[name](**json.loads(arguments)))
    except Exception as error:
        result = f"Error: {error!r}"
    if len(result) > MAX_RESULT_CHARS:
        return f"{result[:MAX_RESULT_CHARS]} [truncated]"
    return result


def run(client: OpenAI, history: list[Any]) -> str:
    for _ in range(MAX_STEPS):
        # The model is stateless, so every request carries the whole history.
        response = client.chat.completions.create(
            model=get_model_name(), messages=history, tools=SCHEMAS
        )
        if not getattr(response, "choices", None):
            raise ValueError(f"The server sent no reply: {response}")
        if response.choices[0].finish_reason == "length":
            raise ValueError("The reply exceeded the output token limit.")
        reply: Any = response.choices[0].message
        if not reply.content and not reply.tool_calls:
            raise ValueError(reply.refusal or "The reply was empty.")
        history.append(reply)

        if not reply.tool_calls:
            return str(reply.content)

        for call in reply.tool_calls:
            output = call_tool(call.function.name, call.function.arguments)
            history.append({"role": "tool", "tool_call_id": call.id, "content": output})

    raise ValueError(f"No answer after {MAX_STEPS} steps.")


def get_setting(name: str) -> str:
    return os.getenv(name) or DOTENV.get(name) or ""


def get_model_name() -> str:
    if sys.argv[1:] and "ipykernel" not in sys.modules:  # A notebook has its own argv.
        return sys.argv[1]
    provider, _, name = get_setting("AGENT_MODEL").partition(":")
    return name if provider == "chat" and name else "qwen3"


def create_client() -> OpenAI:
    base_url, api_key = get_setting("CHAT_BASE_URL"), get_setting("CHAT_API_KEY")
    if not base_url:
        base_url, api_key = "http://127.0.0.1:11434/v1", ""
    elif not os.getenv("CHAT_BASE_URL"):  # A URL from .env never gets the shell's key.
        api_key = DOTENV.get("CHAT_API_KEY") or ""
    client = OpenAI(base_url=base_url, api_key=api_key or "none")
    # The SDK reads these from OPENAI_* variables. Other servers must not get them.
    client.organization, client.project, client._custom_headers = None, None, {}
    return client


if __name__ == "__main__":
    client = create_client()
    history: list[Any] = [{"role": "system", "content": SYSTEM_PROMPT}]
    with suppress(EOFError, KeyboardInterrupt):
        while request := input("you> "):  # An empty line exits.
            turn_start = len(history)
            history.append({"role": "user", "content": request})
            try:
                print(run(client, history))
            except (OpenAIError, ValueError) as error:
                del history[turn_start:]  # Half a turn could make every request fail.
                print(f"Turn discarded: {str(error)!r:.500}", file=sys.stderr)
