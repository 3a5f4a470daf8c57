"""A client that disconnects does not consume the reply that is typed next."""

import http.client
import json
import os
import socket
from urllib.parse import urlsplit

from tests.conftest import wait_until
from tests.workshop.helpers import start_server
from workshop.disconnect import is_disconnected


def send_request(base_url, text):
    connection = http.client.HTTPConnection(urlsplit(base_url).netloc, timeout=60)
    body = {"messages": [{"role": "user", "content": text}]}
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    return connection


def read_answer(connection):
    return json.load(connection.getresponse())["choices"][0]["message"]["content"]


def test_closed_socket_is_detected():
    client_socket, server_socket = socket.socketpair()
    with server_socket:
        with client_socket:
            assert not is_disconnected(server_socket)
        wait_until(lambda: is_disconnected(server_socket))


def test_terminal_prompt_is_cancelled(spawn_terminal):
    terminal = spawn_terminal("-m", "workshop.server", "--port=0")
    terminal.expect(r"(?s)not a language model.*?CHAT_BASE_URL=(\S+)\r", timeout=60)
    base_url = terminal.match[1].decode()
    first_connection = send_request(base_url, "first")
    terminal.expect("model>")
    first_connection.close()
    terminal.expect("The agent disconnected")

    second_connection = send_request(base_url, "second")
    terminal.expect("(?s)second.*model>")
    terminal.sendline("Hello")
    assert read_answer(second_connection) == "Hello"
    terminal.sendintr()
    assert b"Traceback" not in terminal.read() and terminal.wait() == 0


def test_piped_reply_goes_to_the_next_connected_client():
    with start_server() as process:
        base_url = os.environ["CHAT_BASE_URL"]
        first_connection = send_request(base_url, "first")
        process.read_until("your turn")
        send_request(base_url, "abandoned in the queue").close()
        first_connection.close()
        last_connection = send_request(base_url, "last")
        process.type_replies("Hello", "Again")
        assert read_answer(last_connection) == "Hello"
        assert read_answer(send_request(base_url, "more")) == "Again"
    assert process.log.count("The agent disconnected") == 2
    assert "abandoned" not in process.log
