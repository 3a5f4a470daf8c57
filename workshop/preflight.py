"""Run this the day before, with a network: python -m workshop.preflight [--model M]

It imports the agent only after checking Python's version and the packages.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator

PACKAGE_NAMES = ["openai", "google.genai", "dotenv", "pyfiglet", "bs4", "chardet"]
PACKAGE_NAMES += ["prompt_toolkit", "pytest"]


def run_checks(model_flag: str | None) -> Iterator[str]:
    """Yield a line for each check. The first failure raises, with its remedy."""
    version = sys.version.split()[0]
    if sys.hexversion < 0x030F0000:
        raise ValueError(f"Python {version} is too old. `uv run` fetches a newer one.")
    yield f"ok    Python {version}"

    for name in PACKAGE_NAMES:
        try:
            importlib.import_module(name)
        except ImportError as error:
            remedy = "Use `uv run`, or run: pip install -e ."
            raise ValueError(f"{error}. {remedy}") from None
    yield "ok    The packages are installed"
    if all(map(importlib.util.find_spec, ["notebook", "ipykernel"])):
        yield "ok    Jupyter is installed"
    else:
        yield "skip  Jupyter. For the notebook, rerun with `uv run --extra notebook`"

    from simple_agent import configure_process

    args = configure_process([f"--model={model_flag or ''}"])
    yield from check_workspace()
    yield from check_model(args.model, model_flag)


def check_workspace() -> Iterator[str]:
    import sandbox
    from tools import get_workspace

    workspace = get_workspace()
    tempfile.TemporaryFile(dir=workspace).close()
    if not (workspace / "calculator/calculator.py").is_file():
        raise ValueError(
            f"{workspace} has no calculator. Work in the repository's directory, "
            "unset AGENT_WORKSPACE, and run: git restore workspace"
        )
    yield f"ok    Workspace {workspace}"

    if sandbox.is_available():  # On macOS and Windows, the first call builds it.
        yield "ok    Scripts run in a sandbox"
    else:
        yield "skip  There is no sandbox here, so each script will need approval"


def explain_model_choice() -> str:
    from simple_agent import DOTENV_VARIABLES, HOSTED_PROVIDERS, get_key_variable

    for name in "AGENT_MODEL", *map(get_key_variable, HOSTED_PROVIDERS):
        if os.getenv(name, "").strip():
            source = ".env" if name in DOTENV_VARIABLES else "the shell"
            return f"{name} is set in {source}"
    return "no key is set"


def check_model(spec: str, model_flag: str | None) -> Iterator[str]:
    from simple_agent import connect, run

    model = connect(spec)
    reason = "of --model" if model_flag else explain_model_choice()
    yield f"ok    Model {spec}, because {reason}"
    if spec == "human":
        yield "skip  A real model. To download one, rerun with --model local"
        return

    def get_room_number() -> str:
        """Look up the workshop's room number."""
        return "417"

    messages = [{"role": "user", "content": "Call get_room_number, and report it."}]
    run(messages, model, {"get_room_number": get_room_number}, max_steps=4)
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if "417" not in results:
        raise ValueError("The model called no tool. Give --model one that can.")
    yield "ok    The model called a tool, and answered"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Check that this machine is ready.")
    parser.add_argument("--model", help="the workshop's model; `local` downloads it")
    try:
        for line in run_checks(parser.parse_args(argv).model):
            print(line, flush=True)
    except (ValueError, RuntimeError, OSError) as error:
        text = str(error)
        if isinstance(error, OSError):
            text += ". Work in a directory that you can write to."
        lines = [
            line if line.isprintable() else repr(line) for line in text.split("\n")
        ]
        print("FAIL  " + "\n      ".join(lines))
        return 1
    print("Ready.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
