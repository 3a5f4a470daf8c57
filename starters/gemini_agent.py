# /// script
# requires-python = ">=3.15"
# dependencies = [
#     "google-genai>=3.12,<4", "httpx2>=2.18,<3", "python-dotenv>=1.2.5,<2",
#     "cryptography<49; sys_platform == 'darwin' and platform_machine == 'x86_64'",
# ]
# ///
"""A whole agent on Gemini. Put a new GEMINI_API_KEY from AI Studio in .env, and then:

    uv run gemini_agent.py        # and ask it to roll a 20-sided die

It also reads GOOGLE_GEMINI_BASE_URL and AGENT_MODEL=gemini:NAME from .env or the shell.
"""

import os
import random
import sys
from contextlib import suppress
from typing import Any

from dotenv import dotenv_values
from google import genai
from httpx2 import HTTPError

DOTENV = dotenv_values(".env", interpolate=False)
SYSTEM_PROMPT = "You are a helpful agent. Use your tools, and then answer briefly."
MAX_STEPS = 10
MAX_RESULT_CHARS = 10_000  # A result is resent, and paid for, at every later step.


def roll(sides: int) -> int:
    return random.randint(1, sides)


TOOLS = {"roll": roll}

# This JSON is all that the model knows of the function.
ROLL_SCHEMA = {
    "name": "roll",
    "description": "Roll a die, and return the number that comes up.",
    "parameters_json_schema": {
        "type": "object",
        "properties": {"sides": {"type": "integer"}},
        "required": ["sides"],
    },
}
SCHEMAS = [ROLL_SCHEMA]
CONFIG: Any = {
    "system_instruction": SYSTEM_PROMPT,
    "tools": [{"function_declarations": SCHEMAS}],
}


def call_tool(name: str, arguments: dict[str, Any]) -> str:
    """A failure is a result too, so that the model can try again."""
    print(f"  calling {name!r} with {arguments!r}")
    try:
        result = str(TOOLS[name](**arguments))
    except Exception as error:
        result = f"Error: {error!r}"
    if len(result) > MAX_RESULT_CHARS:
        return f"{result[:MAX_RESULT_CHARS]} [truncated]"
    return result


def run(client: genai.Client, history: list[Any]) -> str:
    for _ in range(MAX_STEPS):
        # The model is stateless, so every request carries the whole history.
        response: Any = client.models.generate_content(
            model=get_model_name(), contents=history, config=CONFIG
        )
        if not response.candidates:
            raise ValueError(f"The prompt was blocked: {response.prompt_feedback}")
        finish_reason = response.candidates[0].finish_reason
        if not response.parts or finish_reason != "STOP":
            raise ValueError(f"The reply was empty or did not finish: {finish_reason}")
        history.append(response.candidates[0].content)  # Its signature must be resent.

        if not response.function_calls:
            return str(response.text)

        parts = []
        for call in response.function_calls:
            output = call_tool(call.name, call.args or {})
            result = {"id": call.id, "name": call.name, "response": {"output": output}}
            parts.append({"function_response": result})
        history.append({"role": "user", "parts": parts})

    raise ValueError(f"No answer after {MAX_STEPS} steps.")


def get_setting(name: str) -> str:
    return os.getenv(name) or DOTENV.get(name) or ""


def get_model_name() -> str:
    provider, _, name = get_setting("AGENT_MODEL").partition(":")
    return name if provider == "gemini" and name else "gemini-3.5-flash-lite"


def create_client() -> genai.Client:
    base_url = get_setting("GOOGLE_GEMINI_BASE_URL")
    api_key = get_setting("GEMINI_API_KEY")
    if base_url and not os.getenv("GOOGLE_GEMINI_BASE_URL"):
        api_key = DOTENV.get("GEMINI_API_KEY") or ""  # Never send it the shell's key.
    if not api_key:
        sys.exit("Set GEMINI_API_KEY in .env.")
    options: Any = {"base_url": base_url or None, "api_version": "v1beta"}
    return genai.Client(api_key=api_key, vertexai=False, http_options=options)


if __name__ == "__main__":
    client = create_client()
    history: list[Any] = []
    with suppress(EOFError, KeyboardInterrupt):
        while request := input("you> "):  # An empty line exits.
            turn_start = len(history)
            history.append({"role": "user", "parts": [{"text": request}]})
            try:
                print(run(client, history))
            except (genai.errors.APIError, HTTPError, ValueError) as error:
                del history[turn_start:]  # Half a turn could make every request fail.
                print(f"Turn discarded: {str(error)!r:.500}", file=sys.stderr)
