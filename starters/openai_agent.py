# /// script
# requires-python = ">=3.15"
# dependencies = ["openai>=3.77,<4", "python-dotenv>=1.2.5,<2"]
# ///
"""A whole agent on OpenAI's Responses API. Put OPENAI_API_KEY in .env, and then:

    uv run openai_agent.py        # and ask it to roll a 20-sided die

It also reads OPENAI_BASE_URL and AGENT_MODEL=openai:NAME, from .env or the shell.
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
    "name": "roll",
    "description": "Roll a die, and return the number that comes up.",
    "parameters": {
        "type": "object",
        "properties": {"sides": {"type": "integer"}},
        "required": ["sides"],
    },
    "strict": False,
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


def extract_answer(items: list[Any]) -> str:
    """Unlike response.output_text, omit any commentary before the final answer."""
    messages = [item for item in items if item.type == "message"]
    if not messages:
        raise ValueError("The reply was empty.")
    final_messages = [item for item in messages if item.phase == "final_answer"]
    text = ""
    for message in final_messages or messages:
        for part in message.content:
            text += part.refusal if part.type == "refusal" else part.text
    return text


def run(client: OpenAI, history: list[Any]) -> str:
    for _ in range(MAX_STEPS):
        # The model is stateless, so every request carries the whole history.
        response = client.responses.create(
            model=get_model_name(), input=history, tools=SCHEMAS, store=False
        )
        if getattr(response, "status", None) != "completed":
            raise ValueError(f"The reply did not finish: {response}")
        history += response.output

        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return extract_answer(response.output)

        for call in calls:
            output = call_tool(call.name, call.arguments)
            result = {"call_id": call.call_id, "output": output}
            history.append({"type": "function_call_output", **result})

    raise ValueError(f"No answer after {MAX_STEPS} steps.")


def get_setting(name: str) -> str:
    return os.getenv(name) or DOTENV.get(name) or ""


def get_model_name() -> str:
    provider, _, name = get_setting("AGENT_MODEL").partition(":")
    return name if provider == "openai" and name else "gpt-6-luna"


def create_client() -> OpenAI:
    base_url, api_key = get_setting("OPENAI_BASE_URL"), get_setting("OPENAI_API_KEY")
    if base_url and not os.getenv("OPENAI_BASE_URL"):
        api_key = DOTENV.get("OPENAI_API_KEY") or ""  # Never send it the shell's key.
    if not api_key:
        sys.exit("Set OPENAI_API_KEY in .env.")
    return OpenAI(base_url=base_url or "https://api.openai.com/v1", api_key=api_key)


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
