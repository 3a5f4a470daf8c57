"""For server.py: detect that a client has closed its connection."""

import contextlib
import select
import socket
import threading
from collections.abc import Iterator

from prompt_toolkit.application import Application, get_app_or_none

POLL_INTERVAL_SECONDS = 0.1


def is_disconnected(connection: socket.socket) -> bool:
    """A socket that the peer has closed is readable, and has no data."""
    readable_sockets, _, _ = select.select([connection], [], [], 0)
    try:
        return bool(readable_sockets) and not connection.recv(1, socket.MSG_PEEK)
    except ConnectionError:
        return True


@contextlib.contextmanager
def cancel_prompt_on_disconnect(connection: socket.socket) -> Iterator[None]:
    """Make a terminal prompt raise ConnectionAbortedError once the client has gone."""
    finished = threading.Event()

    def cancel_prompt(prompt: Application[str]) -> None:
        if prompt.is_running and not prompt.is_done:
            prompt.exit(exception=ConnectionAbortedError)

    def poll_connection() -> None:
        while not finished.wait(POLL_INTERVAL_SECONDS):
            prompt = get_app_or_none()
            if prompt and (loop := prompt.loop) and is_disconnected(connection):
                loop.call_soon_threadsafe(cancel_prompt, prompt)

    thread = threading.Thread(target=poll_connection)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
