import pytest

from lessons.helpers.context_overflow import warn_of_overflow
from lessons.helpers.messages import build_reply


@pytest.mark.parametrize(
    ("token_counts", "is_warned"),
    [([900, 950], False), ([900, 890], True), ([2, 900], True), ([0, 0], False)],
)
def test_token_count_below_the_lower_bound_is_a_warning(
    capsys, token_counts, is_warned
):
    replies = [
        build_reply("ok") | {"usage": {"prompt_tokens": n}} for n in token_counts
    ]
    model = warn_of_overflow(lambda messages, schemas: replies.pop(0))
    messages = [{"role": "user", "content": "one two three"}]
    messages += [model(messages, []), {"role": "user", "content": "four"}]
    model(messages, [])
    assert ("OLLAMA_CONTEXT_LENGTH" in capsys.readouterr().err) == is_warned
