"""How a function becomes a tool: its schema, its arguments and its result."""

import asyncio
import contextvars
import dataclasses
import datetime
import functools
import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import httpx2
import pydantic
import pytest
from pydantic import Field

from simple_agent import ErrorText, describe, run
from tests.agent.helpers import ScriptedModel, dispatch_to, start_conversation
from tests.fake_provider import Handler, Server


def double_number(number: int) -> int:
    """Double a number."""
    return number * 2


async def double_number_async(number: int) -> int:
    return number * 2


def multiply_number(number: int, factor: int) -> int:
    return number * factor


@dataclasses.dataclass
class Multiplier:
    factor: int

    def __call__(self, number: int) -> int:
        return number * self.factor


def get_parameters(tool):
    return describe("tool", tool)["parameters"]


@pytest.mark.parametrize(
    "tool",
    [
        double_number,
        double_number_async,
        functools.partial(multiply_number, factor=2),
        functools.cache(double_number),
        Multiplier(2).__call__,
        lambda number: number * 2,
    ],
)
def test_any_callable_is_a_tool(tool):
    assert list(get_parameters(tool)["properties"]) == ["number"]
    assert dispatch_to(tool, number=21) == "42"


def test_example_in_the_docstring_of_describe_is_accurate():
    def roll(sides: int):
        """The docstring."""

    documented_schema = json.loads(describe.__doc__.partition("\n\n")[2])
    schema = describe("roll", roll)
    del schema["parameters"]["additionalProperties"]
    assert schema == documented_schema


def test_parameters_attribute_replaces_the_type_hints():
    def echo_arguments(**arguments):
        return arguments

    echo_arguments.parameters = {
        "type": "object",
        "properties": {"x-y": {"type": "string"}},
    }
    model = ScriptedModel("done")
    run(start_conversation(), model, {"echo": echo_arguments})
    assert model.sent_schemas[0][0]["parameters"] == echo_arguments.parameters
    assert dispatch_to(echo_arguments, **{"x-y": "1"}) == '{"x-y": "1"}'


def test_arguments_of_a_partial_are_hidden_and_cannot_be_overridden():
    tool = functools.partial(multiply_number, factor=4321)
    assert "4321" not in str(describe("tool", tool))
    assert isinstance(dispatch_to(tool, number=1, factor=2), ErrorText)


def test_argument_is_converted_to_the_parameter_type():
    assert dispatch_to(double_number, number="3") == "6"


def test_validation_error_inside_a_tool_is_not_attributed_to_the_arguments():
    result = dispatch_to(lambda: pydantic.TypeAdapter(int).validate_python("x"))
    assert "(ValidationError)" in result
    assert "for call" not in result


# ---- Defaults


def use_field_default(language: str = Field("Frisian", description="The target.")):
    return language


def use_default_factory(language: str = Field(default_factory=lambda: "Frisian")):
    return language


def use_annotated(language: Annotated[str, Field(description="Target.")] = "Frisian"):
    return language


@pytest.mark.parametrize(
    "tool", [use_field_default, use_default_factory, use_annotated]
)
def test_omitted_argument_gets_the_fields_default(tool):
    assert dispatch_to(tool) == "Frisian"
    assert dispatch_to(tool, language="Dutch") == "Dutch"
    assert "required" not in get_parameters(tool)


def test_field_without_a_default_is_required_and_keeps_its_constraints():
    def roll(sides: int = Field(gt=0, description="The number of sides.")):
        return sides

    parameters = get_parameters(roll)
    assert parameters["required"] == ["sides"]
    assert parameters["properties"]["sides"]["description"] == "The number of sides."
    assert "Field required" in dispatch_to(roll)
    assert "greater than 0" in dispatch_to(roll, sides=0)


def test_plain_default_is_passed_unchanged_and_is_not_in_the_schema():
    default = ["hunter2"]

    def is_default(values: list[str] = default):
        return values is default

    assert dispatch_to(is_default) == "true"
    assert "hunter2" not in str(get_parameters(is_default))


# ---- Annotations and parameter names

TYPE_CHECKING_SOURCE = """
import dataclasses
import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from decimal import Decimal

@dataclasses.dataclass(frozen=True)
class Point:
    x: int

def get_x(point: Point) -> Decimal:
    return point.x

def get_scaled_x(point: Point, factor: Decimal) -> list[Decimal]:
    return point.x * factor

class Reader:
    def __call__(self, point: Point) -> Decimal:
        return point.x

cached = functools.cache(get_x)
partial = functools.partial(get_scaled_x, factor=1)
instance = Reader()
method = instance.__call__
"""


@pytest.fixture(params=["", "from __future__ import annotations"])
def user_module(request, monkeypatch):
    """A module that imports Decimal only under TYPE_CHECKING."""
    Path("user_module.py").write_text(request.param + TYPE_CHECKING_SOURCE)
    module_spec = importlib.util.spec_from_file_location(
        "user_module", "user_module.py"
    )
    module = importlib.util.module_from_spec(module_spec)
    monkeypatch.setitem(sys.modules, "user_module", module)
    module_spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("name", ["get_x", "cached", "partial", "method", "instance"])
def test_only_the_annotations_of_settable_parameters_are_evaluated(user_module, name):
    tool = getattr(user_module, name)
    assert get_parameters(tool)["required"] == ["point"]
    assert dispatch_to(tool, point={"x": "7"}) == "7"


def test_error_names_an_undefined_parameter_type(user_module):
    with pytest.raises(Exception, match="Decimal"):
        describe("tool", user_module.get_scaled_x)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name", ["json", "schema", "_x", "copy", "model_config", "self", "argument_x"]
)
def test_parameter_may_have_a_name_that_pydantic_reserves(name):
    namespace = {}
    exec(f"def tool({name}: int): return {name} + 1", namespace)
    tool = namespace["tool"]
    assert list(get_parameters(tool)["properties"]) == [name]
    assert dispatch_to(tool, **{name: "1"}) == "2"
    assert f"\n{name}\n  Field required" in dispatch_to(tool)


# ---- Arguments that arrive as JSON strings


@pytest.mark.parametrize(
    ("annotation", "argument", "expected"),
    [
        (list[int], "[1, 2]", [1, 2]),
        (list[int] | None, "[1]", [1]),
        (Sequence[str], '["a"]', ["a"]),
        (tuple[int, int], "[1, 2]", (1, 2)),
        (dict[str, int], '{"a": 1}', {"a": 1}),
        (Multiplier, '{"factor": 2}', Multiplier(2)),
        (str, "[1, 2]", "[1, 2]"),
        (str | list[int], "[1, 2]", "[1, 2]"),
        (list[str], ["[1]"], ["[1]"]),
    ],
)
def test_json_string_is_decoded_only_if_the_type_rejects_strings(
    annotation, argument, expected
):
    received_values = []

    def record_value(value: annotation):
        received_values.append(value)

    dispatch_to(record_value, value=argument)
    assert received_values == [expected]


@pytest.mark.parametrize("argument", ["[1, 2", "one", '["one"]', "[NaN]", "7"])
def test_string_that_is_not_a_valid_list_is_rejected(argument):
    def sum_numbers(numbers: list[float]):
        return sum(numbers)

    result = dispatch_to(sum_numbers, numbers=argument)
    assert isinstance(result, ErrorText)
    assert "numbers" in result


# ---- Results


class City(pydantic.BaseModel):
    name: str


@pytest.mark.parametrize(
    ("tool", "expected"),
    [
        (lambda: {"city": "Köln", "rain": None}, '{"city": "Köln", "rain": null}'),
        (lambda: Multiplier(2), '{"factor": 2}'),
        (lambda: [City(name="Oslo")], '[{"name": "Oslo"}]'),
        (lambda: (number for number in range(3)), "[0, 1, 2]"),
        (lambda: {"a"}, '["a"]'),
        (lambda: {"a": 1}.keys(), '["a"]'),
        (lambda: range(2), "[0, 1]"),
        (lambda: {"day": datetime.date(2020, 1, 2)}, '{"day": "2020-01-02"}'),
        (lambda: 'Say "hi"\n', 'Say "hi"\n'),
        (lambda: b"text", "text"),
        (lambda: [], "[]"),
        (lambda: 0, "0"),
        (lambda: "", "(empty)"),
    ],
)
def test_structured_result_is_json_and_text_is_unchanged(tool, expected):
    assert dispatch_to(tool) == expected


@pytest.mark.parametrize("output", [object(), b"\xff", "\ud800", ["\ud800"]], ids=ascii)
def test_result_with_no_json_form_is_still_a_success(output):
    result = dispatch_to(lambda: output)
    assert not isinstance(result, ErrorText)
    assert result.encode()


def test_exception_in_a_generator_fails_the_call():
    def generate_rows():
        yield 1
        raise KeyError("row")

    result = dispatch_to(generate_rows)
    assert isinstance(result, ErrorText)
    assert "'row' (KeyError)" in result


# ---- Async tools


class PathHandler(Handler):
    def do_GET(self):
        self.write_response(200, self.path.encode())


def test_async_tool_can_reuse_a_client_across_calls():
    client = httpx2.AsyncClient(trust_env=False)

    async def fetch_page(path: str) -> str:
        return (await client.get(page_server.url + path)).text

    with Server(PathHandler) as page_server:
        results = [dispatch_to(fetch_page, path=path) for path in ("/a", "/b", "/c")]
        dispatch_to(client.aclose)
    assert results == ["/a", "/b", "/c"]


def test_async_tool_sees_the_callers_current_context():
    variable = contextvars.ContextVar("variable")

    async def get_value():
        return variable.get()

    for value in "first", "second":
        with variable.set(value):
            assert dispatch_to(get_value) == value


def test_async_tool_works_after_another_one_fails():
    async def raise_route_error():
        await asyncio.sleep(0)
        raise ValueError("no route")

    assert dispatch_to(raise_route_error) == "Error: no route (ValueError)"
    assert dispatch_to(double_number_async, number=1) == "2"
