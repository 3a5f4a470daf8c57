"""The agents that timing.py compares with Simple Agent, each as its own docs show it.

    python contenders.py NAME API [TASK]

Each create_NAME(api) imports only its own library, and returns a task runner.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import dotenv
lazy import agents
lazy import openai
lazy import pydantic_ai
lazy import smolagents
lazy from google import genai
lazy from google.genai import types

MAX_STEPS = 1000
SCHEMAS = json.loads(Path("schemas.json").read_text())  # timing.py writes this file.


def read_file(path: str, offset: int = 0) -> str:
    return Path("workspace", path).read_text()


def build_tools(has_argument_docs=False):
    """Return tools with Simple Agent's schemas. The model calls only read_file."""

    def write_file(path: str, content: str) -> str: ...
    def list_files(path: str = ".") -> str: ...
    def run_python(path: str, args: list[str] = []) -> str: ...  # noqa: B006
    def curl(url: str, raw: bool = False, offset: int = 0) -> str: ...
    def ping(host: str) -> str: ...
    def ascii(text: str) -> str: ...

    tools = [read_file, write_file, list_files, run_python, curl, ping, ascii]
    for tool, schema in zip(tools, SCHEMAS, strict=True):
        tool.__doc__ = schema["description"]
        if has_argument_docs:
            lines = [f"\n    {p}: {p}" for p in schema["parameters"]["properties"]]
            tool.__doc__ += "\n\nArgs:" + "".join(lines)
    return tools


def run_responses_loop(client, task):
    history = [{"role": "user", "content": task}]
    tools = [{"type": "function", **schema} for schema in SCHEMAS]
    while True:
        reply = client.responses.create(
            model="m", input=history, tools=tools, store=False
        )
        history += reply.output
        calls = [item for item in reply.output if item.type == "function_call"]
        if not calls:
            return reply.output_text
        for call in calls:
            text = read_file(**json.loads(call.arguments))
            history.append(
                dict(type="function_call_output", call_id=call.call_id, output=text)
            )


def run_chat_loop(client, task):
    history = [{"role": "user", "content": task}]
    tools = [{"type": "function", "function": schema} for schema in SCHEMAS]
    while True:
        reply = client.chat.completions.create(model="m", messages=history, tools=tools)
        history.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            text = read_file(**json.loads(call.function.arguments))
            history.append(dict(role="tool", tool_call_id=call.id, content=text))


def build_gemini_config():
    declarations = [
        {
            "name": schema["name"],
            "description": schema["description"],
            "parameters_json_schema": schema["parameters"],
        }
        for schema in SCHEMAS
    ]
    tool = types.Tool(function_declarations=declarations)
    return types.GenerateContentConfig(tools=[tool])


def run_gemini_loop(client, config, task):
    history = [types.UserContent(task)]
    while True:
        reply = client.models.generate_content(
            model="m", contents=history, config=config
        )
        if not reply.function_calls:
            return reply.text
        history.append(reply.candidates[0].content)
        for call in reply.function_calls:
            response = {"output": read_file(**call.args)}
            result = dict(id=call.id, name=call.name, response=response)
            history.append(types.UserContent(types.Part(function_response=result)))


def create_bare_sdk(api):
    if api == "gemini":
        client = genai.Client(http_options={"api_version": "v1beta"})
        return partial(run_gemini_loop, client, build_gemini_config())
    run_loop = run_responses_loop if api == "openai" else run_chat_loop
    return partial(run_loop, openai.OpenAI())


def create_openai_agents(api):
    agents.set_tracing_disabled(True)
    api_name = "responses" if api == "openai" else "chat_completions"
    agents.set_default_openai_api(api_name)
    tools = [agents.function_tool(tool) for tool in build_tools()]
    agent = agents.Agent(name="a", model="m", tools=tools)
    run_sync = agents.Runner.run_sync
    return lambda task: run_sync(agent, task, max_turns=MAX_STEPS).final_output


def create_pydantic_ai(api):
    model = "openai-responses:m" if api == "openai" else "openai-chat:m"
    agent = pydantic_ai.Agent(model, tools=build_tools())
    limits = pydantic_ai.UsageLimits(request_limit=MAX_STEPS)
    return lambda task: agent.run_sync(task, usage_limits=limits).output


def create_smolagents(api):
    model = smolagents.OpenAIModel("m", api_base=os.environ["OPENAI_BASE_URL"])
    tools = [smolagents.tool(tool) for tool in build_tools(has_argument_docs=True)]
    return smolagents.ToolCallingAgent(
        tools, model, max_steps=MAX_STEPS, verbosity_level=-1
    ).run


if __name__ == "__main__":
    dotenv.load_dotenv(".env")
    name, api, *task = sys.argv[1:]
    run_task = globals()[f"create_{name}"](api)
    print(run_task(task[0] if task else input("you> ")))
