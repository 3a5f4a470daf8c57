"""Parallel tool calls: read-only calls cannot conflict, so they run concurrently.

    python -m lessons.parallel "Ping example.com, example.org and example.net"

    read, read, write, read   ->   (read, read), write, (read)

The loop executes a reply's calls with `map`. This lesson passes it map_in_parallel()
instead. Writes stay in order, and results are returned in the order of the calls.
"""

import contextvars
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from lessons.helpers.messages import READ_ONLY_TOOL_NAMES, build_conversation
from lessons.helpers.startup import create_parser, exit_on_setup_error
from simple_agent import Json, Message, configure_process, main, run
from tools import CONTEXT, is_auto_approved

Execute = Callable[[Json], Message]  # from a call to its result

PROMPT = "Ask for all the reads that you need in one reply."
MAX_WORKERS = 8


def map_in_parallel(execute: Execute, calls: list[Json]) -> Iterator[Message]:
    """Yield each call's result, in order. Adjacent read-only calls run concurrently."""
    for is_read_only_group, group in itertools.groupby(calls, is_read_only):
        if is_read_only_group:
            yield from map_in_threads(execute, list(group))
        else:
            yield from map(execute, group)


def is_read_only(call: Json) -> bool:
    return call["name"] in READ_ONLY_TOOL_NAMES


def map_in_threads(execute: Execute, calls: list[Json]) -> Iterator[Message]:
    pool = ThreadPoolExecutor(MAX_WORKERS)
    try:
        futures = [
            pool.submit(create_worker_context().run, execute, call) for call in calls
        ]
        for call, future in zip(calls, futures, strict=True):
            try:
                result = future.result()
            except ApprovalRequired:  # Repeat the call in this thread, which can ask.
                result = execute(call)
            yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # After Ctrl-C, do not wait.


def create_worker_context() -> contextvars.Context:
    """Copy the caller's context, which a thread does not inherit, for one worker."""
    if is_auto_approved():
        return contextvars.copy_context()
    with CONTEXT.set(replace(CONTEXT.get(), approval_handler=defer_approval)):
        return contextvars.copy_context()


def defer_approval(question: str) -> None:
    """Keep workers from prompting, since they would compete for one terminal."""
    raise ApprovalRequired


class ApprovalRequired(BaseException):
    """It is not an Exception, so dispatch() does not convert it to a result."""


run_in_parallel = functools.partial(run, map_calls=map_in_parallel)

PARSER = create_parser(__doc__)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    return main(build_conversation(PROMPT), run=run_in_parallel, argv=args)


if __name__ == "__main__":
    sys.exit(run_lesson())
