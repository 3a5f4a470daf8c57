"""Scripted models and responses that the tests of simple_agent.py share."""

import copy

from simple_agent import connect, dispatch, run
from tests.fake_provider import HttpResponse
from tools import TOOLS

ASCII_CALL = ("ascii", {"text": "hi"})
ASCII_BANNER_ROW = "| |__ (_)"
PER_MINUTE_QUOTA_ID = "GenerateRequestsPerMinutePerProjectPerModel"
PER_DAY_QUOTA_ID = "GenerateRequestsPerDayPerProjectPerModel-FreeTier"


class ScriptedModel:
    """A model whose replies are each text, or a list of (name, arguments)."""

    def __init__(self, *replies):
        self.replies = list(replies)
        self.sent_messages = []
        self.sent_schemas = []

    def __call__(self, messages, schemas):
        self.sent_messages.append(copy.deepcopy(messages))
        self.sent_schemas.append(schemas)
        reply = self.replies.pop(0)
        if isinstance(reply, str):
            return {"role": "assistant", "content": reply, "calls": []}
        calls = [
            {"id": f"{len(messages)}-{index}", "name": name, "arguments": arguments}
            for index, (name, arguments) in enumerate(reply)
        ]
        return {"role": "assistant", "content": "", "calls": calls}


def start_conversation(text="hi"):
    return [{"role": "user", "content": text}]


def run_conversation(spec, tools=TOOLS):
    """Run one turn with the model `spec`, and return the messages."""
    messages = [{"role": "system", "content": "Be brief."}, *start_conversation()]
    run(messages, connect(spec), tools)
    return messages


def dispatch_to(tool, /, **arguments):
    return dispatch({"name": "tool", "arguments": arguments}, {"tool": tool})


def get_contents(messages):
    return [message["content"] for message in messages]


def get_results(messages):
    return [message for message in messages if message["role"] == "tool"]


def get_dummy_key(spec):
    return f"dummy-{spec.partition(':')[0]}-key"


def raise_keyboard_interrupt():
    raise KeyboardInterrupt


def build_quota_error(retry_delay, quota_id=PER_MINUTE_QUOTA_ID):
    """Build Gemini's HTTP 429 response."""
    details = [{"violations": [{"quotaId": quota_id}]}, {"retryDelay": retry_delay}]
    error = {"code": 429, "message": "You exceeded your quota.", "details": details}
    return HttpResponse(429, {"error": error})


def build_message_item(text, phase=None):
    """Build an output item of the Responses API."""
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"type": "message", "role": "assistant", "content": [part]}
    return item | {"phase": phase} if phase else item


def build_openai_response(*items):
    return HttpResponse(200, {"status": "completed", "output": list(items)})


def build_refusal_response(text):
    """Build a refusal that is valid in both Responses and Chat Completions."""
    part = {"type": "refusal", "refusal": text}
    item = {"type": "message", "role": "assistant", "content": [part]}
    choice = {
        "finish_reason": "stop",
        "message": {"role": "assistant", "refusal": text},
    }
    return HttpResponse(
        200, {"status": "completed", "output": [item], "choices": [choice]}
    )
