import random

from tests.workshop.helpers import list_solutions, load_function
from workshop.cases import build_divide_reply, create_scripted_model, divide, run
from workshop.validation import validate_tool_results


def test_solution_keeps_any_history_valid_and_within_the_limit():
    shorten_history = load_function(3, list_solutions(3)[0])
    generator = random.Random(0)
    for _ in range(20):
        call_counts = generator.choices(range(1, 5), k=generator.randrange(6))
        replies = [build_divide_reply(*range(count)) for count in call_counts]
        replies.append({"role": "assistant", "content": "Done"})
        history = [{"role": "user", "content": "Go"}]
        run(history, create_scripted_model(replies), {"divide": divide})
        history.insert(0, {"role": "system", "content": "Be brief."})
        for max_recent in range(len(history)):
            shortened = shorten_history(history, max_recent)
            validate_tool_results(shortened)
            assert shortened[:2] == history[:2] and len(shortened) <= 2 + max_recent
