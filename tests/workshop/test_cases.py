import pytest

from tests.workshop.helpers import ANSWERS, get_transcript, load_answer
from workshop.check import check_exercise


@pytest.mark.parametrize(
    ("number", "correct_code", "incorrect_code", "expected_hint"),
    [
        (1, "messages.append(reply); ", "", "Append each reply"),
        (1, "model(messages,", "model(messages[-1:],", "is stateless"),
        (1, "model(messages,", "model(messages[:1],", "is stateless"),
        (1, 'not reply["calls"]', 'reply["content"]', "first reply that has no calls"),
        (1, 'in reply["calls"]', 'in reply["calls"][:1]', "'call_4' has no result"),
        (1, 'in reply["calls"]', 'in reply["calls"][::-1]', "in order"),
        (1, "messages, schemas)", "messages, tools)", "Pass the tools' schemas"),
        (1, "text = str(", "text = (", "use str()"),
        (1, '"id": c["id"], ', "", "has no id"),
        (1, '"id": c["id"]', '"id": "1"', "matches no call"),
        (1, ', "name": c["name"]', "", "Copy the name"),
        (1, "except Exception", "except KeyError", "Catch the tool's exception"),
        (1, "except Exception", "except ArithmeticError", "Models invent tools"),
        (1, "for step in range(max_steps)", "while True", "max_steps times"),
        (1, 'raise RuntimeError("limit")', "", "raise RuntimeError"),
        (1, "; show(reply)", "; shwo(reply)", "NameError"),
        (2, '"Replace text."', "", "docstring"),
        (2, "text.count(old) != 1", "old not in text", "occurs once"),
        (2, "inside(path)", "(inside('.') / path)", "from inside(path)"),
        (2, "return 'ok'", "", "Return a short message"),
        (3, "while rest", "if rest", "Skip every leading result"),
        (3, "messages[:2] + ", "", "first two"),
        (3, "max(2, len(messages) - max_recent)", "-max_recent", "there twice"),
        (3, '== "tool"', '!= "user"', "would fit"),
        (3, "- max_recent)", "- max_recent - 4)", "Move the cut later"),
        (3, "return messages", "messages", "Return a list"),
        (3, "return ", "del messages[2:]; return ", "do not change `messages`"),
    ],
)
def test_typical_mistake_gets_its_hint(
    number, correct_code, incorrect_code, expected_hint, capsys
):
    assert correct_code in ANSWERS[number]
    answer = ANSWERS[number].replace(correct_code, incorrect_code)
    assert not check_exercise(number, load_answer(number, answer))
    assert expected_hint in capsys.readouterr().out


def test_edit_in_text_mode_passes():
    answer = ANSWERS[2].replace("read_bytes().decode()", "read_text()")
    assert check_exercise(2, load_answer(2, answer))


def test_handout_shows_the_real_output(capsys):
    answer = ANSWERS[1].replace("except Exception", "except KeyError")
    check_exercise(1, load_answer(1, answer))
    assert capsys.readouterr().out == get_transcript("1. Write the loop")
