import threading

from lessons.parallel import run_in_parallel
from tests.fake_provider import Handler, Reply, Server
from tools import CONTEXT, TOOLS


def test_read_only_calls_run_concurrently(server, run_agent, spec):
    barrier = threading.Barrier(4, timeout=10)

    def ping(host: str) -> str:
        barrier.wait()
        return f"<{host}>"

    calls = [("ping", {"host": host}) for host in "abcd"]
    server.script += [Reply(calls=[calls[0], ("ping", {}), *calls[1:]]), "done"]
    tools, messages = {"ping": ping}, []
    run_agent(
        "go", "--model", spec, messages=messages, tools=tools, run=run_in_parallel
    )
    prefixes = [result["content"][:3] for result in messages[2:7]]
    assert prefixes == ["<a>", "Err", "<b>", "<c>", "<d>"]


def test_reads_wait_for_the_writes_before_them(server, run_agent):
    calls = []
    for text in "123":
        calls += [
            ("write_file", {"path": "a", "content": text}),
            *[("read_file", {"path": "a"})] * 10,
        ]
    server.script += [Reply(calls=calls), "done"]
    tools, messages = dict(TOOLS), []
    run_agent("go", messages=messages, tools=tools, run=run_in_parallel)
    results = [message for message in messages if message.get("name") == "read_file"]
    assert [result["content"] for result in results] == sorted("123" * 10)


class RecordingHandler(Handler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.write_response(200, b"page")


def test_approval_prompts_are_sequential(server, spawn_terminal):
    with Server(RecordingHandler) as site:
        site.paths = []
        server.script += [
            Reply(calls=[("curl", {"url": f"{site.url}/{path}"}) for path in "123"]),
            "done",
        ]
        child = spawn_terminal("-m", "lessons.parallel", "go")
        for path, answer in zip("123", "yny", strict=True):
            child.expect(rf"/{path} is on .*? \[y/N\] ")
            assert b"[y/N]" not in child.before
            child.sendline(answer)
        child.expect("done")
    assert site.paths == ["/1", "/3"]


def test_worker_threads_share_the_callers_context(server, run_agent, workspace):
    (workspace / "a").write_text("text")
    server.script += [Reply(calls=[("read_file", {"path": "a"})] * 2), "done"]
    run_agent("go", run=run_in_parallel)
    assert list(CONTEXT.get().seen_prefix_by_file.values()) == ["text"]
    assert CONTEXT.get().private_sources == {"a"}


def test_interrupt_leaves_a_result_for_every_call(server, run_agent):
    def raise_interrupt(message):
        if message["role"] == "tool":
            raise KeyboardInterrupt

    server.script.append(Reply(calls=[("list_files", {})] * 3))
    messages = []
    result = run_agent(
        "go", messages=messages, show=raise_interrupt, run=run_in_parallel
    )
    assert result.status == 130
    assert [result.get("is_error") for result in messages[2:5]] == [None, True, True]
