"""Print an expression and its result as JSON: python calculator.py "3 + 7 * 2" """

import json
import operator
import re
import sys

OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}
PRECEDENCE = {"+": 3, "-": 1, "*": 2, "/": 2}


def evaluate(expression: str) -> float:
    values: list[float] = []
    waiting: list[str] = []

    def apply() -> None:
        right, left = values.pop(), values.pop()
        values.append(OPERATORS[waiting.pop()](left, right))

    if not re.fullmatch(r"\s*[\d.]+(\s*[-+*/]\s*[\d.]+)*\s*", expression):
        raise ValueError(f"not an expression: {expression!r}")
    for token in re.findall(r"[\d.]+|\S", expression):
        if token in OPERATORS:
            while waiting and PRECEDENCE[waiting[-1]] >= PRECEDENCE[token]:
                apply()
            waiting.append(token)
        else:
            values.append(float(token))
    while waiting:
        apply()
    return values[0]


if __name__ == "__main__":
    text = " ".join(sys.argv[1:])
    try:
        print(json.dumps({"expression": text, "result": evaluate(text)}))
    except (ValueError, ZeroDivisionError) as error:
        sys.exit(f"Error: {error}")
