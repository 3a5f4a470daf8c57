import pytest

import tools


@pytest.mark.parametrize("text", ["x" * 201, "漢字", "🙂"])
def test_long_or_non_ascii_text_is_rejected(text):
    with pytest.raises(ValueError, match="200 ASCII"):
        tools.ascii(text)
