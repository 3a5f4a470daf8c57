"""Score one contender on the evals lesson's tasks. All get the same tools and limits.

    uv run --isolated --with-requirements bench/requirements.txt \\
        python -m bench.solve CONTENDER MODEL [--holdout] [--without TECHNIQUE]

MODEL is a spec such as ollama:NAME. The frameworks need a Chat Completions server.
Steps and tokens are limited, and time is not, so a slow machine changes no score.
"""

import argparse
import contextlib
import contextvars
import functools
import sys

import openai
lazy import agents
lazy import smolagents

from lessons import code_action, small_models
from lessons.evals import run_evals
from lessons.helpers.eval_runner import MAX_TASK_TOKENS
from lessons.helpers.eval_tasks import DEV_TASKS_PATH, HOLDOUT_TASKS_PATH, load_tasks
from lessons.helpers.messages import build_conversation, count_tokens
from lessons.helpers.startup import exit_on_setup_error
from simple_agent import (
    ModelError,
    ask_chat,
    build_tool_call,
    connect,
    decode_if_json,
    describe,
    dispatch,
    format_message,
    load_env,
    note,
    resolve_model_config,
    run,
)
from tools import TOOLS, get_workspace

MAX_STEPS = 10
MAX_REPLY_TOKENS = 600
connect_once = functools.cache(connect)  # A local model is loaded only once.


def solve_with_core(args, task, tools, meter):
    return run_task(task, build_conversation(), connect_with_meter(args, meter), tools)


def solve_with_code_action(args, task, tools, meter):
    model = code_action.use_code_actions(connect_with_meter(args, meter))
    return run_task(task, build_conversation(), model, code_action.add_code_tool(tools))


def solve_with_small_models(args, task, tools, meter):
    model = connect_with_meter(args, meter)
    # A file preview is not one of the model's calls, so it uses the unrecorded TOOLS.
    model = small_models.add_techniques(model, TOOLS, args.without)
    tools = small_models.add_code_tool(tools, args.without)
    return run_task(task, small_models.build_initial_messages(), model, tools)


def run_task(task, messages, model, tools):
    messages.append({"role": "user", "content": task.prompt})
    return run(messages, model, tools, max_steps=MAX_STEPS)


def solve_with_openai_agents(args, task, tools, meter):
    def build_adapter(schema):
        async def invoke_tool(context, arguments):
            return dispatch(build_tool_call(None, schema["name"], arguments), tools)

        return agents.FunctionTool(
            schema["name"],
            schema["description"],
            schema["parameters"],
            invoke_tool,
            strict_json_schema=False,
        )

    config = resolve_model_config(args.model)
    client = openai.AsyncOpenAI(
        base_url=str(config.base_url),
        api_key=config.api_key or "none",
        http_client=MeteredAsyncClient(meter),
        max_retries=0,
    )
    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        name="agent",
        model=agents.OpenAIChatCompletionsModel(config.name, client),
        model_settings=agents.ModelSettings(**build_options(args)),
        tools=[build_adapter(describe(name, tool)) for name, tool in tools.items()],
    )
    try:
        result = agents.Runner.run_sync(agent, build_prompt(task), max_turns=MAX_STEPS)
    except (agents.AgentsException, openai.OpenAIError, ModelError) as error:
        raise ModelError(str(error)) from None
    return str(result.final_output)


def solve_with_smolagents(args, task, tools, meter):
    context = contextvars.copy_context()  # smolagents runs code in another thread.

    def build_adapter(schema):
        required_names = schema["parameters"].get("required", [])

        class ToolAdapter(smolagents.Tool):
            name = schema["name"]
            description = schema["description"]
            output_type = "string"
            skip_forward_signature_validation = True
            inputs = {
                key: {"type": value["type"], "description": key}
                | ({} if key in required_names else {"nullable": True})
                for key, value in schema["parameters"]["properties"].items()
            }

            def forward(self, *positional, **arguments):
                arguments |= dict(zip(self.inputs, positional, strict=False))
                return context.copy().run(call_for_value, self.name, arguments, tools)

        return ToolAdapter()

    config = resolve_model_config(args.model)
    model = smolagents.OpenAIModel(
        config.name,
        str(config.base_url),
        config.api_key or "none",
        client_kwargs={"http_client": MeteredClient(meter), "max_retries": 0},
        **build_options(args),
    )
    agent = smolagents.CodeAgent(
        [build_adapter(describe(name, tool)) for name, tool in tools.items()],
        model,
        max_steps=MAX_STEPS,
        verbosity_level=-1,
        additional_authorized_imports=["csv", "io", "json"],
    )
    try:
        with contextlib.chdir(get_workspace()):  # The model's code runs in-process.
            return str(agent.run(build_prompt(task)))
    except smolagents.AgentError as error:
        raise ModelError(str(error)) from None


def call_for_value(name, arguments, tools):
    """Like dispatch(), but return the result's bare `value` if it has one."""
    results = []

    @functools.wraps(tools[name])
    def call_and_keep_result(**validated_arguments):
        results.append(tools[name](**validated_arguments))
        return results[0]

    non_null = {key: value for key, value in arguments.items() if value is not None}
    text = dispatch(build_tool_call(None, name, non_null), {name: call_and_keep_result})
    value = getattr(results[0], "value", None) if results else None
    return text if value is None else value


CONTENDERS = {
    "core": solve_with_core,
    "code_action": solve_with_code_action,
    "small_models": solve_with_small_models,
    "openai_agents": solve_with_openai_agents,
    "smolagents": solve_with_smolagents,
}


def build_prompt(task):
    """Tell a framework the file names. Our own contenders list them themselves."""
    if not task.files:
        return task.prompt
    return f"Files: {', '.join(sorted(task.files))}\n{task.prompt}"


def build_options(args):
    """Return the sampling options, under the names that the provider's API uses."""
    is_native_api = args.model.partition(":")[0] in ("openai", "gemini")
    limit_name = "max_output_tokens" if is_native_api else "max_tokens"
    return {"temperature": args.temperature or 0, limit_name: MAX_REPLY_TOKENS}


def connect_with_meter(args, meter):
    model = connect_once(args.model, **build_options(args))
    if getattr(model, "func", None) is ask_chat:
        # Measure its HTTP responses, as for a framework: a cut-off reply counts too.
        client, name = model.args
        client = client.with_options(
            http_client=MeteredClient(meter), max_retries=0, timeout=None
        )
        model = functools.partial(ask_chat, client, name, **model.keywords)
    else:
        model = meter.wrap_model(model)

    def ask_with_trace(messages, schemas):
        note(messages[-1]["role"], format_message(messages[-1]))
        reply = model(messages, schemas)
        note("assistant", format_message(reply))
        return reply

    return ask_with_trace if args.trace else model


class MeteredClient(openai.DefaultHttpxClient):
    def __init__(self, meter):
        super().__init__(timeout=None)
        self.meter = meter

    def send(self, request, **options):
        with self.meter.measure_request():
            return record_response(super().send(request, **options), self.meter)


class MeteredAsyncClient(openai.DefaultAsyncHttpxClient):
    def __init__(self, meter):
        super().__init__(timeout=None)
        self.meter = meter

    async def send(self, request, **options):
        with self.meter.measure_request():
            return record_response(await super().send(request, **options), self.meter)


def record_response(response, meter):
    """Count the response's tokens. An error status raises, so that `meter` sees it."""
    if not response.is_success:
        message = f"HTTP {response.status_code}: {response.text}"
        body = decode_if_json(response.text)
        details = body.get("error") if isinstance(body, dict) else None
        raise openai.APIStatusError(message, response=response, body=details)
    meter.token_count += sum(count_tokens(response.json()))
    return response


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0], parents=[small_models.PARSER]
    )
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("model", help="a spec such as ollama:NAME")
    parser.add_argument("--holdout", action="store_true", help="run the holdout tasks")
    parser.add_argument("--only", action="append", metavar="NAME", help="run this task")
    parser.add_argument("--trace", action="store_true", help="show each request")
    args = parser.parse_args(argv)
    if args.without and args.contender != "small_models":
        parser.error("--without applies only to small_models")

    with exit_on_setup_error():
        load_env()
        path = HOLDOUT_TASKS_PATH if args.holdout else DEV_TASKS_PATH
        tasks = load_tasks(path, args.only)
        connect_once(args.model, **build_options(args))

    agent = functools.partial(CONTENDERS[args.contender], args)
    run_evals(tasks, agent, TOOLS, max_tokens=MAX_TASK_TOKENS, trace=args.trace)
    return 0


if __name__ == "__main__":
    sys.exit(main())
