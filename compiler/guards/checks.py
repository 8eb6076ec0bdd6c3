"""The checks that a guard can make on a source."""

import enum
import math
import re
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import numpy
import torch

from compiler.guards.sources import Source, label_of, name_of
from compiler.records.location import Location
from compiler.records.privacy import is_private


class Check(enum.Enum):
    """Each value is the check as Python, with the source's value as {0} and the expected value as {1}."""

    TYPE = "type({0}) is {1}"
    IDENTITY = "{0} is {1}"
    ALIAS = "{1} is {0}"  # the expected value is another source
    NO_ALIAS = "{0} is not {1}"
    EQUAL = "{0} == {1}"  # of a value whose type cannot vary
    VALUE = "type({0}) is type({1}) and {0} == {1}"
    BITS = "same_constant({0}, {1})"
    TRUE = "{0}"
    FALSE = "not {0}"
    HAS = "{1} in {0}"
    LACKS = "{1} not in {0}"
    TENSOR = "a tensor"  # the expected value is a TensorFacts, which `spell_out` turns into simple guards

    __hash__ = object.__hash__  # Enum's own is written in Python, and each guard is looked up by its check


class TensorFacts(NamedTuple):
    """What a graph assumes about an input. `shape` and `strides` are None when other guards cover them."""

    kind: type
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    shape: tuple[int, ...] | None
    strides: tuple[int, ...] | None


class Guard(NamedTuple):
    check: Check
    source: Source
    expected: Any
    location: Location | None
    topic: str = ""  # what kind of change a failure is, where the check alone does not tell

    def text(self, literals: Container[str] = ()) -> str:
        label, expected = self.source.label, self.expected
        match self.check:
            case Check.TENSOR:
                shape = "" if expected.shape is None else f" of shape {list(expected.shape)}"
                grad = " that requires grad" if expected.requires_grad else ""
                dtype = str(expected.dtype).removeprefix("torch.")
                return f"{label} is {'an' if dtype[0] == 'i' else 'a'} {dtype} tensor{shape} on {expected.device}{grad}"
            case Check.TYPE:
                return f"type({label}) is {name_of(expected)}"
            case Check.IDENTITY:
                return f"{label} is {name_of(expected)}"
            case Check.ALIAS | Check.NO_ALIAS:
                return f"{label} is {'' if self.check is Check.ALIAS else 'not '}{expected.label}"
            case Check.TRUE:
                return label
            case Check.FALSE:
                return f"not {label}"
            case Check.HAS | Check.LACKS:
                verb = "has" if self.check is Check.HAS else "has no"
                return f"{label or 'globals()'} {verb} {label_of(expected, literals)}"
        return f"{label} == {expected.label if type(expected) is Source else name_of(expected, literals)}"

    def holds_private_text(self, literals: Container[str]) -> bool:
        """Whether the trace has learnt, by this guard, a string that a report may not show."""
        expected = self.expected.value if type(self.expected) is Source else self.expected
        if type(expected) is numpy.ndarray:
            return expected.dtype.kind in "USV"
        return type(expected) in (re.Match, re.Pattern) or is_private(expected, literals)


def guards_that_read(sources: Iterable[Source], guards: Iterable[Guard]) -> list[Guard]:
    """Those whose outcome may depend on one of the sources."""
    depends = dict.fromkeys(sources, True)

    def reads(source: Source) -> bool:
        if source not in depends:
            depends[source] = any(map(reads, source.operands))
        return depends[source]

    return [each for each in guards if reads(each.source) or (type(each.expected) is Source and reads(each.expected))]


def tensor_conditions(facts: TensorFacts) -> list[tuple[str, str, Any, str]]:
    """(template, the words after the tensor's name, expected value, topic) for each fact, cheapest first."""
    conditions: list[tuple[str, str, Any, str]] = [
        ("{0}.dtype is {1}", ".dtype", facts.dtype, "dtype"),
        ("{0}.layout is {1}", ".layout", torch.strided, "layout"),
        ("{0}.requires_grad is {1}", ".requires_grad", facts.requires_grad, "requires_grad"),
        ("{0}.is_cpu" if facts.device.type == "cpu" else "{0}.device == {1}", ".device", facts.device, "device"),
        ("not {0}.is_neg()", ".is_neg()", False, "layout"),
    ]
    if facts.dtype.is_complex:
        conditions.append(("not {0}.is_conj()", ".is_conj()", False, "layout"))
    if facts.shape is not None:
        conditions.append(("{0}.shape == {1}", ".shape", facts.shape, "shape"))
    if facts.shape:
        conditions.append(("{0}.stride() == {1}", ".stride()", facts.strides, "stride"))
    return conditions


def check_for(constant: Any) -> Check:
    """The cheapest check that tells `constant` from every value of another type or other bits."""
    kind = type(constant)
    if constant is None or kind in (bool, torch.dtype, torch.layout):
        return Check.IDENTITY
    if kind in (int, str, bytes, torch.device) or (kind is float and constant != 0 and not math.isnan(constant)):
        return Check.VALUE
    return Check.BITS


def same_constant(left: Any, right: Any) -> bool:
    """Equal in type and in bits: 1 is not 1.0, 0.0 is not -0.0, and NaN is NaN."""
    if left is right:
        return True
    kind = type(left)
    if kind is not type(right):
        return False
    if kind is float:
        return (left == right and math.copysign(1, left) == math.copysign(1, right)) or (
            left != left and right != right
        )
    if kind is complex:
        return same_constant(left.real, right.real) and same_constant(left.imag, right.imag)
    if kind is tuple or kind is list:
        return len(left) == len(right) and all(map(same_constant, left, right))
    if kind is range:
        return left.start == right.start and left.stop == right.stop and left.step == right.step
    if kind is slice:
        return same_constant((left.start, left.stop, left.step), (right.start, right.stop, right.step))
    if kind is frozenset:
        return same_constant(list(left), list(right))
    if issubclass(kind, numpy.ndarray | numpy.generic):
        return (left.dtype, left.shape) == (right.dtype, right.shape) and left.tobytes() == right.tobytes()
    return bool(left == right)


def all_distinct(objects: tuple) -> bool:
    return len(set(map(id, objects))) == len(objects)
