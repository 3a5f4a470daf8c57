import re

import pytest

from lessons.costs import TokenMeter, format_chart, run_lesson
from simple_agent import ask, connect, run
from tests.fake_provider import build_call_reply


@pytest.mark.parametrize(
    "usage",
    [
        {"input_tokens": 300, "input_tokens_details": {"cached_tokens": 100}},
        {"prompt_tokens": 300, "prompt_tokens_details": {"cached_tokens": 100}},
        {"prompt_token_count": 300, "cached_content_token_count": 100},
    ],
)
def test_cached_tokens_are_charted_for_each_api(usage):
    chart = format_chart([{"usage": {"input_tokens": 100}}, {"usage": usage}], 0.2)
    assert re.search(r"2 +300 +100 +400  \.{12}#{24}\n", chart) and "saved 20%" in chart


def test_no_saving_is_reported_without_a_cached_count():
    assert "saved" not in format_chart([{"usage": {"prompt_tokens": 9}}] * 2, 0.1)


def test_turn_ends_with_its_count_even_at_the_step_limit(server, run_agent, spec):
    server.script += [build_call_reply("list_files")] * 2
    result = run_agent("go", "--model", spec, "--max-steps=2", main=run_lesson)
    assert "so far" in result.err and "20 in, 10 out, 2 request(s)" in result.err


def test_reset_empties_the_context_and_keeps_the_totals(server, run_agent):
    server.script += ["one", "two"]
    result = run_agent(typed="a\nb\n/cost\n/reset\n/cost\n", main=run_lesson)
    assert result.err.count("tokens | 10 in, 5 out, 1 request(s)") == 2
    assert result.err.count("Total: 20 in, 10 out, 2 request(s)") == 2
    assert re.findall("Context: (.*)", result.err) == [
        "5 message(s), 15 tokens at the last reply",
        "1 message(s)",
    ]


def test_request_on_another_list_is_counted(server, capsys):
    messages = [{"role": "user", "content": "hi"}]
    meter = TokenMeter(messages)
    model = meter.count_requests(connect("chat:m"))

    def delegate():
        return ask(model, [{"role": "user", "content": "subtask"}], [])["content"]

    server.script += [build_call_reply("delegate"), "subagent's answer", "done"]
    meter.report_turns(run)(messages, model, {"delegate": delegate})
    assert "30 in, 15 out, 3 request(s)" in capsys.readouterr().err


def test_recorded_example_needs_no_model(run_agent):
    assert "--example" in run_agent(typed="hi\nHello\n", main=run_lesson).err
    assert "caching saved" in run_agent("--example", main=run_lesson).out


def test_recorded_example_offers_no_download(spawn_terminal):
    child = spawn_terminal("-m", "lessons.costs", "--example")
    assert child.expect(["caching saved", "no key"]) == 0


def test_cached_price_above_one_is_a_usage_error(run_agent):
    assert run_agent("--cached-price=2", main=run_lesson).status == 2
