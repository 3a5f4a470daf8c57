"""The agent with one tool and no system prompt, so that its JSON fits on a screen.

python -m workshop.dice --model M --wire "Roll a 20-sided die."
"""

import random
import sys

from simple_agent import main


def roll(sides: int) -> int:
    """Roll a die."""
    return random.randint(1, sides)


if __name__ == "__main__":
    sys.exit(main(messages=[], tools={"roll": roll}))
