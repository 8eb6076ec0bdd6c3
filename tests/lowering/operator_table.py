"""One operator of PyTorch's table `op_db`, compiled and compared with eager: values, strides, writes and gradients."""

import contextlib
import copy
import functools
import itertools
import random
import re
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as table
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import compiler
from tests.agreement import assert_agrees

# Samples share a graph, and so a run of the C++ compiler.
SAMPLES_PER_GRAPH = 24


@dataclass
class Outcome:
    samples: int = 0
    fault: str = ""  # how it differed from eager
    split: str = ""  # why it was not one compiled graph
    library_calls: set = field(default_factory=set)
    computes: bool = False  # it is no view, and a generated kernel ran

    @property
    def is_generated(self):
        return self.computes and not (self.fault or self.split or self.library_calls)


@functools.cache
def operators(dtype):
    """The table's entries that take `dtype` on the CPU, by name."""
    return {entry.full_name: entry for entry in table.op_db if dtype in entry.supported_dtypes("cpu")}


def has_gradients(entry, dtype):
    return dtype.is_floating_point and entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")


def samples_of(entry, dtype, channels_last=False):
    """New tensors with the same values each time, since some operators write to their arguments."""
    torch.manual_seed(0)
    random.seed(0)
    samples = list(entry.sample_inputs("cpu", dtype, requires_grad=has_gradients(entry, dtype)))
    for sample in samples if channels_last else ():
        sample.input, sample.args, sample.kwargs = tree_map_only(torch.Tensor, _channels_last, arguments_of(sample))
    return samples


def _channels_last(tensor):
    """At any rank: the second dimension innermost, or the first of two."""
    if tensor.dim() < 2 or tensor.layout != torch.strided:
        return tensor
    dim = min(1, tensor.dim() - 2)
    return tensor.detach().movedim(dim, -1).contiguous().movedim(-1, dim).requires_grad_(tensor.requires_grad)


def arguments_of(sample):
    return sample.input, sample.args, sample.kwargs


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def gradients(results, arguments):
    """Gradients of a fixed, uneven weighting of the results."""
    outputs = [tensor for tensor in tensors_in(results) if tensor.requires_grad and tensor.layout == torch.strided]
    inputs = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]
    if not outputs or not inputs:
        return []
    weights = [(torch.arange(out.numel()) * 5 % 7 / 4 - 0.5).view(out.shape).to(out.dtype) for out in outputs]
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True, materialize_grads=True)


def observed(function, samples, prepare=lambda arguments: arguments):
    """All that running `function` on a batch shows: results, gradients, and the arguments afterwards."""
    batch = [prepare(arguments_of(sample)) for sample in samples]
    results = function(batch)
    # The table says which part of a result has a well-defined gradient, such as the magnitude of an eigenvector.
    stable = [sample.output_process_fn_grad(result) for sample, result in zip(samples, results)]
    return {"results": results, "gradients": gradients(stable, batch), "arguments": tensors_in(batch)}


def check_operator(name, dtype, most_samples=None, seed=0, dynamic=False, channels_last=False):
    entry, outcome = operators(dtype)[name], Outcome()
    operator = entry.op

    def apply_to_all(batch):
        return [operator(first, *rest, **named) for first, rest, named in batch]

    # The table wraps random operators to reseed torch, which is no part of the operator.
    unseeded = mock.patch.object(table, "wrapper_set_seed", _call)
    with warnings.catch_warnings(action="ignore"), unseeded:
        trial, eager, ours, wide = (samples_of(entry, dtype, channels_last) for _ in range(4))
        numbers = random.Random(seed).sample(range(len(trial)), len(trial))[:most_samples]
        # Neighbours in the table often differ only in sizes, and then share the code of their kernels.
        numbers = [number for number in sorted(numbers) if _eager_accepts(apply_to_all, trial[number])]
        for start in range(0, len(numbers), SAMPLES_PER_GRAPH):
            chosen = numbers[start : start + SAMPLES_PER_GRAPH]
            outcome.samples += len(chosen)
            fast = compiler.compile(apply_to_all, dynamic=dynamic)
            try:
                views = _compare(name, apply_to_all, fast, *([each[k] for k in chosen] for each in (eager, ours, wide)))
            except Exception as error:
                notes = " ".join(getattr(error, "__notes__", ()))
                outcome.fault = f"{notes} {type(error).__name__}: {' '.join(str(error).split())[:300]}".strip()
                break
            _note_report(outcome, compiler.report(fast), views)
    compiler.reset()
    return outcome


def check_sizes_from_data(name, dtype, most_samples=None, seed=0):
    """A mask shortens some dimensions of each sample, down to one element and to none. One graph serves them all."""
    entry, outcome, draws = operators(dtype)[name], Outcome(), random.Random(seed)
    with warnings.catch_warnings(action="ignore"), mock.patch.object(table, "wrapper_set_seed", _call):
        samples = samples_of(entry, dtype)
        numbers = [number for number, sample in enumerate(samples) if _long_sizes(sample) and not _CRASHES.search(name)]
        for number in draws.sample(numbers, len(numbers))[:most_samples]:
            length = draws.choice(_long_sizes(samples[number]))
            mask = torch.ones(length, dtype=torch.bool)
            function = functools.partial(_on_selected, entry.op, mask)
            fast = compiler.compile(function, fullgraph=True)
            try:
                for kept in sorted({length, 2, 1, 0}, reverse=True):
                    mask[kept:] = False
                    _compare_or_fail_alike(name, function, fast, samples[number])
            except compiler.GraphBreakError as error:
                outcome.split = str(error)[:200].partition("\n")[0]
            except Exception as error:
                notes = " ".join(getattr(error, "__notes__", ()))
                text = f"{notes} {type(error).__name__}: {' '.join(str(error).split())[:300]}"
                outcome.fault = f"sample {number}, with {kept} of {length}: {text}"
                break
            outcome.samples += 1
            stops = [row for row in compiler.report(fast).table("uncompiled") if row["kind"] not in _FOLLOW_THE_DATA]
            outcome.split = outcome.split or (stops[0]["reason"][:200] if stops else "")
    compiler.reset()
    return outcome


_CRASHES = re.compile("flash_attention_for_cpu|_segment_reduce")  # eager's own kernels do, on such sizes
_FOLLOW_THE_DATA = ("misfit", "graph-raised")


def _long_sizes(sample):
    first = tensors_in(sample.input)[:1]
    return [size for tensor in first if tensor.layout == torch.strided for size in tensor.shape if size > 1]


def _on_selected(operator, mask, batch):
    positions = mask.nonzero()[:, 0]

    def selected(value):
        if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            return type(value)([selected(item) for item in value])
        for dim, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            value = value.index_select(dim, positions) if size == len(mask) else value
        return value

    return [
        operator(selected(first), *selected(rest), **{key: selected(value) for key, value in named.items()})
        for first, rest, named in batch
    ]


def _compare_or_fail_alike(name, function, fast, sample):
    def new_samples():
        fresh = copy.copy(sample)
        fresh.input, fresh.args, fresh.kwargs = tree_map_only(torch.Tensor, _new_leaf, arguments_of(sample))
        return [fresh]

    if _eager_accepts(function, *new_samples()):
        try:
            _compare(name, function, fast, new_samples(), new_samples(), new_samples())
        except AssertionError:
            if not _gives_unset_memory(lambda: function([arguments_of(*new_samples())])):
                raise
    elif expected := _error_of(lambda *arguments: function([arguments]), *new_samples()):
        raised = _error_of(lambda *arguments: fast([arguments]), *new_samples())
        if isinstance(raised, compiler.GraphBreakError):
            raise raised
        assert type(raised) is type(expected), f"{raised!r:.80} in place of {expected!r:.120}"


def _gives_unset_memory(run):
    """Eager does on some sizes, as when a circular pad crops all that it would copy. Its results then mean nothing."""

    def count_nans():
        return sum(int(tensor.isnan().sum()) for tensor in tensors_in(run()))

    usual = count_nans()
    torch.use_deterministic_algorithms(True, warn_only=True)  # new memory is then NaN
    try:
        return count_nans() > usual
    finally:
        torch.use_deterministic_algorithms(False)


def _new_leaf(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def check_errors(name, most_samples=None):
    """The table's invalid inputs, and its samples in dtypes that the operator refuses, must raise as in eager."""
    entry, outcome, faults = next(entry for entry in table.op_db if entry.full_name == name), Outcome(), []
    operator = entry.op

    def apply(first, rest, named):
        return operator(first, *rest, **named)

    with warnings.catch_warnings(action="ignore"), mock.patch.object(table, "wrapper_set_seed", _call):
        for sample in _invalid_samples(entry, most_samples):
            if (expected := _error_of(apply, sample)) is None:
                continue
            outcome.samples += 1
            if type(raised := _error_of(compiler.compile(apply), sample)) is not type(expected):
                faults.append(f"{raised!r:.80} in place of {expected!r:.120}")
    compiler.reset()
    outcome.fault = "; ".join(dict.fromkeys(faults))
    return outcome


def _invalid_samples(entry, most_samples):
    if entry.error_inputs_func:
        yield from (invalid.sample_input for invalid in entry.error_inputs("cpu"))
    for dtype in (torch.bfloat16, torch.int64, torch.bool):
        if dtype not in entry.supported_dtypes("cpu"):
            with contextlib.suppress(Exception):  # the table cannot always make samples that it does not support
                yield from itertools.islice(entry.sample_inputs("cpu", dtype), most_samples)


def _error_of(function, sample):
    try:
        function(*arguments_of(sample))
    except Exception as error:
        return error
    return None


def _call(operator, *args, **kwargs):
    return operator(*args, **kwargs)


def _eager_accepts(function, sample):
    try:
        observed(function, [sample])
    except Exception:
        return False
    return True


def _compare(name, function, fast, for_eager, for_ours, for_float64):
    """Raise at the first difference. Return whether the results are only views of the arguments."""
    state = torch.get_rng_state()
    want = observed(function, for_eager)
    has_no_fixed_values = "empty" in name or "resize" in name or not torch.equal(state, torch.get_rng_state())
    got = observed(fast, for_ours)
    exact = functools.cache(lambda: observed(function, for_float64, functools.partial(tree_map, _in_float64)))
    for part in want:
        try:
            assert _layouts(got[part], part) == _layouts(want[part], part), _first_difference(got, want, part)
            if not has_no_fixed_values:
                assert_agrees(_dense(got[part]), _dense(want[part]), lambda part=part: _dense(exact()[part]))
        except AssertionError as error:
            error.add_note(f"in the {part}:")
            raise
    memories = {_memory(tensor) for tensor in want["arguments"]}
    return all(_memory(tensor) in memories for tensor in tensors_in(want["results"]))


def _layouts(tree, part):
    """Shapes, dtypes and, for results, the strides that matter. Autograd promises gradients no strides."""

    def strides(tensor):
        if part != "results" or tensor.layout != torch.strided or tensor.numel() == 0:
            return None
        return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]

    return [(list(tensor.shape), tensor.dtype, strides(tensor), tensor.requires_grad) for tensor in tensors_in(tree)]


def _first_difference(got, want, part):
    pairs = zip(_layouts(got[part], part), _layouts(want[part], part))
    return next((f"{ours} is not {eager}" for ours, eager in pairs if ours != eager), "the numbers of tensors differ")


def _dense(tree):
    return [leaf.detach().to_dense() if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_leaves(tree)]


def _memory(tensor):
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _in_float64(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def _note_report(outcome, report, only_views):
    forward = [row for row in report.table("graphs") if row["phase"] == "forward"]
    reasons = [row["reason"] for name in ("breaks", "uncompiled") for row in report.table(name)]
    if reasons or len(forward) > 1:
        outcome.split = outcome.split or (reasons[0][:200] if reasons else f"{len(forward)} graphs")
    outcome.library_calls |= {row["op"] for row in report.table("library_calls")}
    outcome.computes |= not only_views and any(row["kernels"] for row in forward)
