"""Why a call missed a Dynamo cache entry: every guard that fails, with what it expected and what it met.

Dynamo itself stops at the first failure, and gives it as prose. So each guard is checked again here, alone.
"""

import ast
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from explorer.stock.breaks import first_line
from explorer.stock.guards import SHAPE_RELATION, Guard, first_source, guards_of, without_comment
from explorer.stock.places import plain_source

# Checks that keep no state between values, so they can be called outside their tree.
_ON_VALUES = {"EQUALS_MATCH", "NONE_MATCH", "NOT_NONE", "TRUE_MATCH", "FALSE_MATCH", "FLOAT_IS_NAN"}
_ON_LENGTHS = {"LENGTH_CHECK", "DICT_LENGTH"}
_ON_OBJECTS = {"TYPE_MATCH", "ID_MATCH"}
_STANDALONE = {"TENSOR_MATCH", *_ON_VALUES, *_ON_LENGTHS, *_ON_OBJECTS}
_LONGEST_VALUE = 80

_HINTS = {
    "number": "Pass {name} as a tensor, so that its value is an input of the graph.",
    "dtype": "Convert {name} to one dtype before the call.",
    "stride": "Call .contiguous() on {name} before the call.",
    "identity": "Create {name} once, outside the loop, and pass the same object each time.",
    "length": "Keep the length of {name} fixed, or stack its items into one tensor.",
    "mode": "Each grad mode needs a compilation of its own. Nothing needs mending if both are meant.",
}


@dataclass(frozen=True)
class Miss:
    source: str  # in Dynamo's spelling
    guard: str
    expected: Any
    actual: Any
    kind: str
    advice: str | None = None

    @property
    def hint(self) -> str | None:
        usual = _HINTS.get(self.kind)
        return self.advice or (usual.format(name=plain_source(self.source)) if usual else None)


def misses_of(manager: Any, frame_locals: Mapping[str, Any]) -> list[Miss]:
    """The failing guards of one entry. The one at which Dynamo stopped comes first."""
    if reason := getattr(manager, "invalidation_reason", None):
        return [_from_invalidation(reason)]
    verdict = manager.check_verbose(frame_locals)
    if verdict.result:
        return []
    complaint = without_comment(next(iter(verdict.verbose_code_parts), "a guard failed"))
    scope = {**(manager.closure_vars or {}), "L": frame_locals, "G": manager.global_scope["G"]}
    misses = list(_failing(manager, scope))
    culprit = first_source(complaint) or "L"
    misses.sort(key=lambda miss: miss.source != culprit)
    if not misses or misses[0].source != culprit:
        misses.insert(0, _from_complaint(complaint, culprit))
    return misses


def _failing(manager: Any, scope: dict[str, Any]) -> Iterator[Miss]:
    replaced: list[str] = []  # Checks below an object that has changed are meaningless, and unsafe on another type.
    for guard in guards_of(manager):
        if any(source in guard.source for source in replaced):
            continue
        try:
            if guard.kind == SHAPE_RELATION:
                yield from _shape_relation_misses(guard, scope)
            elif guard.kind in _STANDALONE and not guard.check(value := eval(guard.source, scope)):
                misses = list(_explain(guard, value))
                if any(miss.kind in ("type", "identity", "length", "rank") for miss in misses):
                    replaced.append(guard.source)
                yield from misses
        except Exception:  # The value is gone. Dynamo's own complaint covers that.
            continue


def _explain(guard: Guard, value: Any) -> Iterator[Miss]:
    text, wanted = str(guard), guard.code.rpartition(" == " if " == " in guard.code else " is ")[2]
    if guard.kind == "TENSOR_MATCH":
        yield from _tensor_misses(guard, value)
    elif guard.kind == "TYPE_MATCH":
        yield Miss(guard.source, text, guard.type_name, type(value).__name__, "type")
    elif guard.kind == "ID_MATCH":
        yield Miss(guard.source, text, "the same object", f"another {type(value).__name__}", "identity")
    elif guard.kind in _ON_LENGTHS:
        yield Miss(guard.source, text, int(wanted) if wanted.isdigit() else 0, len(value), "length")
    else:
        kind = "number" if type(value) in (int, float) else "value"
        yield Miss(guard.source, text, _plain(_literal(wanted)), _plain(value), kind)


def _tensor_misses(guard: Guard, value: Any) -> Iterator[Miss]:
    source, name = guard.source, guard.name
    if not isinstance(value, torch.Tensor):
        yield Miss(source, f"{name} is a tensor", "Tensor", type(value).__name__, "type")
        return
    wanted = {field: _literal(text) for field, text in guard.tensor.items()}
    misses = []
    if (dtype := str(value.dtype).removeprefix("torch.")) != wanted["dtype"]:
        misses.append(Miss(source, f"{name}.dtype == {wanted['dtype']}", wanted["dtype"], dtype, "dtype"))
    if value.requires_grad != (needed := wanted["requires_grad"]):
        misses.append(Miss(source, f"{name}.requires_grad == {needed}", needed, not needed, "requires_grad"))
    if value.ndim != (rank := len(wanted["size"])):
        misses.append(Miss(source, f"{name}.ndim == {rank}", rank, value.ndim, "rank"))
    else:
        misses += _size_misses(guard, wanted["size"], value) or _stride_misses(guard, wanted["stride"], value)
    yield from misses or [Miss(source, f"{name} has the same class, device and dispatch keys", None, None, "other")]


def _size_misses(guard: Guard, sizes: list[int | None], value: torch.Tensor) -> list[Miss]:
    name = guard.name
    advice = "Call torch._dynamo.mark_dynamic({}, {}) before the first call, or compile with dynamic=True."
    return [
        Miss(guard.source, f"{name}.shape[{dim}] == {size}", size, actual, "shape", advice.format(name, dim))
        for dim, (size, actual) in enumerate(zip(sizes, value.shape))
        if size not in (None, actual)
    ]


def _stride_misses(guard: Guard, strides: list[int | None], value: torch.Tensor) -> list[Miss]:
    actual = list(value.stride())
    if all(stride in (None, met) for stride, met in zip(strides, actual)):
        return []
    return [Miss(guard.source, f"{guard.name}.stride() == {strides}", strides, actual, "stride")]


def _shape_relation_misses(guard: Guard, scope: dict[str, Any]) -> Iterator[Miss]:
    if not eval(guard.code, scope):
        operand = re.search(re.escape(guard.source) + r"(\.\w+\(\)(\[\d+\])?)?", guard.code)
        actual = eval(operand[0], scope) if operand else None
        yield Miss(guard.source, str(guard), str(guard), _plain(actual), "shape")


def _from_invalidation(reason: str) -> Miss:
    """Dynamo drops an entry when an object that it guards by identity is freed."""
    source = first_source(reason) or "L"
    return Miss(source, f"{plain_source(source)} is the same object", "the same object", "another", "identity")


def _from_complaint(complaint: str, source: str) -> Miss:
    if "grad_mode" in complaint:
        enabled = torch.is_grad_enabled()
        return Miss("L", f"torch.is_grad_enabled() == {not enabled}", not enabled, enabled, "mode")
    return Miss(source, plain_source(first_line(complaint)), None, None, "other")


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _plain(value: Any) -> Any:
    """A JSON value that holds no tensor's contents."""
    if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str | float | torch.dtype | torch.device):
        return str(value)[:_LONGEST_VALUE]
    return type(value).__name__
