"""A loopback API server, so that any agent runs with no key of its own.

    python -m workshop.server                  # You type each reply.
    python -m workshop.server --model local    # A real model replies.

It serves Chat Completions, OpenAI's Responses API and Gemini's API, whichever API the
model behind it uses. Like a provider, it rejects calls and results that do not pair up.
"""

import argparse
import contextlib
import json
import sys
import textwrap
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import simple_agent
from simple_agent import Json, Message, Model, ModelError, ask_human, note
from workshop.disconnect import cancel_prompt_on_disconnect, is_disconnected
from workshop.formats import find_api
from workshop.validation import InvalidRequestError, validate_tool_results

MAX_REQUEST_BYTES = 10_000_000
HUMAN_GREETING = (
    "This is not a language model: you type every reply here. /quit stops it."
)
INSTRUCTIONS = "In a second terminal, paste these lines, and then start an agent there."


class ModelServer(HTTPServer):
    spec: str  # Every response names this, whatever model the request names.
    model: Model
    unsent_reply: Message | None = None  # It was typed after its client disconnected.
    allow_reuse_address = sys.platform != "win32"  # There, it would share a busy port.


class RequestHandler(BaseHTTPRequestHandler):
    server: ModelServer
    timeout = 30  # seconds that a client may take to send its request

    def do_POST(self) -> None:
        path = self.path.partition("?")[0]
        print(file=sys.stderr)
        note("request", f"POST {path}")
        try:
            body = self.read_body()
            api = find_api(path)
            messages, schemas = api.parse_request(body)
            validate_tool_results(messages, api.id_field)
            reply = self.ask_model(messages, schemas)
            self.send_json(200, api.build_response(reply, self.server.spec))
        except EOFError:  # Ctrl-D at model>
            sys.exit()
        except ConnectionError:
            note("closed", "The agent disconnected. Waiting for the next request.")
        except ModelError as error:
            self.send_error_json("error", str(error))
        except InvalidRequestError as error:
            self.send_error_json("rejected", str(error))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            self.send_error_json("rejected", f"The request is malformed: {error!r}")

    def read_body(self) -> Any:
        size_bytes = int(self.headers["content-length"])
        if not 0 <= size_bytes <= MAX_REQUEST_BYTES:
            raise InvalidRequestError(f"The body exceeds {MAX_REQUEST_BYTES} bytes.")
        body = json.loads(self.rfile.read(size_bytes))
        if "origin" in self.headers:  # A web page could send one through your browser.
            raise InvalidRequestError("This server accepts no request from a web page.")
        if body.get("stream"):
            raise InvalidRequestError("This server does not stream.")
        return body

    def ask_model(self, messages: list[Message], schemas: list[Json]) -> Message:
        if not messages:
            raise InvalidRequestError("The request has no messages.")
        self.require_connection()  # The request may have waited behind another.
        if self.server.model is ask_human:
            reply = self.read_typed_reply(list(map(label_with_ids, messages)), schemas)
            return assign_call_ids(reply, messages)
        show_preview(messages[-1])
        reply = simple_agent.ask(self.server.model, messages, schemas)
        show_preview(reply)
        self.require_connection()
        return reply

    def read_typed_reply(self, messages: list[Message], schemas: list[Json]) -> Message:
        """Show the request and read a reply. No reply is lost to a closed client."""
        if reply := self.server.unsent_reply:
            simple_agent.show_request(messages, schemas)
            note("model", simple_agent.format_message(reply))
        else:
            with cancel_prompt_on_disconnect(self.connection):
                reply = ask_human(messages, schemas)
        self.server.unsent_reply = reply  # A read from a pipe cannot be cancelled.
        self.require_connection()
        self.server.unsent_reply = None
        return reply

    def require_connection(self) -> None:
        if is_disconnected(self.connection):
            raise ConnectionAbortedError

    def send_error_json(self, label: str, message: str) -> None:
        """Use status 400, which no SDK retries: the model's SDK has already retried."""
        note(label, textwrap.fill(message, simple_agent.TEXT_WIDTH))
        with contextlib.suppress(ConnectionError):
            self.send_json(400, {"error": {"code": 400, "message": message}})

    def send_json(self, status: int, body: Json) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def assign_call_ids(reply: Message, messages: list[Message]) -> Message:
    """Number a typed reply's calls after the earlier ones, so the ids are readable."""
    call_count = sum(len(message.get("calls", [])) for message in messages)
    for number, call in enumerate(reply["calls"], start=call_count + 1):
        call["id"] = f"call_{number}"
    return reply


def label_with_ids(message: Message) -> Message:
    """Return a copy to display, in which each call and result begins with its id."""
    prefix = f"[{message['id']}] " if message["role"] == "tool" else ""
    lines = [prefix + message["content"]]
    for call in message.get("calls", []):
        lines.append(f"[{call['id']}] {simple_agent.format_call(call)}")
    return {"role": message["role"], "content": "\n".join(lines)}


def show_preview(message: Message) -> None:
    max_chars = simple_agent.MAX_MESSAGE_PREVIEW_CHARS
    text = simple_agent.format_message(label_with_ids(message), max_chars)
    note(message["role"], text)


def format_exports(port: int) -> str:
    """Return the commands that point an agent here. An SDK needs a key: any will do."""
    address = f"http://127.0.0.1:{port}"
    variables = {
        "AGENT_MODEL": "chat:workshop",
        "CHAT_BASE_URL": f"{address}/v1",
        "CHAT_API_KEY": "none",
        "OPENAI_BASE_URL": f"{address}/v1",
        "OPENAI_API_KEY": "none",
        "GOOGLE_GEMINI_BASE_URL": address,
        "GEMINI_API_KEY": "none",
    }
    template = '$env:{}="{}"' if sys.platform == "win32" else "export {}={}"
    return "\n".join(template.format(*variable) for variable in variables.items())


def reject_request_loop(spec: str, port: int) -> None:
    """The exported variables would make this server its own provider."""
    if spec.partition(":")[0] in simple_agent.PROVIDERS:
        base_url = simple_agent.resolve_model_config(spec).base_url
        if base_url.host in simple_agent.LOCAL_HOSTS and base_url.port == port:
            raise ValueError(f"{base_url} is this server. Start it in a new terminal.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a model on three APIs.")
    parser.add_argument("--model", default="human", help="such as local, or gemini")
    parser.add_argument("--port", type=int, default=8765, help="0 picks a free one")
    args = parser.parse_args()
    try:
        server = ModelServer(("127.0.0.1", args.port), RequestHandler)
    except (OSError, OverflowError) as error:
        sys.exit(
            f"Port {args.port} cannot be used: {error}. Choose another with --port."
        )
    try:
        simple_agent.configure_process([f"--model={args.model}"])
        reject_request_loop(args.model, server.server_port)
        server.spec, server.model = args.model, simple_agent.connect(args.model)
    except (ValueError, OSError, KeyboardInterrupt) as error:
        sys.exit(simple_agent.report_error(error, simple_agent.EXIT_USAGE))

    greeting = f"The model {args.model} replies here. Ctrl-C stops it."
    print(HUMAN_GREETING if args.model == "human" else greeting, file=sys.stderr)
    print(f"{INSTRUCTIONS}\n\n{format_exports(server.server_port)}", file=sys.stderr)
    with server, contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()


if __name__ == "__main__":
    main()
