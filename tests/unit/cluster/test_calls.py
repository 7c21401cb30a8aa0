"""A gateway and a node of different releases must agree on the names that cross the wire."""

import inspect
import re
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path

from aenv_core.cluster import calls, codec, gateway


def released(kind):
    lines = Path(__file__).with_name("released-protocol.txt").read_text().splitlines()
    return {words[1]: words[2:] for words in map(str.split, lines) if words[0] == kind}


def parameters(method):
    _self, *others = inspect.signature(method).parameters.values()
    return [each.name + "=" * (each.kind == each.KEYWORD_ONLY) for each in others]


def members(kind):
    if is_dataclass(kind):
        return {field.name for field in fields(kind)}
    return {member.value for member in kind} if issubclass(kind, Enum) else set()


def test_calls_have_their_released_names_and_arguments():
    today = {name: parameters(method) for method, name in calls.WIRE_NAMES.items()}
    # Gateways send a later keyword only when a request uses it.
    today["Sandboxes.fork"].remove("labels=")
    today["Sandboxes.snapshot"].remove("terms=")
    assert today.items() >= released("call").items()


def test_values_and_errors_have_their_released_names_and_fields():
    for name, expected in released("type").items():
        assert members(codec._TYPES[name]) >= set(expected), name


def test_each_method_that_a_gateway_calls_has_a_name():
    source = "".join(path.read_text() for path in Path(gateway.__file__).parent.glob("*.py"))
    interfaces = "|".join(interface.__name__ for interface in calls.CALLS)
    called = set(re.findall(rf"\b(?:{interfaces})\.[a-z_]+", source))
    assert called == {method.__qualname__ for method in calls.WIRE_NAMES}
