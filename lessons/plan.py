"""Plan and execute: the model lists all of its tool calls before any of them runs.

    python -m lessons.plan "Draw hi, save the banner to hi.txt, then list the files"

    request -> a plan -> tool, tool, tool -> request -> the answer

The model gets one tool, `plan`, which calls the others. That saves requests, but the
model cannot react until the plan has ended. (The plain loop is known as ReAct, and this
one as ReWOO.) With --model human, type:

    plan([{"tool": "ascii", "arguments": {"text": "hi"}}, {"tool": "list_files"}])
"""

import json
import re
import sys
from typing import Annotated, Any

from pydantic import BaseModel, Field

import simple_agent as agent
from lessons.helpers.messages import ToolOutput, Tools, build_conversation, call_tool
from lessons.helpers.startup import create_parser, exit_on_setup_error
from simple_agent import MAX_RESULT_CHARS, Json, Message, Model, Tool, note
from tools import TOOLS

MAX_PLANS = 3  # in one turn
MAX_STEPS = 20  # in one plan
MAX_PREVIEW_CHARS = 200
REFERENCE_PATTERN = re.compile(r"\{\{\s*step[ _]*(\d+)([^{}]*)\}\}", re.IGNORECASE)


class Step(BaseModel, extra="forbid"):
    tool: str
    arguments: Json = {}


Steps = Annotated[list[Step], Field(min_length=1, max_length=MAX_STEPS)]


def create_plan_tool(tools: Tools) -> Tool:
    def plan(steps: Steps) -> str:
        """Run steps in order, until one fails. A step is {"tool": name, "arguments":
        {}}. In an argument, {{step 1}} stands for the result of this plan's step 1."""
        for number, step in enumerate(steps, 1):
            call = agent.format_call({"name": step.tool, "arguments": step.arguments})
            note(f"step {number}", agent.truncate_text(call, MAX_PREVIEW_CHARS))

        report = ""
        values: dict[int, str] = {}  # by step number
        for number, step in enumerate(steps, 1):
            try:
                output = execute_step(step, tools, values)
            except Exception as error:
                report += format_step_result(number, f"Error: {error}")
                return f"Step {number} failed, and no later one ran.{report}"
            report += format_step_result(number, output.text)
            values[number] = agent.serialize_result(output.value)
        return f"Every step ran.{report}"

    # Each step's result has the usual limit, so dispatch() need not cut the report.
    plan.max_result_chars = (MAX_STEPS + 1) * MAX_RESULT_CHARS  # type: ignore[attr-defined]
    return plan


def execute_step(step: Step, tools: Tools, values: dict[int, str]) -> ToolOutput:
    if step.tool not in tools:
        raise ValueError(f"there is no tool {step.tool}. The tools are: {list(tools)}")
    return call_tool(tools[step.tool], resolve_references(step.arguments, values))


def format_step_result(number: int, text: str) -> str:
    return f"\nStep {number}: {agent.sanitize_tool_result(text)}"


def resolve_references(argument: Any, values: dict[int, str]) -> Any:
    """Replace each {{step N}} in `argument`, at any depth, with values[N]."""

    def get_value(match: re.Match[str]) -> str:
        number, suffix = int(match[1]), match[2].strip()
        if suffix or number not in values:
            raise ValueError(match[0] + " must be {{step N}}, for an earlier step N")
        return values[number]

    match argument:
        case str():
            return REFERENCE_PATTERN.sub(get_value, argument)
        case list():
            return [resolve_references(item, values) for item in argument]
        case dict():
            return {key: resolve_references(argument[key], values) for key in argument}
    return argument


def limit_plans(model: Model) -> Model:
    """Wrap `model`, to allow MAX_PLANS in a turn and report the requests saved."""
    plan_count = step_count = 0

    def ask_with_plan_limit(messages: list[Message], schemas: list[Json]) -> Message:
        nonlocal plan_count, step_count
        if messages[-1]["role"] == "user":
            plan_count = step_count = 0

        # A model that is offered no tool can only answer.
        reply = model(messages, schemas if plan_count < MAX_PLANS else [])
        if not reply.get("calls"):
            note("plan", f"Requests: {plan_count + 1}. With no plan: {step_count + 1}.")
        elif plan_count == MAX_PLANS:
            raise agent.ModelError(f"Plan limit ({MAX_PLANS}) reached with no answer.")
        plan_count += 1
        for call in reply.get("calls", []):
            steps = agent.get_arguments(call).get("steps")
            step_count += len(steps) if isinstance(steps, list) else 0
        return reply

    return ask_with_plan_limit


def build_planner_prompt(tools: Tools) -> str:
    """The request no longer carries the schemas of `tools`, so the prompt must."""
    schemas = json.dumps([agent.describe(name, tool) for name, tool in tools.items()])
    return f"Put every step in one call to plan. Steps may use these tools: {schemas}"


PARSER = create_parser(__doc__)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = agent.configure_process(argv, PARSER)
    return agent.main(
        build_conversation(build_planner_prompt(TOOLS)),
        tools={"plan": create_plan_tool(TOOLS)},
        connect=lambda spec: limit_plans(agent.connect(spec)),
        argv=args,
    )


if __name__ == "__main__":
    sys.exit(run_lesson())
