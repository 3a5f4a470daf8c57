"""Check an exercise, with no key: python -m workshop.check N [--solution]

The notebook calls check_exercise() too, with the function from its own cell.
"""

import argparse
import pkgutil
import sys
import tempfile
import traceback
from pathlib import Path

import simple_agent
import tools
from simple_agent import Json, Tool, sanitize_output
from workshop import cases

EXERCISES = {  # number: (module, function name, test cases)
    1: ("loop", "run", cases.run_loop_cases),
    2: ("edit", "edit_file", cases.run_edit_cases),
    3: ("shorten", "shorten_history", cases.run_shorten_cases),
}


def load_solution(number: int) -> Tool:
    """Return the first function under this exercise's heading in solutions.md."""
    page = Path(__file__).with_name("solutions.md").read_text("utf-8")
    section = page.partition(f"\n## {number}. ")[2]
    code = section.partition("```python\n")[2].partition("```")[0]
    namespace: Json = vars(simple_agent) | vars(tools) | {"__name__": "solution"}
    exec(code, namespace)
    function: Tool = namespace[EXERCISES[number][1]]
    return function


def check_exercise(number: int, function: Tool | None = None) -> bool:
    """Test `function`, or else the exercise's file. Print the first failure's hint."""
    module_name, function_name, run_cases = EXERCISES[number]
    location = f"{function_name}()" if function else f"workshop/{module_name}.py"
    source_path = function.__code__.co_filename if function else location
    case_name = ""
    try:
        if function is None:
            function = pkgutil.resolve_name(f"workshop.{module_name}:{function_name}")
        with tempfile.TemporaryDirectory() as directory:
            workspace = Path(directory, "workspace").resolve()
            workspace.mkdir()
            with tools.CONTEXT.set(tools.ToolContext(workspace_copy=workspace)):
                for next_case_name in run_cases(function):
                    if case_name:
                        print(f"ok    {case_name}")
                    case_name = next_case_name
    except cases.CheckFailure as failure:
        hint = str(failure)
    except NotImplementedError:
        hint = f"Write your code in {location}, replacing `raise NotImplementedError`."
    except (Exception, KeyboardInterrupt) as error:  # Ctrl-C locates an infinite loop.
        hint = format_learner_error(error, source_path)
    else:
        print(f"ok    {case_name}\nExercise {number} passes.")
        return True
    print(sanitize_output(f"FAIL  {case_name or 'loading the file'}\nHint: {hint}"))
    return False


def format_learner_error(error: BaseException, source_path: str) -> str:
    """Return `error`, after the traceback's last line from `source_path`."""
    lines = [
        f"Line {frame.lineno}: {frame.line}\n"
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).match(source_path)
    ]
    return "".join(lines[-1:] + traceback.format_exception_only(error)).strip()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Check an exercise, with no key.")
    parser.add_argument("number", type=int, choices=EXERCISES, help="the exercise")
    parser.add_argument("--solution", action="store_true", help="check the solution")
    args = parser.parse_args()
    solution = load_solution(args.number) if args.solution else None
    sys.exit(0 if check_exercise(args.number, solution) else 1)
