"""Nested arguments and results: their structure as JSON, and the way between a value and its flat tensors.

A node has the keys of torch's serialised `TreeSpec` ("type", "context", "children_spec"), and these of our own:

    tensor, dtype, shape   a leaf that is the library's input or output with this number
    number                 a leaf that the library returns as a tensor with no dimensions
    constant               a leaf that is always this value
    exact                  a container's context, with its types
    labels                 how to reach each child, such as "['image']" or ".mask"
    ordered                false on a dict among the arguments, if the order of its keys makes no difference
    module                 where a class was registered, if its name says so anyway
"""

import contextlib
import importlib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from compiler.bridge.containers import Container, container_named, container_of, registration_code
from compiler.records.errors import ArgumentError, ExportError
from compiler.runtime.constants import NotConstant, dump_constant, is_constant, load_constant

Node = dict[str, Any]
# Gives our own keys for a value that the library takes or returns, and None for any other value.
Describe = Callable[[Any, str], Node | None]

MAPPINGS = ("builtins.dict", "collections.OrderedDict")


def leaf_node(**facts: Any) -> Node:
    return {"type": None, "context": None, "children_spec": [], **facts}


def describe_tree(value: Any, label: str, describe: Describe, is_argument: bool) -> Node:
    if (facts := describe(value, label)) is not None:
        return leaf_node(**facts)
    kind = type(value)
    container = container_of(kind)
    if container is None:
        with contextlib.suppress(NotConstant):
            return leaf_node(constant=dump_constant(value, to_compare=is_argument))
    if container is None or container.name is None:
        raise ExportError(
            f"{label} is a {kind.__name__}, which has no name for serialisation, so an exported library could not "
            f"find the class again. Register it, before both export and load, under a name that will not change: "
            f"{registration_code(kind, f'my_project.{kind.__name__}')}"
        )
    children, context = container.flatten(value)
    children = list(children)
    labels = _labels(container, value, len(children))
    node = {"type": container.name, **_dump_context(container, context, label, is_argument), "labels": labels}
    if container.name == f"{kind.__module__}.{kind.__name__}" and kind.__module__ not in ("builtins", "__main__"):
        node["module"] = kind.__module__
    node["children_spec"] = [
        describe_tree(child, label + step, describe, is_argument) for step, child in zip(labels, children)
    ]
    return node


def map_tree(value: Any, change: Callable[[Any], Any], finish: Callable[[Any], Any] = lambda copy: copy) -> Any:
    """A copy of nested containers. `change` gets each leaf in the order of `describe_tree`, `finish` each copy."""
    container = container_of(type(value))
    if container is None:
        return change(value)
    children, context = container.flatten(value)
    return finish(container.unflatten([map_tree(child, change, finish) for child in children], context))


def require_containers(node: Node) -> None:
    """Check that this process can build every container of a tree."""
    name = node["type"]
    if name is not None and container_named(name) is None and "module" in node:
        with contextlib.suppress(ImportError):  # libraries such as transformers register their classes on import
            importlib.import_module(node["module"])
    if name is not None and container_named(name) is None:
        raise ExportError(
            f"the model uses a container that was registered with serialized_type_name={name!r}; "
            "register a class under that name before loading it"
        )
    for child in node["children_spec"]:
        require_containers(child)


def flatten_argument(node: Node, value: Any, label: str, tensors: list[torch.Tensor]) -> None:
    """Add the tensors in `value` to `tensors`, if all else about it is as `node` says."""
    if "tensor" in node:
        if not isinstance(value, torch.Tensor):
            raise ArgumentError(f"argument {label} must be a tensor, but is {_a(value)}")
        tensors.append(value)
    elif "constant" in node:
        if not is_constant(value, node["constant"]):
            wanted = load_constant(node["constant"])
            raise ArgumentError(f"argument {label} must be {wanted!r}, as it was at export, but is {_a(value)}")
    else:
        for child, step, item in zip(node["children_spec"], node["labels"], _children(node, value, label)):
            flatten_argument(child, item, label + step, tensors)


def build_result(node: Node, tensors: list[torch.Tensor]) -> Any:
    if "tensor" in node:
        return tensors[node["tensor"]]
    if "number" in node:
        return tensors[node["number"]].item()
    if "constant" in node:
        return load_constant(node["constant"])
    container = container_named(node["type"])
    assert container is not None
    context = load_constant(node["exact"])
    children = [build_result(child, tensors) for child in node["children_spec"]]
    return container.unflatten(children, container.load_context(context) if container.load_context else context)


def _children(node: Node, value: Any, label: str) -> list[Any]:
    container = container_of(type(value))
    if container is None or container.name != node["type"]:
        wanted = node["type"].removeprefix("builtins.")
        raise ArgumentError(f"argument {label} must have the structure of a {wanted}, but is {_a(value)}")
    children, context = container.flatten(value)
    children = list(children)
    if not is_constant(container.dump_context(context) if container.dump_context else context, node["exact"]):
        if node["type"] in MAPPINGS:
            return _by_key(node, value, label)
        wanted = load_constant(node["exact"])
        raise ArgumentError(f"argument {label} must have the structure {wanted!r}, but has {context!r}")
    if len(children) != len(node["children_spec"]):
        raise ArgumentError(f"argument {label} must have {len(node['children_spec'])} items, but has {len(children)}")
    return children


def _by_key(node: Node, mapping: Mapping[Any, Any], label: str) -> list[Any]:
    keys = load_constant(node["exact"])
    if set(keys) != set(mapping):
        raise ArgumentError(f"argument {label} must have the keys {keys}, but has {list(mapping)}")
    if node.get("ordered", True):
        raise ArgumentError(f"argument {label} must have its keys in the order {keys}, because the model iterates it")
    return [mapping[key] for key in keys]


def _dump_context(container: Container, context: Any, label: str, is_argument: bool) -> Node:
    dumpable = container.dump_context(context) if container.dump_context else context
    try:
        exact = dump_constant(dumpable, to_compare=is_argument)
    except NotConstant as error:
        raise ExportError(
            f"the keys or the context of {label} hold a {type(error.value).__name__}, which cannot be stored; use "
            "plain values, or register the container with to_dumpable_context and from_dumpable_context"
        ) from None
    try:
        text = json.dumps(dumpable)
    except TypeError:
        text = json.dumps(exact)
    return {"context": json.loads(text) if container.dump_context else text, "exact": exact}


def _labels(container: Container, value: Any, count: int) -> list[str]:
    keyed: Iterable[tuple[Any, Any]] = container.flatten_with_keys(value)[0] if container.flatten_with_keys else ()
    return [str(key) for key, _ in keyed] or [f"[{position}]" for position in range(count)]


def _a(value: Any) -> str:
    return repr(value) if value is None or type(value) in (bool, int, float, str) else f"a {type(value).__name__}"
