"""bench/timing.py. Each scenario runs once at a tiny size, and no time is checked."""

import sys

import pytest

from bench import timing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")


@pytest.fixture
def run_scenario(capsys):
    """Return the printed table, as a dict from each row's label to its other cells."""

    def run_scenario(*argv):
        timing.main([*argv, "--runs=1"])
        header, _, *lines = capsys.readouterr().out.splitlines()
        rows = [line[2:-2].split(" | ") for line in (header, *lines)]
        return {label: cells for label, *cells in rows}

    return run_scenario


def test_table_has_medians_and_empty_cells(capsys):
    samples = [("a", "x", 1), ("a", "x", 90), ("a", "x", 2), ("b", "y", 1234.4)]
    timing.print_table("title", samples)
    assert capsys.readouterr().out.splitlines() == [
        "| title | x | y |",
        "|---|---|---|",
        "| a | 2.0 |  |",
        "| b |  | 1,234 |",
    ]


def test_tools_scenario_prints_its_rows(run_scenario, monkeypatch, landlock):
    pytest.importorskip("rich")
    pytest.importorskip("wasmtime")
    monkeypatch.setattr(timing, "SCRIPT_FILE_COUNTS", [2])
    monkeypatch.setattr(timing, "LISTED_FILE_COUNT", 3)
    monkeypatch.setattr(timing, "PAGE_SIZE_BYTES", 500)
    monkeypatch.setattr(timing, "MARKDOWN_LINE_COUNT", 20)
    table = run_scenario("tools")
    assert table.pop("tools") == [
        "Linux sandbox, ms",
        "WebAssembly, ms",
        "In process, ms",
    ]
    assert list(table) == [
        "A script among 2 files, first run",
        "A script among 2 files, later run",
        "code_action, 0 calls",
        "code_action, 100 calls",
        "list_files, 3 files",
        "curl, 500 bytes of HTML",
        "Streamed Markdown, 20 lines",
    ]


def test_workspace_scenario_prints_its_rows(run_scenario):
    table = run_scenario("workspace", "--files", "2", "3")
    assert table.pop("workspace") == ["2 files, ms", "3 files, ms"]
    assert list(table) == [
        "search, literal",
        "search, regex",
        "shell, first call",
        "shell, later call",
        "shell, later call with --yes",
        "shell, creating a file",
        "edit_file",
        "/undo of edit_file",
        "/undo of shell",
        "retrieval index",
    ]
    assert all(all(cells) for cells in table.values())


def test_model_scenario_prints_its_row(run_scenario, server):
    server.script = ["OK", "OK"]
    table = run_scenario("model", "--model=chat:test")
    assert list(table) == ["model", "chat:test"]
    assert [bool(cell) for cell in table["chat:test"]] == [True] * 3
    assert len(server.requests) == 2


@pytest.mark.parametrize("count", ["0", "-1", "many"])
def test_invalid_count_is_rejected(count, capsys):
    with pytest.raises(SystemExit):
        timing.main(["workspace", f"--runs={count}"])
    assert "is not a positive integer" in capsys.readouterr().err
