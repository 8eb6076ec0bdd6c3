"""Guessing how to build and call a module, from the names of its parameters, until eager runs.

A recipe holds Python expressions for the arguments, so it can be cached and read.
"""

import inspect
import random
import re
import time

import numpy
import torch
from torch import nn

from tests.sweeps.modules.corpus import Absent, load

MOST_PARAMETERS = 2_000_000
MOST_SECONDS = 0.3  # of guessing for one class
BUILDS, CALLS = 10, 24

# The first pattern that matches a parameter's name and annotation gives its candidates, the likeliest first.
_FOR_BUILDING = (
    (r"^(config|cfg|configs|args|opts?|params|hparams|hp)\b", ["Config()"]),
    (r":.*bool|^(use|is|has|with|do|return)_|^(bias|affine|bidirectional|causal)\b", ["False", "True"]),
    (r"drop|prob\b|^p\b", ["0.0", "0.1"]),
    (r"eps", ["1e-5"]),
    (r"^device", ["'cpu'"]),
    (r"^dtype", ["torch.float32"]),
    (r"^(act|nonlin)|activation", ["nn.ReLU()", "nn.ReLU", "'relu'", "None"]),
    (r"^norm|norm\w*:", ["nn.BatchNorm2d", "nn.LayerNorm", "None", "'batch'", "nn.Identity()"]),
    (r"^(fn|func|module|model|net|layer|block|body|backbone|encoder|decoder)\b|:.*(Module|Callable)",
     ["nn.Tanh()", "nn.Linear(4, 4)", "nn.Conv2d(4, 4, 1)", "None"]),
    (r":.*(?i:list|sequence|tuple)|_list\b|(sizes|dims|depths|scales|rates|ratios|shape)\b",
     ["[4, 4]", "(4, 4)", "4", "[4, 4, 4, 4]", "[1, 2]", "[4, 4, 4]"]),
    (r"^spatial_dims", ["2"]),
    (r"kernel|^ks?\b|ksize", ["3", "1", "4", "(3, 3)"]),
    (r"stride|dilat|groups|pad", ["1", "2"]),
    (r"head|layers|depth|blocks|factor|scale|ratio|patch|window", ["2", "1", "4"]),
    (r":.*float|alpha|beta|gamma|temp|momentum|margin", ["0.5", "1.0", "4"]),
    (r":.*Tensor|weight", ["rand(4)", "rand(4, 4)", "1.0"]),
    (r":.*str|mode|type|name", ["'mean'", "'relu'", "'nearest'", "'LSTM'", "None"]),
    (r"", ["{0}", "{0}", "{0}", "1", "2", "[4, 4]"]),
)  # fmt: skip
_FOR_CALLING = (
    (r":.*bool", ["False"]),
    (r"mask", ["None", "{0}", "flags(4, 4)", "flags(4, 1, 4)", "flags(4, 4, 4)", "rand(4, 4)"]),
    (r"len(gth)?s\b", ["torch.tensor([4, 4, 3, 2])", "torch.ones(4)"]),
    (r"^(h|w|height|width|n)\b|:.*\bint\b|(len|size|dim)\b", ["2", "4", "(2, 2)", "(4, 4)"]),
    (r":.*float\b", ["0.5"]),
    (r"target|label|^y|ids\b|ind(ex|ices)", ["{0}", "ints(4)", "ints(4, 4)", "ints(4, 4, 4)", "ints(4, 1, 4, 4)"]),
    (r"^(t|time|timesteps?)\b|emb\b|cond", ["{0}", "rand(4)", "rand(4, 4)", "None"]),
    (r"state|hidden|cache|^hx\b", ["{0}", "None", "rand(4, 4)"]),
    (r"", ["{0}"]),
)
_SETTINGS = {}


class Config(dict):
    """A configuration in which every setting has a small value."""

    def __missing__(self, name):
        if name not in _SETTINGS:  # eager runs first, so compiled code does not trace the guessing
            _SETTINGS[name] = evaluate(_candidates(_FOR_BUILDING, f"{name}:")[0].format(4))
        return _SETTINGS[name]

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]


def evaluate(expression):
    names = {"torch": torch, "nn": nn, "Config": Config, "rand": torch.rand}
    names |= {"ints": lambda *shape: torch.randint(4, shape), "flags": lambda *shape: torch.rand(shape) < 0.8}
    return eval(expression, names)


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)


def _stopping_giants():
    """Some classes have billions of parameters by default, and would fill the machine before they could be counted."""
    made = 0

    def count(module, name, weight):
        nonlocal made
        made += 0 if nn.parameter.is_lazy(weight) else weight.numel()
        if made > 10 * MOST_PARAMETERS:  # leaves room for those that are shared or thrown away
            raise MemoryError("not a small module")

    return nn.modules.module.register_module_parameter_registration_hook(count)


def build(name, recipe):
    """The same module every time. Its weights are disturbed, since zeros and ones would hide mistakes."""
    seed_all(0)
    torch.use_deterministic_algorithms(True, warn_only=True)  # uninitialised memory is then NaN
    try:
        with _stopping_giants():
            module = load(name)(**{key: evaluate(text) for key, text in recipe["build"].items()})
    finally:
        torch.use_deterministic_algorithms(False)
    weights = [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
    if sum(weight.numel() for weight in weights) > MOST_PARAMETERS:
        raise MemoryError("not a small module")
    for weight in weights:
        if weight.is_floating_point():
            weight.data.nan_to_num_(0.3).add_(torch.randn_like(weight), alpha=0.02)
    return module


def arguments(recipe, seed):
    seed_all(seed)
    return [evaluate(text) for text in recipe["call"]]


def _candidates(table, description):
    return next(choices for pattern, choices in table if re.search(pattern, description))


def _required(function, table):
    """The candidates for each parameter after `self` that has no default."""
    return {
        item.name: _candidates(table, f"{item.name.lower()}:{'' if item.annotation is item.empty else item.annotation}")
        for item in list(inspect.signature(function).parameters.values())[1:]
        if item.default is item.empty and item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)
    }


def _inputs(module):
    """Likely values for the main input. The first layer that has a width knows best."""
    first = []
    for layer in module.modules():
        if isinstance(layer, nn.modules.conv._ConvNd):
            sides = [(side,) * len(layer.kernel_size) for side in ((4, 16, 64) if layer.weight.ndim < 5 else (4, 16))]
            first = [f"rand{(4 if side[0] < 64 else 2, layer.in_channels, *side)}" for side in sides]
            first.append(f"rand{(4, layer.in_channels // 2 or 1, *sides[0])}")  # two inputs may be joined
        elif width := isinstance(layer, nn.Linear | nn.RNNBase) and getattr(layer, "in_features", 0):
            first = [f"rand(4, 4, {width})", f"rand(4, {width})"]
        elif isinstance(layer, nn.RNNBase):
            first = [f"rand(4, 4, {layer.input_size})"]
        if first:
            break
    usual = ["rand(4, 4, 4, 4)", "rand(4, 4, 4)", "rand(4, 4)", "ints(4, 4)", "rand(2, 3, 16, 16)", "rand(4)"]
    rare = ["[rand(4, 4, 4, 4), rand(4, 4, 4, 4)]", "rand(4, 4, 4, 4, 4)", "rand(4, 1, 16, 16)", "rand(4, 512)"]
    return list(dict.fromkeys(first + usual + rare))


def _runs(module, recipe):
    uses = Absent.uses
    try:
        args = [evaluate(text) for text in recipe["call"]]
        with torch.no_grad(), _Counter() as counter:
            module(*args)
    except Exception:
        return False
    return counter.ops > 0 and Absent.uses == uses


class _Counter(torch.overrides.TorchFunctionMode):
    """A call that computes no new tensor has no graph to count."""

    ops = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.ops += isinstance(result, torch.Tensor) and all(result is not arg for arg in args)
        return result


def guess(name):
    """A recipe with which the class runs in eager, or None."""
    kind, chance, deadline = load(name), random.Random(name), time.process_time() + MOST_SECONDS
    if not issubclass(kind, nn.Module):
        return None
    to_build, to_call = _required(kind.__init__, _FOR_BUILDING), _required(kind.forward, _FOR_CALLING)
    tried = []
    for attempt in range(BUILDS):
        width = (4, 16, 4, 32)[attempt % 4]
        recipe = {"build": {key: _pick(chance, each, attempt > 1).format(width) for key, each in to_build.items()}}
        if recipe["build"] in tried or time.process_time() > deadline:
            continue
        tried.append(recipe["build"])
        try:
            module = build(name, recipe).eval()
        except Exception:
            continue
        inputs, calls = _inputs(module), []
        for turn in range(CALLS):
            main = inputs[turn] if turn < len(inputs) else chance.choice(inputs[:5])
            choices = list(to_call.values()) or [["{0}"]]
            recipe["call"] = [_pick(chance, each, turn >= len(inputs)).format(main) for each in choices]
            if recipe["call"] not in calls and time.process_time() < deadline and _runs(module, recipe):
                return recipe
            calls.append(recipe["call"])
    return None


def _pick(chance, candidates, is_retry):
    return chance.choice(candidates) if is_retry and chance.random() < 0.6 else candidates[0]
