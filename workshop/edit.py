"""Exercise 2: write a tool.

`edit_file` replaces one piece of a file, so the model need not rewrite all of it. The
model sees only the tool's name, its parameters, its docstring and its result.
"""

import sys

from simple_agent import main
from tools import TOOLS, inside, load, save


def edit_file(path: str, old: str, new: str) -> str:
    # First write a docstring, which tells the model what the tool does.
    # inside(path) returns a Path, or raises if that is outside the workspace.
    # load(file) returns the text and its encoding, and save(file, text) writes it back.
    # Replace `old` with `new` if it occurs exactly once. If not, raise ValueError.
    # Return a short message that says what happened.
    raise NotImplementedError


if __name__ == "__main__":
    sys.exit(main(tools=TOOLS | {"edit_file": edit_file}))
