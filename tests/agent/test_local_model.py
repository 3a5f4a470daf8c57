"""The local model: the real llama.cpp runtime, a tiny GGUF file and a loopback hub."""

import gc
import hashlib
import os
import re
import sys
from pathlib import Path

import httpx2
import pytest

from simple_agent import DEFAULT_LOCAL_MODEL, ask, ask_chat, connect, run
from tests.conftest import (
    AGENT_PATH,
    ROOT,
    is_process_alive,
    posix_only,
    run_interpreter,
    wait_until,
)
from tests.fake_provider import Handler, Server
from tests.tiny_model import write_tiny_model

pytest.importorskip("xllamacpp")
psutil = pytest.importorskip("psutil")
DOWNLOAD_PROMPT = r"MiniCPM5-2B \(1.6 GB, Apache-2.0 licence\).*\[y/N\]"


class HubHandler(Handler):
    """Serves one file at every path, as the Hugging Face Hub's /resolve/ does."""

    def do_HEAD(self):
        hub = self.server
        hub.paths.append(self.path)
        self.send_response(hub.status)
        self.send_header("x-repo-commit", DEFAULT_LOCAL_MODEL.revision)
        self.send_header("etag", hashlib.sha256(hub.data).hexdigest())
        self.send_header("content-length", hub.declared_size or len(hub.data))
        self.end_headers()

    def do_GET(self):
        if "/resolve/" not in self.path:
            return self.write_response(404, {})
        self.do_HEAD()
        self.wfile.write(self.server.data[:1000])
        self.server.is_downloading = True
        wait_until(lambda: not self.server.is_stalled)
        self.wfile.write(self.server.data[1000:])


@pytest.fixture
def model_file():
    return write_tiny_model(Path("tiny.gguf"))


@pytest.fixture
def hub(model_file):
    """A hub for child processes. huggingface_hub reads its settings on import."""
    with Server(HubHandler) as hub:
        hub.data, hub.declared_size = model_file.read_bytes(), None
        hub.paths, hub.status = [], 200
        hub.is_stalled = hub.is_downloading = False
        os.environ.update(HF_ENDPOINT=hub.url, HF_HOME=os.path.abspath("hf"))
        if os.name == "nt":  # Under Wine, creating a symlink is a silent no-op.
            os.environ["HF_HUB_DISABLE_SYMLINKS"] = "1"
        yield hub
        hub.is_stalled = False


def create_messages(text="hi"):
    return [{"role": "user", "content": text}]


def list_cached_models():
    return list(Path("hf").glob("hub/*/snapshots/*/*.gguf"))


def list_server_pids(parent_pid=None):
    children = psutil.Process(parent_pid).children()
    return [child.pid for child in children if "xllamacpp" in str(child.cmdline())]


def install_fake_runtime(source):
    """Make the server process import `source` in place of xllamacpp."""
    Path("fake").mkdir()
    Path("fake/xllamacpp.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join([os.path.abspath("fake"), str(ROOT)])}


def test_server_starts_responds_and_stops(model_file):
    existing_pids = set(list_server_pids())
    model = connect("local:tiny.gguf")
    (pid,) = set(list_server_pids()) - existing_pids
    assert model.func is ask_chat
    assert run(create_messages(), model, {}) == "ok"
    del model
    gc.collect()
    assert not psutil.pid_exists(pid)


def test_server_is_on_loopback_and_requires_its_key(model_file):
    client = connect("local:tiny.gguf").args[0]
    assert client.base_url.host == "127.0.0.1" and len(client.api_key) >= 32
    response = httpx2.post(
        client.base_url.join("chat/completions"),
        json={"messages": create_messages()},
        trust_env=False,
    )
    assert response.status_code == 401


def test_later_request_hits_the_prompt_cache(model_file):
    model, messages = connect("local:tiny.gguf"), create_messages("word " * 100)
    run(messages, model, {})
    usage = ask(model, messages + create_messages(), [])["usage"]
    cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
    assert cached_tokens >= messages[-1]["usage"]["prompt_tokens"]


def test_request_allows_one_call_for_each_reply(model_file, run_agent):
    result = run_agent("hi", "--model=local:tiny.gguf", "--wire")
    assert result.out == "ok\n" and '"parallel_tool_calls": false' in result.err


def test_reply_length_is_bounded(run_agent):
    write_tiny_model("endless.gguf", is_endless=True)
    result = run_agent("hi", "--model=local:endless.gguf")
    assert result.status == 1 and "did not finish (length)" in result.err
    assert result.err.count("ok") == 2048 // len("ok")


def test_context_overflow_is_reported_and_loses_no_message(model_file, run_agent):
    messages, long_text = [], "x" * 20_000
    stdin_text = f"hi\n{long_text}\n"
    result = run_agent("--model=local:tiny.gguf", typed=stdin_text, messages=messages)
    assert "exceeds the available context" in result.err and "/reset" in result.err
    assert [message["content"] for message in messages[:3]] == ["hi", "ok", long_text]


@pytest.mark.parametrize(
    ("length", "reason"),
    [(None, "no file bad.gguf"), (0, "corrupt"), (60_000, "corrupted or incomplete")],
)
def test_error_names_a_missing_or_corrupt_file(model_file, run_agent, length, reason):
    if length is not None:
        Path("bad.gguf").write_bytes(model_file.read_bytes()[:length])
    result = run_agent("hi", "--model=local:bad.gguf")
    assert result.status == 2 and reason in result.err and "bad.gguf" in result.err
    assert "Traceback" not in result.err


@posix_only
def test_illegal_instruction_error_names_avx2(model_file, run_agent):
    os.environ.update(install_fake_runtime("import signal; signal.raise_signal(4)"))
    result = run_agent("hi", "--model=local:tiny.gguf")
    assert result.status == 2 and "AVX2" in result.err


def test_dotenv_cannot_inject_code_into_the_server(model_file, run_agent):
    install_fake_runtime("open('injected', 'w')")
    Path(".env").write_text("PYTHONPATH=fake")
    Path("xllamacpp.py").write_text("open('injected', 'w')")
    assert run_agent("hi", "--model=local:tiny.gguf").out == "ok\n"
    assert not Path("injected").exists()


def test_missing_extra_names_the_install_command(run_agent, monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    result = run_agent("hi", "--model=local")
    assert result.status == 2 and '".[local]"' in result.err


def test_hosted_model_imports_neither_library(server):
    server.script.append("done")
    result = run_interpreter("-X", "importtime", AGENT_PATH, "hi")
    assert result.stdout == "done\n"
    assert not re.search("xllamacpp|huggingface_hub", result.stderr)


@pytest.mark.parametrize("module", ["simple_agent", "lessons.everything"])
def test_switching_models_leaves_one_server(model_file, spawn_terminal, module):
    if module == "lessons.everything":
        pytest.importorskip("rich")
    write_tiny_model("other.gguf", reply="yes")
    child = spawn_terminal("-m", module, "--model=local:tiny.gguf")
    child.expect("loading.*tiny.gguf.*you>")
    child.sendline("/model local:missing.gguf")
    child.expect("no file.*you>")
    child.sendline("/model local:other.gguf")
    child.expect("on this machine.*you>")
    assert len(list_server_pids(child.pid)) == 1
    child.sendline("hi")
    child.expect("yes.*you>")
    child.sendline("/model human")
    child.expect("play the model.*you>")
    assert list_server_pids(child.pid) == []


def test_server_survives_ctrl_c_and_exits_with_the_agent(model_file, spawn_terminal):
    child = spawn_terminal(AGENT_PATH, "--model=local:tiny.gguf")
    child.expect("you>")
    child.sendline("hi")  # The first request imports modules, which can swallow SIGINT.
    child.expect("ok.*you>")
    (pid,) = list_server_pids(child.pid)
    psutil.Process(pid).suspend()  # The next request blocks.
    child.sendline("hi")
    child.expect("waiting")
    child.sendintr()
    child.expect("Interrupted.*you>")
    psutil.Process(pid).resume()
    child.sendline("hi")
    child.expect("ok.*you>")
    child.kill(9)
    wait_until(lambda: not is_process_alive(pid))


def test_ctrl_c_cancels_the_load(model_file, spawn_terminal):
    env = install_fake_runtime("import time; open('loading', 'w'); time.sleep(60)")
    child = spawn_terminal(AGENT_PATH, "--model=human", **env)
    child.expect("you>")
    child.sendline("/model local:tiny.gguf")
    wait_until(Path("loading").exists)
    child.sendintr()
    child.expect("Interrupted.*you>")
    assert list_server_pids(child.pid) == []


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        ("local", "/{0}/resolve/{2}/{1}".format(*DEFAULT_LOCAL_MODEL)),
        ("local:owner/repo/file.gguf", "/owner/repo/resolve/main/file.gguf"),
    ],
)
def test_model_is_downloaded_once(hub, spec, path):
    assert run_interpreter(AGENT_PATH, "hi", "--model", spec).stdout == "ok\n"
    assert set(hub.paths) == {path}
    hub.paths.clear()
    assert run_interpreter(AGENT_PATH, "hi", "--model", spec).stdout == "ok\n"
    assert hub.paths == []


def test_only_the_first_run_prompts_for_the_download(hub, spawn_terminal):
    child = spawn_terminal(AGENT_PATH)
    child.expect(DOWNLOAD_PROMPT)
    assert hub.paths == []
    child.sendline("y")
    child.expect("100%.*you>")
    child.sendline("hi")
    child.expect("ok.*you>")

    hub.paths.clear()
    child = spawn_terminal(AGENT_PATH)
    child.expect("you>")
    assert b"model | local" in child.before and b"[y/N]" not in child.before
    assert run_interpreter(AGENT_PATH, "hi").stdout == "ok\n" and hub.paths == []


@pytest.mark.parametrize(
    ("answer", "status", "declared_size", "reason"),
    [
        ("", 200, None, "not downloaded. --model local"),
        ("y", 403, None, "download failed: 403"),
        ("y", 200, 10**18, "download failed: Not enough free disk space"),
    ],
)
def test_declined_or_failed_download_falls_back_to_human(
    hub, spawn_terminal, answer, status, declared_size, reason
):
    hub.status, hub.declared_size = status, declared_size
    child = spawn_terminal(AGENT_PATH)
    child.expect(DOWNLOAD_PROMPT)
    child.sendline(answer)
    child.expect(f"{reason}[^\n]*\n +model . human.*you>")
    assert list_cached_models() == [] and bool(hub.paths) == bool(answer)


def test_interrupted_download_is_not_cached_as_complete(hub, spawn_terminal):
    hub.is_stalled = True
    child = spawn_terminal(AGENT_PATH, "--model=local")
    wait_until(lambda: hub.is_downloading)
    child.sendintr()
    child.expect("Interrupted")
    assert child.wait() == 130 and list_cached_models() == []
    hub.is_stalled = False
    assert run_interpreter(AGENT_PATH, "hi", "--model=local").stdout == "ok\n"


def test_nothing_is_downloaded_without_a_terminal(hub):
    assert run_interpreter(AGENT_PATH, typed="hi\nHello\n").stdout == "Hello\n"
    result = run_interpreter(AGENT_PATH, "hi")
    assert result.returncode == 2 and "--model local" in result.stderr
    assert hub.paths == []


@pytest.mark.parametrize("spec", ["local", "local:owner/repo/file.gguf"])
def test_dotenv_alone_starts_no_download(hub, spawn_terminal, spec):
    Path(".env").write_text(f"AGENT_MODEL={spec}")
    assert run_interpreter(AGENT_PATH, "hi").returncode == 2
    spawn_terminal(AGENT_PATH).expect(r"Download it.*\[y/N\]")
    assert hub.paths == []


@pytest.mark.parametrize("name", ["HF_ENDPOINT", "HF_HOME"])
def test_dotenv_cannot_choose_the_hub_or_the_cache(hub, name):
    Path(".env").write_text(f"{name}={os.environ.pop(name)}")
    result = run_interpreter(AGENT_PATH, "hi", "--model=local")
    assert result.returncode == 2 and name in result.stderr
    assert hub.paths == []


def test_preflight_downloads_the_model(hub, workspace):
    (workspace / "calculator").mkdir()
    (workspace / "calculator/calculator.py").touch()
    result = run_interpreter("-m", "workshop.preflight", "--model=local")
    assert "ok    Model local" in result.stdout and len(list_cached_models()) == 1


@pytest.mark.parametrize("lesson", ["everything", "small_models", "streaming"])
def test_lesson_runs_on_the_local_model(model_file, lesson):
    if lesson == "everything":
        pytest.importorskip("rich")
    arguments = ["-m", f"lessons.{lesson}", "--model=local:tiny.gguf", "hi"]
    assert run_interpreter(*arguments).stdout == "ok\n"
