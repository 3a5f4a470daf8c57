"""Which connections need approval. DNS and the clients are stubs: nothing is sent."""

import dataclasses
import ipaddress
from types import SimpleNamespace

import httpx2
import pytest

import tools
from tests.conftest import call_tool, run_source
from tests.fake_provider import build_call_reply

PUBLIC_IP = "93.184.215.14"
URL = "http://site.test/"


@pytest.fixture(autouse=True)
def network(workspace, monkeypatch):
    """Record each question, DNS query and connection in `events`, in order."""
    network = SimpleNamespace(events=[], questions=[], ips=[PUBLIC_IP])
    network.is_approved = True

    def record_question(question):
        network.events.append("ask")
        network.questions.append(question)
        if not network.is_approved:
            raise PermissionError("the user said no")

    def resolve_host(host, port):
        network.events.append("resolve")
        try:
            ips = [str(ipaddress.ip_address(host))]
        except ValueError:
            ips = network.ips
        return [(0, 0, 0, "", (ip, 0)) for ip in ips]

    def record_connection(*args):
        network.events.append("connect")
        return httpx2.Response(200, text="hello")

    def create_client(**options):
        return httpx2.Client(transport=httpx2.MockTransport(record_connection))

    # Only tools.py uses these stubs, so a test can still reach the fake provider.
    stubs = {
        "socket": SimpleNamespace(getaddrinfo=resolve_host),
        "httpx2": SimpleNamespace(URL=httpx2.URL, Client=create_client),
        "measure_tcp_latency": record_connection,
    }
    for name, stub in stubs.items():
        monkeypatch.setattr(tools, name, stub)
    monkeypatch.setattr(tools.shutil, "which", lambda program: None)
    context = dataclasses.replace(tools.CONTEXT.get(), approval_handler=record_question)
    with tools.CONTEXT.set(context):
        yield network


@pytest.fixture(params=["curl", "ping"])
def connect_to(request):
    """Parametrize the test over the network tools."""

    def connect_to(host):
        if request.param == "ping":
            return call_tool("ping", host=host)
        return call_tool("curl", url=str(httpx2.URL(scheme="http", host=host)))

    return connect_to


@pytest.fixture
def private_data(workspace, network):
    (workspace / "diary.txt").write_text("hunter2")
    tools.read_file("diary.txt")


def test_public_host_needs_no_approval_before_private_data(network, connect_to):
    network.ips = [PUBLIC_IP, "2606:2800::1"]
    tools.list_files()
    tools.write_file("new.txt", "The model wrote this")
    connect_to("site.test")
    connect_to("other.test")
    assert network.events == ["resolve", "connect"] * 2


def test_approval_precedes_the_dns_query(network, private_data, connect_to):
    connect_to("hunter2.site.test")
    assert network.events == ["ask", "resolve", "connect"]
    (question,) = network.questions
    assert "hunter2.site.test" in question and "diary.txt" in question


@pytest.mark.parametrize("host", ["hunter2.site.test", "localhost.test", PUBLIC_IP])
def test_denial_sends_nothing_and_is_not_cached(
    network, private_data, connect_to, host
):
    network.is_approved = False
    for _ in range(2):
        assert "the user said no" in connect_to(host)
    assert network.events == ["ask", "ask"]


def test_approved_destination_needs_no_second_approval(
    network, private_data, connect_to
):
    connect_to("site.test")
    connect_to("site.test")
    assert network.events.count("ask") == 1 and network.events.count("connect") == 2


@pytest.mark.parametrize(
    "url",
    [f"{URL}?q=hunter2", f"{URL}hunter2", "http://hunter2@site.test/"]
    + ["http://site.test:8080/", "http://hunter2.site.test/"],
)
def test_approval_covers_only_the_exact_url(network, private_data, url):
    tools.ping("site.test")
    tools.curl(URL)
    network.questions.clear()
    tools.curl(url)
    (question,) = network.questions
    assert url in question


def test_url_fetched_before_private_data_may_be_fetched_again(network, workspace):
    tools.curl(URL)
    (workspace / "diary.txt").write_text("hunter2")
    tools.read_file("diary.txt")
    tools.curl(URL, offset=1)
    assert network.questions == []


def test_script_output_is_private_data(network):
    run_source("print('hunter2')")
    network.events.clear()
    tools.curl(URL)
    assert network.events == ["ask", "resolve", "connect"]


def test_page_from_a_private_address_is_private_data(network):
    tools.curl("http://10.0.0.1/")
    network.events.clear()
    tools.curl(URL)
    assert network.events == ["ask", "resolve", "connect"]


@pytest.mark.parametrize(("piped_text", "question_count"), [("hunter2", 1), ("", 0)])
def test_piped_text_is_private_data(
    network, server, run_agent, piped_text, question_count
):
    server.script += [build_call_reply("curl", url=URL), "done"]
    assert run_agent("go", typed=piped_text).status == 0
    assert network.events == ["ask"] * question_count + ["resolve", "connect"]


def test_reset_clears_private_data_and_approvals(network, private_data):
    tools.curl(URL)
    tools.CONTEXT.get().reset()
    tools.curl("http://other.test/")
    assert len(network.questions) == 1
    tools.read_file("diary.txt")
    tools.curl(URL)
    assert len(network.questions) == 2


@pytest.mark.parametrize(
    "ip",
    ["127.0.0.1", "10.0.0.1", "::1", "0.0.0.0", "100.64.0.1", "fd00::1"]
    + ["::ffff:192.168.0.1"],
)
def test_private_address_always_needs_approval(network, connect_to, ip):
    network.ips = [PUBLIC_IP, ip]
    for host in "site.test", ip, ip:
        network.events.clear()
        connect_to(host)
        assert network.events[-3:] == ["resolve", "ask", "connect"]

    network.is_approved = False
    network.events.clear()
    assert "the user said no" in connect_to(ip)
    assert "connect" not in network.events


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_private_host_needs_only_one_approval(network, private_data, connect_to, host):
    network.ips = ["127.0.0.1"]
    connect_to(host)
    assert network.events == ["resolve", "ask", "connect"]


@pytest.mark.parametrize("ip", ["169.254.1.1", "fe80::1", "::ffff:169.254.1.1"])
def test_link_local_address_is_blocked_despite_approval(network, connect_to, ip):
    network.ips = [PUBLIC_IP, ip]
    for host in "site.test", ip:
        assert "link-local" in connect_to(host)
    assert "connect" not in network.events
