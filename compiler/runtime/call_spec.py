"""How an exported model is called: its signature, and the trees of its arguments and of its result."""

import contextlib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple

import torch

from compiler.bridge.containers import TREESPEC_PROTOCOL
from compiler.records.errors import ArgumentError
from compiler.runtime.constants import NotConstant, dump_constant, is_constant, load_constant
from compiler.runtime.trees import Describe, Node, describe_tree, flatten_argument

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_ANY_CALL = inspect.Signature([Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)])


class CallSpec(NamedTuple):
    """The trees of `(args, kwargs)` and of the result, as JSON that torch's `treespec_loads` reads too."""

    inputs: str
    outputs: str


def call_spec(inputs: Node, outputs: Node) -> CallSpec:
    return CallSpec(*(json.dumps([TREESPEC_PROTOCOL, tree]) for tree in (inputs, outputs)))


def signature_of(model: Callable[..., Any]) -> inspect.Signature:
    with contextlib.suppress(TypeError, ValueError):
        return inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    return _ANY_CALL


def dump_signature(signature: inspect.Signature) -> list[dict[str, Any]]:
    rows = []
    for parameter in signature.parameters.values():
        row: dict[str, Any] = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not Parameter.empty:
            row["optional"] = True
            with contextlib.suppress(NotConstant):
                row["default"] = dump_constant(parameter.default, to_compare=True)
        rows.append(row)
    return rows


def describe_arguments(
    signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any], describe: Describe
) -> Node:
    def group(kind: str, context: Any, names: Sequence[str], children: list[Node]) -> Node:
        return {"type": f"builtins.{kind}", "context": json.dumps(context), "labels": names, "children_spec": children}

    def trees(names: Sequence[str], values: Any) -> list[Node]:
        return [describe_tree(value, name, describe, is_argument=True) for name, value in zip(names, values)]

    names, keys = _positional_names(signature, len(args)), list(kwargs)
    both = [group("tuple", None, names, trees(names, args)), group("dict", keys, keys, trees(keys, kwargs.values()))]
    return group("tuple", None, ["args", "kwargs"], both)


class Binder:
    """Finds the tensors in a call, which may pass by name what the example passed by position, or the reverse."""

    def __init__(self, parameters: list[dict[str, Any]], inputs: Node) -> None:
        self.signature = inspect.Signature(list(map(_load_parameter, parameters)))
        self._defaults = {row["name"]: row["default"] for row in parameters if "default" in row}
        args, kwargs = inputs["children_spec"]
        self._trees = dict(zip(args["labels"] + kwargs["labels"], args["children_spec"] + kwargs["children_spec"]))
        self._positional_count, self._keywords = len(args["labels"]), kwargs["labels"]
        self._keywords_are_ordered = kwargs.get("ordered", True)

    def tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if len(args) == self._positional_count and list(kwargs) == self._keywords:
            values = [*args, *kwargs.values()]
        else:
            values = self._rearranged(args, kwargs)
        tensors: list[torch.Tensor] = []
        for (name, tree), value in zip(self._trees.items(), values):
            flatten_argument(tree, value, name, tensors)
        return tensors

    def _rearranged(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{error}; the model was exported with {self._listed()}") from None
        given = dict(zip(_positional_names(self.signature, len(args)), args)) | kwargs
        for name, value in given.items():
            if name not in self._trees and not (name in self._defaults and is_constant(value, self._defaults[name])):
                raise ArgumentError(f"argument {name} was not given at export, which had {self._listed()}")
        for name in self._trees:
            if name not in given and name not in self._defaults:
                raise ArgumentError(f"argument {name} is missing; the model was exported with {self._listed()}")
        extra = [
            [name for name in names if name not in self.signature.parameters] for names in (self._keywords, kwargs)
        ]
        if self._keywords_are_ordered and extra[0] != extra[1]:
            raise ArgumentError(f"arguments {', '.join(extra[0])} must come in this order, as the model iterates them")
        return [given[name] if name in given else load_constant(self._defaults[name]) for name in self._trees]

    def _listed(self) -> str:
        return f"the arguments ({', '.join(self._trees)})"


def _positional_names(signature: inspect.Signature, count: int) -> list[str]:
    parameters = signature.parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL][:count]
    rest = next((parameter.name for parameter in parameters if parameter.kind is Parameter.VAR_POSITIONAL), "args")
    return names + [f"{rest}[{position}]" for position in range(count - len(names))]


def _load_parameter(row: dict[str, Any]) -> Parameter:
    default = load_constant(row["default"]) if "default" in row else ... if row.get("optional") else Parameter.empty
    return Parameter(row["name"], getattr(Parameter, row["kind"]), default=default)
