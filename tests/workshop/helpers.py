"""What the workshop's tests share: the exercises' text, and a server process."""

import contextlib
import os
import re
import subprocess
import sys

from tests.conftest import ROOT, read_committed_file
from workshop.check import EXERCISES

HANDOUT = (ROOT / "workshop/README.md").read_text("utf-8")
BLANK = "raise NotImplementedError"
LOOP_ANSWER = """for step in range(max_steps):
        reply = model(messages, schemas)
        messages.append(reply); show(reply)
        if not reply["calls"]: return reply["content"]
        for c in reply["calls"]:
            try: text = str(tools[c["name"]](**c["arguments"]))
            except Exception as error: text = repr(error)
            result = {"id": c["id"], "name": c["name"]}
            messages.append({"role": "tool", "content": text, **result})
            show(messages[-1])
    raise RuntimeError("limit")"""
EDIT_ANSWER = """"Replace text."
    text = inside(path).read_bytes().decode()
    if text.count(old) != 1: raise ValueError("once")
    inside(path).write_bytes(text.replace(old, new).encode())
    return 'ok'"""
SHORTEN_ANSWER = """rest = messages[max(2, len(messages) - max_recent):]
    while rest and rest[0]["role"] == "tool": rest = rest[1:]
    return messages[:2] + rest"""
ANSWERS = {1: LOOP_ANSWER, 2: EDIT_ANSWER, 3: SHORTEN_ANSWER}


def read_exercise(number):
    return read_committed_file(f"workshop/{EXERCISES[number][0]}.py")


def load_function(number, source):
    """Execute an exercise's source, and return the function that is checked."""
    namespace = {"__name__": "exercise"}
    exec(source, namespace)
    return namespace[EXERCISES[number][1]]


def load_answer(number, answer):
    return load_function(number, read_exercise(number).replace(BLANK, answer))


def list_solutions(number):
    page = (ROOT / "workshop/solutions.md").read_text("utf-8")
    section = page.split(f"\n## {number}. ")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def paste_solution(source, number, solution):
    """Replace the exercise's function in `source`, as solutions.md says to."""
    before, _, rest = source.partition(f"def {EXERCISES[number][1]}(")
    return before + solution + rest.partition(BLANK)[2]


def copy_workspace(workspace):
    """Fill `workspace` with the files that the exercises use."""
    (workspace / "calculator").mkdir()
    calculator_paths = ["calculator/calculator.py", "calculator/test_calculator.py"]
    for path in "meeting.txt", *calculator_paths:
        (workspace / path).write_text(read_committed_file(f"workspace/{path}"), "utf-8")


def get_handout_section(title):
    return HANDOUT.split(f"\n## {title}\n")[1].split("\n## ")[0]


def get_transcript(title):
    return re.search(r"```text\n(.*?)```", get_handout_section(title), re.DOTALL)[1]


def list_typed_lines(title):
    """Return the first column of the section's "At model>, type" table."""
    return re.findall(r"(?m)^\| `(.*?)` \|", get_handout_section(title))


class ServerProcess(subprocess.Popen):
    """workshop.server on a free port. `log` is the output that has been read so far."""

    def __init__(self, *flags):
        super().__init__(
            [sys.executable, "-m", "workshop.server", "--port=0", *flags],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )
        self.log = ""

    def read_until(self, text):
        for line in self.stderr:
            self.log += line
            if text in line:
                return
        raise AssertionError(f"The server exited before {text!r}:\n{self.log}")

    def type_replies(self, *lines):
        self.stdin.writelines(f"{line}\n" for line in lines)
        self.stdin.flush()


@contextlib.contextmanager
def start_server(*flags):
    """Start a server, and set the variables that it prints."""
    with ServerProcess(*flags) as process:
        try:
            process.read_until("GEMINI_API_KEY")
            os.environ.update(re.findall(r'(\w+)="?([^"\s]+)', process.log))
            yield process
        finally:
            process.kill()
        process.log += process.stderr.read()
