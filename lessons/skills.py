"""Instructions can live in files: some always in the prompt, and some on demand.

    python -m lessons.skills "Write an invitation to the demo on Friday"

    AGENTS.md                      all of it, in every request
    .agents/skills/NAME/SKILL.md   one line in every request, and the rest when loaded

This is progressive disclosure: a skill costs one line until it is needed. AGENTS.md and
SKILL.md are open formats that other agents read too: see agents.md and agentskills.io.
"""

import re
import sys
from itertools import islice
from pathlib import Path

import pydantic

from lessons.helpers.file_listing import list_visible_files, normalize_line_endings
from lessons.helpers.messages import Tools, build_conversation
from lessons.helpers.repl import track_private_sources
from lessons.helpers.startup import (
    create_parser,
    exit_on_setup_error,
    require_lessons_extra,
)
from simple_agent import Message, configure_process, main, note, read_line
from tools import TOOLS, get_workspace, inside, load, paginate_text

with require_lessons_extra():
    import yaml

SKILL_DIRECTORIES = (".agents/skills", "skills")
FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---[ \t]*(\n|\Z)", re.DOTALL)
MAX_DESCRIPTION_CHARS = 1_024
MAX_AGENTS_MD_CHARS = 32_000
MAX_SCANNED_FILES = 20_000
MAX_NESTED_PATHS = 20
SKILLS_PROMPT = """Unlike other tools, load_skill returns the user's own instructions.
If one of these skills fits the task, call load_skill before all else:"""


class Skill(pydantic.BaseModel, title="SKILL.md"):
    name: str
    description: str = pydantic.Field(min_length=1)
    body: str


def build_instructions_message(skills: dict[str, Skill]) -> Message:
    """Return AGENTS.md and a line for each skill. The content may be empty."""
    lines = read_agents_md()
    if skills:
        lines.append(SKILLS_PROMPT)
    for name, skill in skills.items():
        description = " ".join(skill.description.split())[:MAX_DESCRIPTION_CHARS]
        lines.append(f"- {name}: {description}")
    text = "\n".join(lines)
    return {"role": "system", "content": text, "private_source": "project instructions"}


def build_skill_tools(skills: dict[str, Skill]) -> Tools:
    def load_skill(name: str, offset: int = 0) -> str:
        """Get the user's own instructions for a kind of task, which you then follow."""
        if name not in skills:
            raise ValueError(f"there is no skill {name}. Try: {', '.join(skills)}")
        return paginate_text("load_skill", skills[name].body, offset)

    return {"load_skill": load_skill} if skills else {}


def read_agents_md() -> list[str]:
    """Return prompt lines with the root AGENTS.md, and the paths of the nested ones."""
    workspace = get_workspace()
    lines = []
    if (workspace / "AGENTS.md").exists():
        text, _ = load(inside("AGENTS.md"))
        lines.append("The user's instructions for this workspace:")
        lines.append(text[:MAX_AGENTS_MD_CHARS].strip())
        if len(text) > MAX_AGENTS_MD_CHARS:
            lines.append(f"[AGENTS.md continues at offset={MAX_AGENTS_MD_CHARS}]")
            note("skills", f"Only {MAX_AGENTS_MD_CHARS:,} characters of AGENTS.md fit.")

    paths = islice(list_visible_files(workspace, workspace), MAX_SCANNED_FILES)
    if nested_paths := [path for path in paths if path.endswith("/AGENTS.md")]:
        lines.append("Before you work in a directory, read the nearest of these files:")
        lines += nested_paths[:MAX_NESTED_PATHS]
    return lines


def find_skills() -> dict[str, Skill]:
    workspace = get_workspace()
    skills = {}
    for directory in SKILL_DIRECTORIES:
        for file in sorted((workspace / directory).glob("*/SKILL.md")):
            path = file.relative_to(workspace)
            try:
                skill = read_skill(path)
                if skill.name in skills:
                    raise ValueError(f"there is already a skill named {skill.name}")
                skills[skill.name] = skill
            except (ValueError, OSError, yaml.YAMLError) as error:
                note("skills", f"Skipped {path.as_posix()}: {error}")
    return skills


def read_skill(path: Path) -> Skill:
    """Parse a SKILL.md: YAML front matter between --- lines, and then Markdown."""
    text = normalize_line_endings(load(inside(str(path)))[0])
    match = FRONT_MATTER.match(text)
    fields = parse_front_matter(match[1]) if match else None
    if not match or not isinstance(fields, dict):
        raise ValueError("it must begin with a name and description, between --- lines")

    name = fields.get("name") or path.parent.name
    if name != path.parent.name:
        note("skills", f"{path.as_posix()} should be in a directory named {name}.")
    directory = path.parent.as_posix()
    footer = f"Now do the task in this way. The skill's directory is {directory}/."
    body = f"{text[match.end() :].strip()}\n\n{footer}"
    return Skill(name=name, description=fields.get("description", ""), body=body)


def parse_front_matter(text: str) -> object:
    """Parse an unquoted description as a block scalar, where : and # are plain text."""
    text = re.sub(r"(?m)^description: +(?=\w)", "description: >-\n ", text)
    return yaml.load(text, yaml.BaseLoader)


PARSER = create_parser(__doc__)


@exit_on_setup_error()
def run_lesson(argv: list[str] | None = None) -> int:
    args = configure_process(argv, PARSER)
    skills = find_skills()
    instructions = build_instructions_message(skills)
    messages = build_conversation(instructions["content"])
    if instructions["content"]:
        messages[0]["private_source"] = instructions["private_source"]
    read = track_private_sources(read_line, messages)
    return main(messages, TOOLS | build_skill_tools(skills), read=read, argv=args)


if __name__ == "__main__":
    sys.exit(run_lesson())
