import importlib

import pytest

from lessons.helpers.startup import (
    create_parser,
    exit_on_setup_error,
    require_lessons_extra,
)
from simple_agent import configure_process


def test_help_has_the_first_paragraph_and_the_parents_flags(capsys):
    parent = create_parser(None)
    parent.add_argument("--language")
    with pytest.raises(SystemExit):
        configure_process(["--help"], create_parser("Summary.\n\nDetails.", parent))
    help_text = capsys.readouterr().out
    assert "Summary." in help_text and "Details." not in help_text
    assert "--language" in help_text and "--model" in help_text


@pytest.mark.parametrize(
    ("error", "status", "expected"),
    [
        (ValueError("invalid flag"), 2, "invalid flag"),
        (OSError("missing file"), 2, "missing file"),
        (RuntimeError("server exited"), 2, "server exited"),
        (KeyboardInterrupt(), 130, "Interrupted"),
    ],
)
def test_setup_error_exits_with_one_line(capsys, error, status, expected):
    with pytest.raises(SystemExit) as exc_info, exit_on_setup_error():
        raise error
    assert exc_info.value.code == status
    assert capsys.readouterr().err == f"   stopped | {expected}\n"


def test_programming_error_propagates():
    with pytest.raises(KeyError), exit_on_setup_error():
        raise KeyError("content")


def test_decorated_function_returns_its_exit_status():
    assert exit_on_setup_error()(lambda: 1)() == 1


def test_missing_library_is_reported_with_the_install_command(capsys):
    with pytest.raises(SystemExit) as exc_info, require_lessons_extra():
        importlib.import_module("missing_library")
    stderr = capsys.readouterr().err
    assert exc_info.value.code == 2
    assert "missing_library" in stderr and "--extra lessons" in stderr
