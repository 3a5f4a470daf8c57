"""Run an agent on one eval task, in a new workspace, and count what it costs."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from lessons.helpers.eval_tasks import Outcome, Task, find_failures
from lessons.helpers.messages import Tools, count_tokens
from lessons.helpers.workspace_paths import use_workspace
from simple_agent import (
    Json,
    Message,
    Model,
    ModelError,
    StepLimitError,
    Tool,
    format_request_error,
)
from tools import CONTEXT, ToolContext, write_atomically

MAX_TASK_TOKENS = 40_000  # Time is not limited, so a slow machine changes no score.
LOOPBACK_HOST = "127.0.0.1"


@dataclass
class Meter:
    """Counts one task's requests and tokens, and enforces its token budget."""

    max_tokens: int = MAX_TASK_TOKENS
    request_count: int = 0
    token_count: int = 0
    last_error: Exception | None = None  # Set if the latest request raised.
    messages: list[Message] = field(default_factory=list)  # the latest conversation

    @contextmanager
    def measure_request(self) -> Iterator[None]:
        self.last_error = None
        try:
            if self.token_count >= self.max_tokens:
                raise ModelError(f"Token limit ({self.max_tokens}) reached.")
            self.request_count += 1
            yield
        except Exception as error:
            self.last_error = error
            raise

    def wrap_model(self, model: Model) -> Model:
        """Apply this before any other wrapper, so that a retry is counted too."""

        def ask_with_meter(messages: list[Message], schemas: list[Json]) -> Message:
            self.messages = list(messages)
            with self.measure_request():
                reply = model(messages, schemas)
            self.messages.append(reply)
            self.token_count += sum(count_tokens(reply))
            return reply

        return ask_with_meter


Agent = Callable[[Task, Tools, Meter], str]  # It returns its answer to task.prompt.


def evaluate_task(task: Task, agent: Agent, tools: Tools, meter: Meter) -> list[str]:
    """Return the reasons why `agent` failed `task`. The list is empty if it is solved.

    A failed request says nothing about the agent, so it raises ModelError instead.
    """
    outer_context = CONTEXT.get()
    context = ToolContext(outer_context.approval_handler, outer_context.protected_paths)
    with (
        create_directory(task.files) as workspace,
        serve_pages(task.pages) as site_url,
        use_workspace(workspace),
        CONTEXT.set(context),
    ):
        prompt = task.prompt.replace("{site}", site_url)
        task = task.model_copy(update={"prompt": prompt})
        outcome = Outcome(answer="", tool_results={})
        tools = {
            name: wrap_tool(name, tool, site_url, outcome)
            for name, tool in tools.items()
        }
        try:
            outcome.answer = agent(task, tools, meter)
        except (StepLimitError, ModelError) as error:
            raise_unless_agent_error(meter.last_error or error.__cause__ or error)
            return [str(meter.last_error or error)]

        if meter.last_error:  # The agent caught it, and answered anyway.
            raise_unless_agent_error(meter.last_error)
        return list(find_failures(task, outcome))


def raise_unless_agent_error(error: Any) -> None:
    """An agent is responsible for reaching a limit, and for an unusable reply."""
    is_context_full = getattr(error, "type", None) == "exceed_context_size_error"
    if not is_context_full and not isinstance(error, StepLimitError | ModelError):
        raise ModelError(format_request_error(error)) from error


def wrap_tool(name: str, tool: Tool, site_url: str, outcome: Outcome) -> Tool:
    """Wrap `tool` to record its results, and to approve the task's own destinations."""
    if isinstance(tool, partial):  # Its bound arguments must stay out of the schema.
        function = wrap_tool(name, tool.func, site_url, outcome)
        return partial(function, *tool.args, **tool.keywords)

    @wraps(tool)
    def call_and_record(*args: Any, **kwargs: Any) -> Any:
        results = outcome.tool_results.setdefault(name, [])
        context = CONTEXT.get()
        if is_task_destination(name, args, kwargs, site_url):
            context = replace(context, approval_handler=lambda question: None)
        with CONTEXT.set(context):
            result = tool(*args, **kwargs)
        results.append(str(result))
        return result

    return call_and_record


def is_task_destination(
    tool_name: str, args: tuple[Any, ...], kwargs: Json, site_url: str
) -> bool:
    """Return whether the call fetches the task's site, or pings the loopback host."""
    if tool_name == "curl":
        url = args[0] if args else kwargs.get("url")
        return f"{url}/".startswith(f"{site_url}/")
    host = args[0] if args else kwargs.get("host")
    return tool_name == "ping" and host == LOOPBACK_HOST


@contextmanager
def create_directory(text_by_path: dict[str, str]) -> Iterator[Path]:
    """Yield a temporary directory that holds these files."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        for path, text in text_by_path.items():
            write_atomically(Path(directory, path), text.encode())
        yield Path(directory).resolve()


class QuietRequestHandler(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def serve_pages(text_by_path: dict[str, str]) -> Iterator[str]:
    """Serve these files on a loopback port, and yield the server's URL."""
    with create_directory(text_by_path) as directory:
        handler = partial(QuietRequestHandler, directory=directory)
        with ThreadingHTTPServer((LOOPBACK_HOST, 0), handler) as server:
            serve = partial(server.serve_forever, poll_interval=0.01)
            threading.Thread(target=serve, daemon=True).start()
            try:
                yield f"http://{LOOPBACK_HOST}:{server.server_port}"
            finally:
                server.shutdown()
