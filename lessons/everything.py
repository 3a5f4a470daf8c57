"""A coding assistant for the terminal. It searches and edits a project's files, runs
commands with your approval, and shows a diff of each turn. /help lists its commands.

    simple-agent-lesson everything --workspace .

In a project of yours, try "Fix the failing test". Then try /diff, /undo and /cost.
The lessons stack, because each wraps a function and returns one of the same type:

    a tool      permissions -> changes -> the function
    the model   loop_guard -> pause -> compaction -> small_models -> costs -> terminal
    the turn    costs -> changes -> loop_guard -> history -> parallel
    the prompt  history -> memory -> the slash commands -> terminal
"""

import argparse
import sys
from contextlib import ExitStack

from lessons import (
    changes,
    coding,
    compaction,
    costs,
    history,
    loop_guard,
    mcp_tools,
    memory,
    parallel,
    permissions,
    skills,
    small_models,
    subagents,
    terminal,
    toolbox,
    web,
)
from lessons.helpers.memory_store import resolve_memory_file
from lessons.helpers.messages import Tools, build_conversation, enforce_role_alternation
from lessons.helpers.repl import Read, Run, add_commands, hide_steps_for_human
from lessons.helpers.shell import build_venv_prompt
from lessons.helpers.startup import (
    create_parser,
    exit_on_setup_error,
    validate_without_flag,
)
from lessons.helpers.workspace_paths import use_workspace
from simple_agent import Model, Tool, configure_process, connect, main, note
from tools import TOOLS

# With open() and os, code can do the work of these tools without calling them.
# permissions.build_policy() has already extended a rule on a reading tool.
CODE_EQUIVALENT_TOOLS = {"run_python", "list_files", *changes.FILE_TOOL_NAMES}


class Assistant:
    """Holds the state that the lessons share, and builds each parameter of main()."""

    def __init__(self, args: argparse.Namespace, stack: ExitStack) -> None:
        self.args = args
        self.memory_file = resolve_memory_file(args.memory)  # before --fresh applies
        stack.enter_context(use_workspace(changes.choose_workspace(args)))
        self.messages = build_conversation(f"{parallel.PROMPT}\n{terminal.PROMPT}")
        if args.resume:
            self.messages += history.load_latest_conversation()

        self.tools: Tools = {}  # load_tool adds to this dict, so it is never copied.
        self.skills = skills.find_skills()
        self.mcp_tools, self.mcp_prompt = mcp_tools.connect_servers(args, stack)
        self.subagents = subagents.SubagentRunner(self.tools, max_steps=args.max_steps)
        self.journal = changes.Journal(self.messages)
        self.autosaver = history.Autosaver(self.messages)
        self.meter = costs.TokenMeter(self.messages)
        self.display = terminal.Display(self.tools)

    def register_tools(self) -> None:
        tools = TOOLS | coding.CODING_TOOLS | web.WEB_TOOLS | self.mcp_tools
        tools |= memory.build_memory_tools(self.memory_file)
        tools |= skills.build_skill_tools(self.skills)
        tools["read_file"] = coding.create_read_file_tool(self.needs_small_pages)
        tools["delegate"] = self.subagents.delegate
        catalog = toolbox.build_catalog(self.args.tools)
        policy = build_policy(self.args, [*tools, *catalog], self.mcp_tools)

        def wrap_tool(name: str, tool: Tool) -> Tool:
            return policy.wrap_tool(name, self.journal.watch_tool(name, tool))

        self.tools |= {name: wrap_tool(name, tool) for name, tool in tools.items()}
        toolbox.add_toolbox(self.tools, catalog, self.args.eager, wrap_tool)
        if self.args.small_models and "run_code" in policy.deny:
            note("denied", "--deny covers run_code, so the model uses native calls.")
        elif self.args.small_models:  # Its code calls the wrapped tools.
            code_tools = small_models.add_code_tool(self.tools, self.args.without)
            self.tools["run_code"] = wrap_tool("run_code", code_tools["run_code"])

    def needs_small_pages(self) -> bool:
        threshold_chars = compaction.choose_threshold(self.args.model, self.args)
        fits_two_large_pages = threshold_chars >= 2 * coding.LARGE_PAGE_SIZE_CHARS
        return self.args.small_models or not fits_two_large_pages

    def connect_model(self, spec: str) -> Model:
        def add_metering(model: Model) -> Model:
            return enforce_role_alternation(self.meter.count_requests(model))

        base_model = connect_with_options(spec, self.args)
        # Summaries and subagents are counted, but their text is not streamed.
        summarizer = compaction.connect_summarizer(base_model, self.args)
        self.summarizer = add_metering(summarizer)
        self.subagents.set_model(add_metering(base_model))

        model = add_metering(self.display.stream_replies(base_model))
        if self.args.small_models:
            model = small_models.add_techniques(model, self.tools, self.args.without)
        threshold_chars = compaction.choose_threshold(spec, self.args)
        model = compaction.add_compaction(model, self.summarizer, threshold_chars)
        model = permissions.wrap_with_pauses(model, self.args.pause)
        return loop_guard.add_cycle_detection(model)

    def build_run(self) -> Run:
        run = self.autosaver.wrap_run(parallel.run_in_parallel)
        if self.args.check:
            run = loop_guard.add_completion_check(run, self.args.check)
        return self.meter.report_turns(self.journal.wrap_run(run))

    def build_read(self) -> Read:
        commands = {
            "/diff": self.journal.format_session_diff,
            "/undo": self.journal.undo_turn,
            "/compact": self.compact_conversation,
            "/cost": self.meter.format_totals,
        }
        read = terminal.create_reader(["/save", "/load", *commands])
        read = add_commands(history.add_history_commands(read, self.messages), commands)

        check_prompt = loop_guard.build_check_prompt(self.args.check)
        # Code calls shell in a copy of the workspace, which has no .venv.
        venv_prompt = build_venv_prompt(is_absolute=self.args.small_models)
        prompts = [self.mcp_prompt, venv_prompt, check_prompt]
        instructions = [skills.build_instructions_message(self.skills)]
        instructions += [{"role": "system", "content": prompt} for prompt in prompts]
        read = memory.inject_memory_prompt(
            read, self.messages, self.memory_file, *instructions
        )
        return self.autosaver.wrap_read(read)

    def compact_conversation(self, argument: str) -> str:
        """replace the earlier messages with a summary"""
        threshold_chars = compaction.choose_threshold(self.args.model, self.args)
        return compaction.compact_now(self.messages, self.summarizer, threshold_chars)


def build_policy(
    args: argparse.Namespace, tool_names: list[str], server_tools: Tools
) -> permissions.Policy:
    """By default, only `delete`, `shell` and MCP tools ask for approval."""
    names = [*tool_names, "search_tools", "load_tool", "run_code"]
    self_approving_names = {"shell", *server_tools}
    policy = permissions.build_policy(
        args, names, {*names} - {"delete"}, self_approving_names
    )
    for restricted_names in policy.ask, policy.deny:
        if restricted_names & CODE_EQUIVALENT_TOOLS:
            restricted_names.add("run_code")
    return policy


def connect_with_options(spec: str, args: argparse.Namespace) -> Model:
    if args.small_models:
        return connect(spec, **small_models.build_model_options(spec, args.temperature))
    if args.temperature is not None:
        return connect(spec, temperature=args.temperature)
    return connect(spec)


LESSONS_WITH_FLAGS = [changes, history, permissions, loop_guard, compaction, memory]
LESSONS_WITH_FLAGS += [mcp_tools, toolbox, small_models]
PARSER = create_parser(__doc__, *(lesson.PARSER for lesson in LESSONS_WITH_FLAGS))
PARSER.add_argument(
    "--small-models",
    action=argparse.BooleanOptionalAction,
    help="have the model act by writing Python, with examples and file previews, "
    "instead of by native tool calls (default: off)",
)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    validate_without_flag(args)
    threshold_chars = compaction.choose_threshold(args.model, args)
    with (
        permissions.use_extended_approval(),
        compaction.limit_page_size(threshold_chars),
        ExitStack() as stack,
    ):
        assistant = Assistant(args, stack)
        assistant.register_tools()
        return main(
            assistant.messages,
            assistant.tools,
            connect=assistant.connect_model,
            show=hide_steps_for_human(assistant.display.show, args),
            read=assistant.build_read(),
            run=assistant.build_run(),
            argv=args,
        )


if __name__ == "__main__":
    sys.exit(run_lesson())
