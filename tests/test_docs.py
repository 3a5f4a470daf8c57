"""The docs agree with the source: their examples run, and their links resolve."""

import inspect
import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest

import simple_agent
import tools
from tests.conftest import ROOT, parse_wire_log, read_committed_file, run_interpreter
from tests.fake_provider import build_call_reply
from tests.test_five_files import FIVE_FILES, SOURCE_DIRECTORIES
from workshop.dice import roll

README = (ROOT / "README.md").read_text("utf-8")
REFERENCE = (ROOT / "docs/reference.md").read_text("utf-8")
CHANGELOG = (ROOT / "CHANGELOG.md").read_text("utf-8")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PAGE_PATHS = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "lessons/README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("workshop/*.md")),
]
LINK_PATTERN = re.compile(
    r"\]\((?!https?:)(?P<path>[^)#]*)#?(?P<anchor>[^)]*)\)(?P<dagger>†?)"
)


def extract_code_blocks(language, markdown):
    return re.findall(rf"```{language}\n(.*?)```", markdown, re.DOTALL)


def remove_code_blocks(markdown):
    return re.sub(r"(?s)```.*?```", "", markdown)


def extract_column(markdown, header):
    """Return the cells below `header`, from each table that has such a column."""
    cells = []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", markdown):
        headers, _, *rows = [
            [cell.strip() for cell in line.split("|")] for line in table.splitlines()
        ]
        if header in headers:
            cells += [row[headers.index(header)] for row in rows]
    assert cells, f"no table has the column {header!r}"
    return cells


def extract_names(cells):
    """Return the dotted name at the start of each code span in `cells`."""
    return re.findall(r"`([\w.]+)[^`]*`", " ".join(cells))


def list_anchors(page_path):
    """Return the anchors that GitHub generates for the page's headings."""
    prose = remove_code_blocks(page_path.read_text("utf-8"))
    headings = re.findall(r"(?m)^#+ (.*)", prose.lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def find_broken_links(page_path):
    """Return the match for each relative link whose file or anchor is missing."""
    broken_links = []
    for link in LINK_PATTERN.finditer(remove_code_blocks(page_path.read_text("utf-8"))):
        target = page_path.parent / (link["path"] or page_path.name)
        anchor = link["anchor"]
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


def count_committed_lines(path):
    """Count the lines of a Python file, or of all those in a directory."""
    files = (ROOT / path).glob("*.py") if (ROOT / path).is_dir() else [ROOT / path]
    names = [file.relative_to(ROOT).as_posix() for file in files]
    return sum(read_committed_file(name).count("\n") for name in names)


@pytest.mark.parametrize(
    "page_path", PAGE_PATHS, ids=lambda path: path.relative_to(ROOT).as_posix()
)
def test_links_resolve(page_path):
    assert [link[0] for link in find_broken_links(page_path)] == []


def test_readme_marks_exactly_the_links_that_break_in_the_five_files():
    for name in FIVE_FILES:
        shutil.copy(ROOT / name, name)
    Path("workspace").rmdir()
    broken_links = find_broken_links(Path("README.md"))
    links = LINK_PATTERN.finditer(README)
    marked_paths = {link["path"] for link in links if link["dagger"]}
    assert marked_paths == {link["path"] for link in broken_links}

    # The image has no dagger, because the link above it has one.
    unmarked_paths = [link["path"] for link in broken_links if not link["dagger"]]
    assert unmarked_paths == ["docs/loop.svg"]


def test_readme_loop_matches_the_source():
    loop_source = extract_code_blocks("python", README)[0]
    assert loop_source == inspect.getsource(simple_agent.run)


def test_readme_line_counts_are_within_ten_percent():
    claims = re.findall(r"\(([\w/.]+)\)†? \(about ([\d,]+) lines\)", README)
    assert len(claims) == 4
    for path, claimed_count in claims:
        expected = pytest.approx(int(claimed_count.replace(",", "")), rel=0.1)
        assert count_committed_lines(path) == expected, path


@pytest.mark.parametrize(
    ("name", "next_section"),
    [("simple_agent.py", "# ---- Part 1's details"), ("tools.py", "class ResultText")],
)
def test_readme_first_section_length_is_within_ten_percent(name, next_section):
    claimed_count = re.search(rf"\({name}\).* first (\d+) lines", README)[1]
    first_section = read_committed_file(name).partition(next_section)[0]
    assert first_section.count("\n") == pytest.approx(int(claimed_count), rel=0.1)


def test_readme_pip_command_installs_the_dev_group():
    arguments = re.search(r"(?m)^pip install -e (.*)", README)[1].split()
    requirements = PROJECT["dependency-groups"]["dev"]
    names = [re.split("[<>=]", requirement)[0] for requirement in requirements]
    expected = [name.replace("simple-agent[local]", '".[local]"') for name in names]
    assert sorted(arguments) == sorted(expected)


def test_readme_lists_each_provider_and_its_default_model():
    for name, provider in simple_agent.PROVIDERS.items():
        row = re.search(rf"(?m)^\|.*`{name}:NAME`.*", README)[0]
        assert provider.default_model is None or f"`{provider.default_model}`" in row


def test_readme_transcript_matches_a_terminal(spawn_terminal, workspace):
    transcript = extract_code_blocks("text", README)[1]
    (workspace / "meeting.txt").touch()
    child = spawn_terminal(ROOT / "simple_agent.py", "--model=human")
    output = b""
    inputs = re.findall(r"(?m)^(\w+>) (.*)", transcript)
    for prompt, input_line in [*inputs, ("you>", "exit")]:
        # Skip the line editor's redraws, which occur while bracketed paste mode is on.
        child.expect("\x1b\\[\\?2004h")
        output += child.before
        child.expect(prompt)
        child.sendline(input_line)
        child.expect("\x1b\\[\\?2004l")
        output += f"{prompt} {input_line}\n".encode()
    plain_output = re.sub(r"\x1b\[[\d?;]*[A-Za-z]", "", output.decode())
    screen_text = "".join(f"{line.rstrip()}\n" for line in plain_output.splitlines())
    for excerpt in transcript.split("\n...\n"):
        assert excerpt in screen_text


def test_readme_example_sends_its_system_prompt_and_tool(server):
    example = extract_code_blocks("python", README)[1]
    server.script += [build_call_reply("roll", sides=1), "You rolled 1", "Hello"]
    stdin_text = "Roll a die\n/reset\nHi\n"
    process = run_interpreter("-c", example, "--model=openai", typed=stdin_text)
    assert process.stdout == "You rolled 1\nHello\n"
    assert server.requests[1].history[-1]["output"] == "1"
    for request in server.requests:
        assert request.body["input"][0]["content"] == "You are a game master. Be brief."
        assert [tool["name"] for tool in request.body["tools"]] == ["roll"]


def test_reference_example_runs(server, capsys):
    example = extract_code_blocks("python", REFERENCE)[0]
    assert run_interpreter("-c", example, typed="add(19, 23)\n42\n").stdout == "42\n"

    server.script += [build_call_reply("add", a=19, b=23), "It is 42"]
    exec(example.replace('"human"', '"openai"'), {"__name__": "example"})
    assert capsys.readouterr().out == "It is 42\n"
    assert server.requests[1].history[-1]["output"] == "42"


def test_reference_lists_every_flag(run_agent):
    flags = set(re.findall(r"--[\w-]+", run_agent("--help").out)) - {"--help"}
    arguments = " ".join(extract_column(REFERENCE, "Argument"))
    assert set(re.findall(r"--[\w-]+", arguments)) == flags


def test_reference_tool_signatures_match_the_source():
    for cell in extract_column(REFERENCE, "Tool"):
        [name] = extract_names([cell])
        parameters = inspect.signature(tools.TOOLS[name]).parameters.values()
        untyped_parameters = [
            str(parameter.replace(annotation=parameter.empty))
            for parameter in parameters
        ]
        assert cell == f"`{name}({', '.join(untyped_parameters)})`"


def test_reference_lists_every_parameter_of_main():
    names = extract_names(extract_column(REFERENCE, "Parameter"))
    assert names == list(inspect.signature(simple_agent.main).parameters)


@pytest.mark.parametrize(
    ("header", "namespace"),
    [
        ("In `simple_agent.py`", simple_agent),
        ("In `tools.py`", tools),
        ("Field", tools.DEFAULT_CONTEXT),
    ],
    ids=["simple_agent", "tools", "ToolContext"],
)
def test_reference_names_exist(header, namespace):
    names = extract_names(extract_column(REFERENCE, header))
    assert names
    assert [name for name in names if not hasattr(namespace, name)] == []


def test_changelog_starts_with_the_current_version():
    assert re.search(r"(?m)^## (.*)", CHANGELOG)[1] == PROJECT["project"]["version"]


def test_changelog_new_names_occur_in_the_source():
    paths = [ROOT / "simple_agent.py", ROOT / "tools.py"]
    for directory in SOURCE_DIRECTORIES:
        paths += (ROOT / directory).rglob("*.py")
    source_words = {path.stem for path in paths}
    for path in paths:
        source_words.update(re.findall(r"\w+", path.read_text("utf-8")))
    names = extract_names(extract_column(CHANGELOG, "New name"))
    assert [name for name in names if not set(name.split(".")) <= source_words] == []


def test_tutorial_json_matches_the_recording_and_the_request(server, run_agent):
    tutorial = (ROOT / "docs/tutorial.md").read_text("utf-8")
    request, reply = map(json.loads, extract_code_blocks("json", tutorial))
    recording = (ROOT / "workshop/recording.md").read_text("utf-8")
    assert parse_wire_log(recording)[:2] == [request, reply]

    server.script.append("done")
    main_options = {"messages": [], "tools": {"roll": roll}}
    run_agent("Roll a 20-sided die.", "--model=chat:smollm3", **main_options)
    assert server.requests[0].body == request


def test_course_links_to_every_lesson():
    course = (ROOT / "lessons/README.md").read_text("utf-8")
    names = [path.name for path in ROOT.glob("lessons/[!_]*.py")]
    assert [name for name in names if f"]({name})" not in course] == []
