"""The agent's tools: ordinary functions, and the dict that names them.

To add one, write a function with type hints and a docstring, and list it in TOOLS. The
hints and the docstring are all that the model knows of it. A tool may simply raise.
"""

import contextlib
import fnmatch
import hashlib
import ipaddress
import locale
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import unicodedata
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import httpx2
lazy import bs4  # A lazy import is loaded on first use, which speeds up start-up.
lazy import pyfiglet

try:
    import sandbox.transaction
except ImportError:  # Without that directory, each script needs approval.
    sandbox = None  # type: ignore[assignment]

TIMEOUT_SECONDS = 30  # for a script or a download
MAX_BYTES = 10_000_000  # for a file, a download or a script's output
PAGE_SIZE_CHARS = 9_800  # A page and its footer fit in one tool result.
MAX_BANNER_CHARS = 200


def ascii(text: str) -> str:
    """Draw short text as an ASCII-art banner. It saves nothing."""
    if len(text) > MAX_BANNER_CHARS or not text.isascii():  # The font has only ASCII.
        raise ValueError(f"text must be at most {MAX_BANNER_CHARS} ASCII characters")
    return str(pyfiglet.figlet_format(text))


def list_files(path: str = ".") -> str:
    """List the files in a directory, with their sizes in bytes."""
    lines = []
    for entry in sorted(inside(path).iterdir()):
        if is_protected_path(entry):
            lines.append(f"{entry.name}  (protected)")
        elif entry.is_dir():
            lines.append(f"{entry.name}/")
        else:
            lines.append(f"{entry.name}  {entry.lstat().st_size}")
    return "\n".join(lines)


def read_file(path: str, offset: int = 0) -> str:
    """Read a text file. Use it before you answer from a file, copy it or change it."""
    file = inside(path)
    text, encoding = load(file)
    page = paginate_text("read_file", text, offset)
    record_page_read(file, text, offset)
    footer = format_encoding_footer("read_file", encoding)
    return ResultText(page + footer, value=text[offset:])


def write_file(path: str, content: str) -> str:
    """Create, save, edit or copy a file. `content` is the whole new text."""
    file = inside(path)
    if path.endswith(("/", "\\")) or file.suffix.lower() in BINARY_SUFFIXES:
        raise ValueError(f"{path} is not a text file. Use a name such as notes.txt")
    validate_overwrite(file, content)
    CONTEXT.get().seen_prefix_by_file[file] = save(file, content)
    return f"Wrote {len(content)} characters to {path}"


def run_python(path: str, args: Sequence[str] = ()) -> str:
    """Run a .py file. Avoid the network and pip. For new code, use write_file first."""
    return run_script(path, args, stderr=subprocess.PIPE).to_text()


def curl(url: str, raw: bool = False, offset: int = 0) -> str:
    """Show a web page or other http(s) URL, as text unless raw. It saves nothing."""
    response, body = fetch_url(url)
    text, encoding = extract_page_text(response, body, raw)
    head = format_response_head(response)
    page = paginate_text("curl", text, offset, reserved_chars=len(head))
    if encoding != response.charset_encoding:  # It was guessed, not declared.
        page += format_encoding_footer("curl", encoding)
    has_value = response.is_success and text != BINARY_BODY_TEXT
    return ResultText(head + page, value=text[offset:] if has_value else None)


def ping(host: str) -> str:
    """Check whether a host answers, and how fast."""
    if not re.fullmatch(r"[\w:][\w.:-]{0,252}", host):  # A leading - would be a flag.
        raise ValueError("host must be a bare host name or IP, such as example.com")
    authorize_connection(host, destination=host)
    program = shutil.which("ping")  # One in the workspace could be the model's own.
    if not program or Path(program).resolve().is_relative_to(get_workspace()):
        return measure_tcp_latency(host, PING_FALLBACK_PORT)
    count_flag = "-n" if os.name == "nt" else "-c"
    return run_subprocess([program, count_flag, "1", host]).to_text()


TOOLS: dict[str, Callable[..., Any]] = {
    "read_file": read_file,
    "write_file": write_file,
    "list_files": list_files,
    "run_python": run_python,
    "curl": curl,
    "ping": ping,
    "ascii": ascii,
}


class ResultText(str):
    """A result for the model to read, which also has a `value` for a program to use.

    The value has no status line, footer or page limit. It is None after a failure.
    """

    value: str | None

    def __new__(cls, text: str, value: str | None = None) -> ResultText:
        result = super().__new__(cls, text)
        result.value = value
        return result


# The rest of this file is mostly safety checks. A tool's arguments come from the model,
# which may be obeying a file or a web page that it has read, so none can be trusted.

# ---- Context and approval ------------------------------------------------------------


def ask_for_approval(question: str) -> None:
    """Ask at the terminal, and raise PermissionError unless the answer is yes."""
    if is_auto_approved():
        return
    if not sys.stdin.isatty() and "ipykernel" not in sys.modules:  # A notebook can ask.
        raise PermissionError(
            "this needs approval, but there is no terminal. See --yes"
        )
    discard_pending_input()
    prompt = f"{quote_unprintable_lines(question)} [y/N] "
    print(prompt, end="", file=sys.stderr, flush=True)
    if input().strip().lower() not in ("y", "yes"):
        raise PermissionError("the user said no")


@dataclass(frozen=True)
class ToolContext:
    """The state that the tools share. To change part of it for a block of code, write:

    with CONTEXT.set(replace(CONTEXT.get(), approval_handler=my_handler)):
    """

    # It is called with a question, and raises PermissionError to refuse.
    approval_handler: Callable[[str], None] = ask_for_approval
    # No tool may use these paths, whatever their names.
    protected_paths: set[Path] = field(default_factory=lambda: {Path("/proc")})
    page_size_chars: int = PAGE_SIZE_CHARS
    # While sandboxed code calls the tools, they work in its copy of the workspace.
    workspace_copy: Path | None = None

    # The other fields describe the current conversation.
    seen_prefix_by_file: dict[Path, str] = field(default_factory=dict)
    private_sources: set[str] = field(default_factory=set)  # such as "notes.txt"
    approved_destinations: set[str] = field(default_factory=set)  # URLs and host names
    unconfirmed_writes: set[tuple[Path, str]] = field(default_factory=set)
    backups_by_file: dict[Path, list[Path]] = field(default_factory=dict)

    def reset(self) -> None:
        """Start a new conversation, in which nothing has been read or approved."""
        self.seen_prefix_by_file.clear()
        self.private_sources.clear()
        self.approved_destinations.clear()
        self.unconfirmed_writes.clear()
        self.backups_by_file.clear()


DEFAULT_CONTEXT = ToolContext()
CONTEXT = ContextVar("CONTEXT", default=DEFAULT_CONTEXT)


def approve(question: str) -> None:
    """Return if the user agrees or has given --yes. Otherwise raise PermissionError."""
    CONTEXT.get().approval_handler(question)


def is_auto_approved() -> bool:
    return bool(os.getenv("AGENT_YES"))


def discard_pending_input() -> None:
    """Drop what was typed before a question appeared, so that it cannot answer it."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    elif sys.stdin.isatty():
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)


def quote_unprintable_lines(text: str) -> str:
    """Apply repr() to a line with a control character, which could hide other text."""
    lines = [line if line.isprintable() else repr(line) for line in text.splitlines()]
    return "\n".join(lines)


# ---- Paths ---------------------------------------------------------------------------

MAX_PATH_COMPONENTS = 100  # The time to resolve a path grows with the square of this.
# fmt: off
SECRET_NAME_GLOBS = (
    ".env*", "*.env", "*.envrc", "*.dev.vars", ".git", "*.git[.~ ]*", "*.simple-agent",
    "*.ssh", "*.aws", "*.gnupg", "*.kube",
    "*id_rsa", "*id_dsa", "*id_ecdsa", "*id_ed25519",
    "*.pem", "*.key", "*.p12", "*.pfx", "*.tfstate",
    "*[._]netrc", "*.npmrc", "*.pypirc", "*.pgpass", "*.git-credentials",
    "credentials", "*credentials*.json", "*credentials*.[ty]*ml",
    "secret.*", "secrets.*", "*secrets*.json", "*secrets*.[ty]*ml",
    "*_secret[!_a-z]*json", "*_secret[!_a-z]*[ty]*ml", "*_secret_key", "*client_secret",
    "token.json", "*_token.json", "*service?account*.json", "*service?account*.[ty]*ml",
)
# These are exceptions to the globs above: templates, source code and documentation.
TEMPLATE_SUFFIXES = (".example", ".sample", ".template", ".dist")
SOURCE_SUFFIXES = (
    ".py", ".js", ".mjs", ".cjs", ".jsx", ".ts", ".tsx", ".go", ".rs", ".java", ".rb",
    ".md", ".rst", ".html",
)
# fmt: on
INSTRUCTION_FILE_NAMES = ("AGENTS.md", "SKILL.md")
MODULE_SUFFIXES = (".py", ".pyw", ".pyc", ".pyd", ".so")


def compile_secret_globs(globs: Sequence[str]) -> re.Pattern[str]:
    """Compile globs into one expression, which is far faster than trying each.

    Anything but a letter may follow a match, as in the copies a.pem~ and a.pem.bak.
    """
    # translate() ends each pattern with \z. Without it, the pattern matches a prefix.
    patterns = [fnmatch.translate(glob).removesuffix(r"\z") for glob in globs]
    return re.compile(f"({'|'.join(patterns)})(?![a-z])")


SECRET_NAME_PATTERN = compile_secret_globs(SECRET_NAME_GLOBS)


def get_workspace() -> Path:
    """Return the tools' directory, after creating it and protecting its .env."""
    if workspace_copy := CONTEXT.get().workspace_copy:
        return workspace_copy
    workspace = Path(os.getenv("AGENT_WORKSPACE") or "workspace").expanduser().resolve()
    workspace.mkdir(parents=True, exist_ok=True)
    # If .env is a symlink, then its target is a secret too.
    CONTEXT.get().protected_paths.add((workspace / ".env").resolve())
    return workspace


def inside(path: str) -> Path:
    """Resolve `path`, and raise if it is outside the workspace or is protected."""
    if len(Path(path).parts) > MAX_PATH_COMPONENTS:
        raise ValueError(f"path has more than {MAX_PATH_COMPONENTS} components")
    if path.startswith(("http://", "https://")):
        raise ValueError(f"{path} is a URL, not a path. Use curl")
    workspace = get_workspace()
    unresolved_path = join_path(workspace, os.path.expanduser(path))
    file = unresolved_path.resolve()
    is_fully_resolved = file.resolve() == file  # A symlink loop stops resolve() early.
    if not file.is_relative_to(workspace) or not is_fully_resolved:
        raise ValueError(f"{path} is outside the workspace, which has:\n{list_files()}")

    paths = {unresolved_path, file, *file.parents}
    paths_below_workspace = paths - {workspace, *workspace.parents}
    if any(map(is_protected_path, paths_below_workspace)):
        raise PermissionError(f"{path} may hold secrets, so no tool may use it")
    return file


def join_path(directory: Path, path: str) -> Path:
    """Return directory / path, with each name spelled as it is on disk.

    Unicode can spell é as one character (NFC) or as two (NFD), as a Mac may do.
    """
    for name in Path(path).parts:
        spellings = [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
        candidates = [directory / spelling for spelling in (name, *spellings)]
        directory = next(filter(Path.exists, candidates), directory / name)
    return directory


def is_protected_path(path: Path) -> bool:
    """Return whether no tool may use `path`. Its parent directories are not checked."""
    return is_secret_name(path.name) or path in CONTEXT.get().protected_paths


def is_secret_name(name: str) -> bool:
    name = name.lower()
    is_source_file = name.endswith(SOURCE_SUFFIXES) and not name.startswith(".")
    if is_source_file or name.endswith(TEMPLATE_SUFFIXES):
        return False
    is_bare_repository = name.endswith(".git")
    return is_bare_repository or bool(SECRET_NAME_PATTERN.match(name))


def is_agent_file(file: Path) -> bool:
    """Return whether changing `file` could change the agent, and so needs approval."""
    return is_instruction_file(file) or is_agent_code(file)


def is_instruction_file(file: Path) -> bool:
    """Return whether `file` is an AGENTS.md or a SKILL.md, or is the target of one."""
    for name in INSTRUCTION_FILE_NAMES:
        if str(file.with_name(name).resolve()).lower() == str(file).lower():
            return True
    return False


def is_agent_code(file: Path) -> bool:
    """Return whether this process could execute `file`, a path in the workspace."""
    workspace = get_workspace()
    for entry in sys.prefix, *sys.path:
        directory = Path(entry).resolve()
        if directory.is_relative_to(workspace) and directory in file.parents:
            if entry == sys.prefix or could_be_imported(file, directory):
                return True
    return False


def could_be_imported(file: Path, import_directory: Path) -> bool:
    """Return whether `file` is in a loaded module, or is new and could shadow one."""
    module_name = file.relative_to(import_directory).parts[0].removesuffix(".py")
    is_loaded = module_name in sys.modules or module_name == Path(sys.argv[0]).stem
    is_new_module = file.suffix.lower() in MODULE_SUFFIXES and not file.exists()
    return is_loaded or is_new_module


# ---- Reading files -------------------------------------------------------------------

# fmt: off
BINARY_SUFFIXES = (
    ".doc", ".docx", ".xls", ".xlsx", ".ppt", ".pptx", ".odt", ".ods", ".odp",
    ".pdf", ".png", ".jpg", ".jpeg", ".gif", ".zip",
)
# fmt: on


def load(file: Path) -> tuple[str, str]:
    """Return the file's text and the name of its encoding."""
    if not file.is_file():
        directory = next(path for path in [file, *file.parents] if path.is_dir())
        listing = list_files(str(directory))
        raise FileNotFoundError(f"there is no file {file.name}. There are:\n{listing}")
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(
            f"{file.name} exceeds the limit of {MAX_BYTES} bytes. Use a script"
        )
    text, encoding = decode_text(file.read_bytes())
    if "\0" in text or file.suffix.lower() in BINARY_SUFFIXES:
        raise ValueError(f"this is a binary {file.suffix} file. A script may open it")
    CONTEXT.get().private_sources.add(file.name)
    return text, encoding


def decode_text(data: bytes, declared_encoding: str | None = None) -> tuple[str, str]:
    """Return the text and its encoding. A byte order mark wins, and is removed."""
    if not data or (data.isascii() and not declared_encoding):
        return data.decode(), "utf-8"  # This avoids the slow import of bs4.
    encodings = [declared_encoding or "utf-8", "utf-8", locale.getencoding(), "cp1252"]
    if b"\0" in data:  # It may be binary. Latin-1 accepts any byte without a warning.
        encodings.append("latin-1")
    decoded = bs4.UnicodeDammit(data, user_encodings=encodings)
    return decoded.unicode_markup or "", decoded.original_encoding or "utf-8"


def format_encoding_footer(tool_name: str, encoding: str) -> str:
    """Name a legacy encoding. Unlike UTF-8, it cannot be recognised from the bytes."""
    if encoding.startswith("utf"):
        return ""
    return f"\n[{tool_name}: the encoding was guessed to be {encoding}]"


def paginate_text(
    tool_name: str, text: str, offset: int, reserved_chars: int = 0
) -> str:
    """Return the page at `offset`, with a footer that gives the next page's offset."""
    if offset != 0 and not 0 < offset < len(text):
        raise ValueError(
            f"offset {offset} is outside the text, whose length is {len(text)}"
        )
    end = offset + CONTEXT.get().page_size_chars - reserved_chars
    if end >= len(text):
        return text[offset:]
    return f"{text[offset:end]}\n[{tool_name}: go on with offset={end}]"


def record_page_read(file: Path, text: str, offset: int) -> None:
    """Extend the prefix of `file` that the model has read, unless it skipped a page."""
    seen_prefix_by_file = CONTEXT.get().seen_prefix_by_file
    seen_prefix = seen_prefix_by_file.get(file, "")
    new_prefix = text[: offset + CONTEXT.get().page_size_chars]
    is_contiguous = seen_prefix.startswith(text[:offset])
    is_reread = text.startswith(seen_prefix) and len(new_prefix) < len(seen_prefix)
    if is_contiguous and not is_reread:
        seen_prefix_by_file[file] = new_prefix


# ---- Writing files -------------------------------------------------------------------

# The agent adds these to a result, so they are not part of the file that was read.
RESULT_MARKERS = ("\n[read_file: ", "[redacted API key]")
BACKUP_DIRECTORY_NAME = ".simple-agent"
MAX_RECENT_BACKUP_BYTES = 20_000_000  # for each file, in one conversation


def validate_overwrite(file: Path, content: str) -> None:
    """Raise if writing `content` to `file` would lose text by accident."""
    old_text = load(file)[0] if file.exists() else ""
    for marker in RESULT_MARKERS:
        if content.count(marker) > old_text.count(marker):
            raise ValueError(
                f"content includes {marker.strip()!r}, which is not the file's text. "
                "Read every page and omit the footers, or edit the file with a script"
            )
    if old_text and CONTEXT.get().seen_prefix_by_file.get(file) != old_text:
        raise ValueError(
            f"you have not read all of {file.name}, or it has changed since. "
            "Call read_file, then write_file with every line that should stay"
        )
    if len(content) < len(old_text) / 2:
        require_truncation_confirmation(file, content, old_length=len(old_text))


def require_truncation_confirmation(file: Path, content: str, old_length: int) -> None:
    """Reject the first attempt, which may be in the same reply as the read_file call.

    In that case, the model chose `content` before it had seen the old text.
    """
    unconfirmed_writes = CONTEXT.get().unconfirmed_writes
    if (file, content) in unconfirmed_writes:
        unconfirmed_writes.remove((file, content))
        return
    unconfirmed_writes.add((file, content))
    raise ValueError(
        f"nothing was written: {file.name} would shrink from {old_length} to "
        f"{len(content)} characters. Include every line that should stay, "
        "or repeat the same call to confirm"
    )


def save(file: Path, text: str) -> str:
    """Back up and replace `file`, keeping its encoding, line endings and permissions.

    Return the text as it was saved.
    """
    if is_agent_file(file) and not CONTEXT.get().workspace_copy:
        approve_agent_file(file, text)
    if not file.exists():
        write_atomically(file, text.encode())
        return text

    if not os.access(file, os.W_OK):
        raise PermissionError(f"{file.name} is read-only")
    old_text, encoding = load(file)
    text = match_line_endings(text, old_text)
    data = encode_like_original(file, text, old_text, encoding)
    back_up_files([file])
    write_atomically(file, data)
    return text


def approve_agent_file(file: Path, text: str) -> None:
    approve(f"{text}\n{file.name} can change how the agent acts. Write this to it?")


def match_line_endings(text: str, old_text: str) -> str:
    """Convert the model's newlines to the first line ending in `old_text`."""
    line_ending = re.search(r"\r\n|\r|\n", old_text)
    if line_ending and "\r" not in text:
        return text.replace("\n", line_ending[0])
    return text


def encode_like_original(file: Path, text: str, old_text: str, encoding: str) -> bytes:
    """Encode `text` with the file's encoding and byte order mark, or raise."""
    old_data = file.read_bytes()
    round_trip_data = old_text.encode(encoding, errors="replace")
    if not old_data.endswith(round_trip_data):
        raise ValueError(
            f"{file.name} has bytes that are not valid {encoding}, and a rewrite would "
            "change them. Edit it with a script, or write a new file"
        )
    byte_order_mark = old_data.removesuffix(round_trip_data)
    try:
        return byte_order_mark + text.encode(encoding)
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the file's encoding is {encoding}, which has no {text[error.start]!r}. "
            "Leave that character out, or write a new file, which will be UTF-8"
        ) from None


def write_atomically(file: Path, data: bytes) -> None:
    """Write a temporary file and rename it, so that `file` is never half written."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = file.with_name(f".tmp-{os.urandom(4).hex()}")
    try:
        if file.exists():
            temporary_path.touch()
            shutil.copymode(file, temporary_path)
        temporary_path.write_bytes(data)
        temporary_path.replace(file)
    finally:
        temporary_path.unlink(missing_ok=True)


def back_up_files(files: list[Path]) -> Path:
    """Copy files that are about to be replaced or deleted. Return the new directory."""
    workspace = get_workspace()
    if CONTEXT.get().workspace_copy:  # The copy's commit backs up the real files.
        return workspace
    backup_directory = create_backup_directory(workspace)
    for file in files:
        backup = backup_directory / file.relative_to(workspace)
        backup.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(file, backup)
        backups = CONTEXT.get().backups_by_file.setdefault(file, [])
        backups.append(backup)
        prune_backups(backups)
    location = backup_directory.relative_to(workspace)
    print(f"    backup | {len(files)} old file(s) kept in {location}", file=sys.stderr)
    return backup_directory


def create_backup_directory(workspace: Path) -> Path:
    backup_root = workspace / BACKUP_DIRECTORY_NAME
    if not backup_root.exists():
        backup_root.mkdir()
        (backup_root / ".gitignore").write_text("*")
    timestamp = time.strftime("%Y%m%d-%H%M%S-")
    return Path(tempfile.mkdtemp(prefix=timestamp, dir=backup_root))


def prune_backups(backups: list[Path]) -> None:
    """Delete a file's oldest backups past the size limit, except the first and last."""
    total_bytes = 0
    for backup in reversed(backups[1:]):
        total_bytes += backup.stat().st_size if backup.exists() else 0
        if total_bytes > MAX_RECENT_BACKUP_BYTES and backup != backups[-1]:
            backup.unlink(missing_ok=True)
            backups.remove(backup)


# ---- Running programs ----------------------------------------------------------------

PYTEST_FILE_GLOBS = ("test_*.py", "*_test.py")  # pytest's own convention
PYTEST_FLAGS = ("--quiet", "--tb=short", "-p", "no:cacheprovider")
MAX_PREVIEW_CHARS = 2_000
POLL_INTERVAL_SECONDS = 0.002
PIPE_READ_BYTES = 65_536
# fmt: off
INHERITED_VARIABLES = (
    "PATH", "HOME",
    "SYSTEMROOT", "USERPROFILE", "APPDATA", "TEMP", "COMSPEC", "PROCESSOR_ARCHITECTURE",
)
# fmt: on
PYTHON_VARIABLES = {
    "PYTHONUTF8": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
}


@dataclass(frozen=True)
class ProcessResult:
    """How a program ended. str() gives the text that the model reads."""

    returncode: int | None  # It is None if the program was killed at a limit.
    output: str
    limit_error: str | None = None  # such as "Timed out after 30 s"
    notes: Sequence[str] = ()  # what happened to the workspace's files
    is_rolled_back: bool = False  # whether the sandbox discarded the script's changes
    written_names: Sequence[str] = ()  # the files that it wrote there
    stderr: str = ""  # By default it is empty, because `output` includes it.

    @property
    def is_success(self) -> bool:
        return self.returncode == 0 and not self.is_rolled_back

    def __str__(self) -> str:
        status = self.limit_error or f"Exit status {self.returncode}"
        footer = "".join(f"\n[{note}]" for note in self.notes)
        return f"{status}\n{self.output}{self.stderr}{footer}"

    def to_text(self) -> ResultText:
        return ResultText(str(self), value=self.output if self.is_success else None)


def run_script(path: str, args: Sequence[str] = (), **options: Any) -> ProcessResult:
    """Run a Python file. The options go to run_subprocess().

    It runs in a sandbox, on a copy of the workspace. If the sandbox is turned off, it
    needs approval. If the sandbox package is missing, it also uses the real files.
    """
    script = inside(path)
    source, _ = load(script)
    arguments = build_python_arguments(script, args)
    is_sandboxed = sandbox is not None and sandbox.is_available()
    if not is_sandboxed:
        preview = format_script_preview(script, source)
        approve(
            f"{preview}\nThere is no sandbox. Run {arguments} with your permissions?"
        )
    if sandbox is None:
        return run_subprocess(
            [sys.executable, *arguments], cwd=get_workspace(), **options
        )

    # The script runs on a copy with no secrets. All of its changes are saved, or none.
    with sandbox.begin_transaction(get_workspace(), is_protected_path) as transaction:
        python = sandbox.build_python_command(transaction, is_sandboxed)
        result = run_subprocess(
            [*python, *arguments], cwd=transaction.directory, **options
        )
        return finish_transaction(transaction, result)


def finish_transaction(
    transaction: sandbox.Transaction,
    result: ProcessResult,
    is_forbidden: Callable[[Path], bool] = is_agent_file,
) -> ProcessResult:
    """Save a successful script's changes, and add the outcome to its `result`."""
    outcome = transaction.finish(result.returncode, is_forbidden, back_up_files)
    return replace(
        result,
        output=transaction.rewrite_paths(result.output),
        stderr=transaction.rewrite_paths(result.stderr),
        notes=outcome.notes,
        is_rolled_back=not outcome.is_committed,
        written_names=outcome.written_names,
    )


def build_python_arguments(script: Path, args: Sequence[str]) -> list[str]:
    if script.suffix.lower() != ".py":
        raise ValueError(
            f"{script.name} is not a Python file. Use write_file to create a .py file "
            "that opens it, and run that"
        )
    relative_path = script.relative_to(get_workspace()).as_posix()
    arguments = [f"./{relative_path}", *args]  # With ./, the name cannot be a flag.
    if any(script.match(glob) for glob in PYTEST_FILE_GLOBS):
        return ["-m", "pytest", *PYTEST_FLAGS, *arguments]
    return arguments


def format_script_preview(script: Path, source: str) -> str:
    """Shorten a long script. The checksum makes each version a different question."""
    if len(source) <= MAX_PREVIEW_CHARS:
        return source
    checksum = hashlib.sha256(source.encode()).hexdigest()[:12]
    return f"{source[:MAX_PREVIEW_CHARS]}\n[Cut: see {script}, version {checksum}]"


def run_subprocess(
    command: Sequence[str],
    timeout_seconds: float = TIMEOUT_SECONDS,
    on_poll: Callable[[bytearray], None] = lambda output: None,
    **popen_options: Any,
) -> ProcessResult:
    """Run a program with no API keys, no stdin, and limits on its time and output.

    `on_poll` repeatedly gets the output so far. Its time is not part of the timeout.
    """
    default_options: dict[str, Any] = {
        "env": build_child_environment(),
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "bufsize": 0,
        "start_new_session": True,  # It gets a process group of its own.
    }
    output, stderr = bytearray(), bytearray()
    with subprocess.Popen(command, **(default_options | popen_options)) as process:
        try:
            limit_error = wait_for_process(
                process, output, stderr, timeout_seconds, on_poll
            )
        finally:
            kill_process_group(process)

    returncode = None if limit_error else process.returncode
    return ProcessResult(
        returncode, decode_output(output), limit_error, stderr=decode_output(stderr)
    )


def wait_for_process(
    process: subprocess.Popen[Any],
    output: bytearray,
    stderr: bytearray,
    timeout_seconds: float,
    on_poll: Callable[[bytearray], None],
) -> str | None:
    """Fill the buffers until `process` exits or passes a limit. Return its error."""
    for pipe in filter(None, [process.stdout, process.stderr]):
        os.set_blocking(pipe.fileno(), False)
    deadline = time.monotonic() + timeout_seconds
    while True:
        has_exited = process.poll() is not None  # before the read, so none is missed
        drain_pipe(process.stdout, output)
        drain_pipe(process.stderr, stderr)
        if len(output) + len(stderr) > MAX_BYTES:
            return f"Output exceeded {MAX_BYTES} bytes"
        if has_exited:
            return None
        if time.monotonic() > deadline:
            return f"Timed out after {timeout_seconds} s"

        callback_start_time = time.monotonic()
        on_poll(output)
        deadline += time.monotonic() - callback_start_time
        time.sleep(POLL_INTERVAL_SECONDS)


def drain_pipe(pipe: IO[Any] | None, buffer: bytearray) -> None:
    """Read what has arrived. Never wait, as a leftover child could keep `pipe` open."""
    if pipe:
        while len(buffer) <= MAX_BYTES and (data := pipe.read(PIPE_READ_BYTES)):
            buffer += data


def decode_output(data: bytearray) -> str:
    return data.decode(errors="replace").replace("\r\n", "\n")


def build_child_environment() -> dict[str, str]:
    inherited = {
        name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ
    }
    return inherited | PYTHON_VARIABLES


def kill_process_group(process: subprocess.Popen[Any]) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # The whole group has already exited.
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


# ---- The network ---------------------------------------------------------------------

MAX_HEADER_CHARS = 3_000
PING_FALLBACK_PORT = 443
BINARY_BODY_TEXT = "[This is not text.]"


def authorize_connection(host: str, destination: str) -> list[str]:
    """Apply the network rules to `destination`, a URL or host. Return its IPs."""
    if not is_private_host(host):  # Ask before the DNS query, which sends data too.
        approve_destination(destination)
    ips = [str(address[0]) for *_, address in socket.getaddrinfo(host, None)]
    for ip in ips:
        if ipaddress.ip_address(ip).is_link_local:
            raise PermissionError(
                f"{host} resolves to the link-local address {ip}, "
                "which is blocked to protect cloud metadata endpoints"
            )
    if any(map(is_private_host, ips)):
        approve(
            f"{destination} is on this machine or a private network. Connect to it?"
        )
    return ips


def is_private_host(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:  # It is a name, not an IP address.
        return host == "localhost"


def approve_destination(destination: str) -> None:
    """Ask before a new destination gets a request that could carry private data."""
    context = CONTEXT.get()
    if context.private_sources and destination not in context.approved_destinations:
        sources = textwrap.shorten(", ".join(sorted(context.private_sources)), 200)
        approve(
            f"{destination}\nThe model has seen {sources}, and "
            "this request could carry private data. Send it?"
        )
    context.approved_destinations.add(destination)


def fetch_url(
    url: str, timeout_seconds: float = TIMEOUT_SECONDS
) -> tuple[httpx2.Response, bytes]:
    """GET `url`, with no proxy and no redirect. Return the response and its body."""
    if not url.startswith(("http://", "https://")):
        raise ValueError("url must start with http:// or https://")
    authorized_ips = authorize_connection(httpx2.URL(url).host, destination=url)
    if any(map(is_private_host, authorized_ips)):
        CONTEXT.get().private_sources.add(url)

    def reject_dns_rebinding(event: str, details: Any) -> None:
        """The client resolves the host again, and DNS may give a different answer."""
        if event == "connection.connect_tcp.complete":
            ip, *_ = details["return_value"].get_extra_info("server_addr")
            if ip not in authorized_ips:
                raise PermissionError(f"the host changed its address to {ip}")

    client = httpx2.Client(
        headers={"user-agent": "simple-agent/0.5"},
        timeout=timeout_seconds,
        trust_env=False,
    )
    # The client's timeout applies to each read, so it cannot stop endless headers.
    watchdog = threading.Timer(timeout_seconds + 1, client.close)
    watchdog.start()
    try:
        with client.stream(
            "GET", url, extensions={"trace": reject_dns_rebinding}
        ) as response:
            return response, read_response_body(response, timeout_seconds)
    finally:
        watchdog.cancel()
        client.close()


def read_response_body(response: httpx2.Response, timeout_seconds: float) -> bytes:
    deadline = time.monotonic() + timeout_seconds
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > MAX_BYTES:
            raise ValueError(f"the response exceeds the limit of {MAX_BYTES} bytes")
        if time.monotonic() > deadline:
            raise TimeoutError(f"the response exceeds the limit of {timeout_seconds} s")
    return bytes(body)


def format_response_head(response: httpx2.Response) -> str:
    lines = [f"HTTP {response.status_code} {response.reason_phrase}"]
    lines += [f"{name}: {value}" for name, value in response.headers.items()]
    return "\n".join(lines)[:MAX_HEADER_CHARS] + "\n\n"


def extract_page_text(
    response: httpx2.Response, body: bytes, raw: bool = False
) -> tuple[str, str]:
    """Return the body's text and its encoding. HTML loses its markup, unless `raw`."""
    text, encoding = decode_response(response, body)
    if "\0" in text:
        return BINARY_BODY_TEXT, "utf-8"
    if is_html(response) and not raw:
        text = bs4.BeautifulSoup(text, "html.parser").get_text(" ", strip=True)
    return text, encoding


def decode_response(response: httpx2.Response, body: bytes) -> tuple[str, str]:
    """Decode `body` in the encoding that the header, or else a <meta> tag, declares."""
    declared_encoding = response.charset_encoding
    if is_html(response) and not declared_encoding:
        detector = bs4.dammit.EncodingDetector
        declared_encoding = detector.find_declared_encoding(body, is_html=True)
    return decode_text(body, declared_encoding)


def is_html(response: httpx2.Response) -> bool:
    return "html" in response.headers.get("content-type", "")


def measure_tcp_latency(host: str, port: int) -> str:
    """Stand in for ping, on a machine that has no ping program."""
    start_time = time.perf_counter()
    socket.create_connection((host, port), timeout=3).close()
    elapsed_seconds = time.perf_counter() - start_time
    return f"A TCP connect to {host} port {port} took {elapsed_seconds:.4f} s"
