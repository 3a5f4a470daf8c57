import random

import pytest

from simple_agent import ErrorText, dispatch
from tests.conftest import ROOT, create_symlink
from tests.fake_provider import build_call_reply
from tools import CONTEXT, PAGE_SIZE_CHARS

pytest.importorskip("yaml")
from lessons.skills import (
    build_instructions_message,
    build_skill_tools,
    find_skills,
    run_lesson,
)  # noqa: E402

SKILL = "---\nname: tea\ndescription: Use when: café #1\n---\nSTEEP IT\n"


def add_skill(workspace, text=SKILL, encoding="utf-8", directory="tea"):
    file = workspace / ".agents/skills" / directory / "SKILL.md"
    file.parent.mkdir(parents=True)
    file.write_bytes(text.encode(encoding))


def test_agents_md_is_always_sent_and_skill_body_only_after_loading(
    server, run_agent, spec, workspace
):
    add_skill(workspace)
    (workspace / "AGENTS.md").write_text("BE KIND")
    (workspace / "app").mkdir()
    (workspace / "app/AGENTS.md").write_text("NESTED")
    server.script += [
        build_call_reply("load_skill", name="no"),
        build_call_reply("load_skill", name="tea"),
        "a",
    ]
    run_agent("go", "--model", spec, main=run_lesson)

    first, second, third = (request.text for request in server.requests)
    assert "BE KIND" in first and "tea: Use when" in first and "app/AGENTS.md" in first
    assert "Try: tea" in second and "STEEP IT" not in second and "STEEP IT" in third


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_skill_is_parsed_in_any_encoding_and_line_ending(workspace, encoding, newline):
    add_skill(workspace, SKILL.replace("\n", newline), encoding)
    skill = find_skills()["tea"]
    assert skill.description == "Use when: café #1"
    assert skill.body.startswith("STEEP IT\n\n") and ".agents/skills/tea/" in skill.body


@pytest.mark.parametrize(
    "text",
    [
        "No front matter",
        "---\nname: bad\n---\n",
        SKILL + "Duplicate",
        "---\n[\n---\n",
        "---\nname: [a]\ndescription: b\n---\n",
        "---\ndescription: [a]\n---\n",
    ],
)
def test_invalid_skill_is_reported_and_skipped(workspace, text, capsys):
    add_skill(workspace)
    add_skill(workspace, text, directory="wrong")
    assert list(find_skills()) == ["tea"]
    assert "Skipped .agents/skills/wrong/SKILL.md" in capsys.readouterr().err


def test_agents_md_symlink_to_a_secret_is_rejected(server, run_agent, workspace):
    (workspace / ".env").write_text("hunter2")
    create_symlink(workspace / "AGENTS.md", workspace / ".env")
    assert run_agent("go", main=run_lesson).status == 2 and not server.requests


def test_sample_workspace_has_a_skill(server, run_agent):
    server.script.append("done")
    run_agent("go", "--workspace", ROOT / "workspace", main=run_lesson)
    assert "load_skill" in server.requests[0].tools


def test_name_mismatch_warns_and_long_description_is_truncated(workspace, capsys):
    add_skill(workspace, SKILL.replace("café", "long " * 999), directory="Drinks")
    prompt = build_instructions_message(find_skills())["content"]
    assert len(prompt.partition("- tea: ")[2]) == 1024
    assert "a directory named tea" in capsys.readouterr().err


def test_long_agents_md_is_truncated_with_a_warning(server, run_agent, workspace):
    (workspace / "AGENTS.md").write_text(f"FIRST {'word ' * 7600} LAST")
    server.script += [
        build_call_reply("read_file", path="AGENTS.md", offset=32_000),
        "done",
    ]
    result = run_agent("go", main=run_lesson)
    first, second = (request.text for request in server.requests)
    assert "FIRST" in first and "offset=32000" in first and "LAST" not in first
    assert result.status == 0 and "of AGENTS.md fit" in result.err and "LAST" in second


@pytest.mark.parametrize("source", [None, "AGENTS.md", "skill"])
@pytest.mark.parametrize(("argv", "typed"), [(["go"], ""), ([], "/reset\ngo\n")])
def test_instructions_are_private_data(
    server, run_agent, workspace, source, argv, typed
):
    (workspace / ".gitignore").write_text("build/")  # The model never sees this.
    if source == "skill":
        add_skill(workspace)
    elif source:
        (workspace / source).write_text("BE KIND")
    server.script.append("done")
    assert run_agent(*argv, typed=typed, main=run_lesson).out == "done\n"
    assert bool(CONTEXT.get().private_sources) == bool(source)


def test_long_skill_is_paginated(workspace):
    add_skill(workspace, f"{SKILL}{'x' * PAGE_SIZE_CHARS} LAST")
    load_skill = build_skill_tools(find_skills())["load_skill"]
    assert load_skill("tea").endswith(f"offset={PAGE_SIZE_CHARS}]")
    assert "LAST" in load_skill("tea", offset=PAGE_SIZE_CHARS)


def test_body_that_starts_with_error_is_not_a_failure(workspace):
    add_skill(workspace, SKILL.replace("STEEP IT", "Error: marks a failed brew"))
    tools = build_skill_tools(find_skills())
    result = dispatch({"name": "load_skill", "arguments": {"name": "tea"}}, tools)
    assert result.startswith("Error: marks") and not isinstance(result, ErrorText)


def test_random_front_matter_is_loaded_or_reported(workspace, capsys):
    generator = random.Random(0)
    tokens = ["name: ", "description: ", "\n", " ", "tea", *"[]{}&*!'#:|>-?"]
    add_skill(workspace)
    for _ in range(200):
        front_matter = "".join(generator.choices(tokens, [4] * 5 + [1] * 14, k=6))
        text = f"---\ndescription: Tea\n{front_matter}\n---\nBody"
        (workspace / ".agents/skills/tea/SKILL.md").write_text(text)
        assert bool(find_skills()) != ("Skipped" in capsys.readouterr().err)
