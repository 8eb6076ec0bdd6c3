"""Seeded random kernels of the kinds that users write: a few lines of source, and the inputs that they take.

A kernel is a chain of steps, each drawn from STEPS. Only Python's own generator chooses, so a seed means the same
kernel on every machine.
"""

import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

DTYPES = {"float32": 58, "bfloat16": 22, "float16": 10, "int32": 4, "int64": 3, "uint8": 3}
RANKS = {1: 8, 2: 37, 3: 30, 4: 25}
LENGTHS = {1: 15, 2: 30, 3: 30, 4: 15, 5: 10}  # steps in a kernel
SMALLEST, LARGEST = 2**13, 2**23.5  # elements in the first input: from 32 KB to 47 MB of float32
MOST_ELEMENTS = 2**25  # in any value
SHORT_SIZES = (2, 3, 3, 4, 4, 5, 6, 7, 8, 10, 12)


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: str
    below: int = 100  # an integer's upper bound
    order: tuple[int, ...] | None = None  # the axes from the slowest in memory to the quickest

    def make(self, device: str) -> torch.Tensor:
        order, dtype = self.order or tuple(range(len(self.shape))), getattr(torch, self.dtype)
        shape = [self.shape[axis] for axis in order]
        if dtype.is_floating_point:
            values = torch.randn(shape, device=device)
        else:
            values = torch.randint(2 if dtype == torch.bool else self.below, shape, device=device)
        return values.to(dtype).permute([order.index(axis) for axis in range(len(order))])

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + (f" stored as {self.order}" if self.order else "")


@dataclass
class Recipe:
    seed: int
    inputs: dict[str, Input] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)  # each gives the next value of x

    def function(self, in_float64: bool = False) -> Callable:
        body = "".join(f"    x = {line}\n" for line in self.lines)
        if in_float64:
            body = re.sub(r"\.float\(\)|\.to\(torch\.\w+\)", ".double()", body)
        scope = {"torch": torch, "F": F}
        exec(f"def kernel_{self.seed}({', '.join(self.inputs)}):\n{body}    return x\n", scope)
        return scope[f"kernel_{self.seed}"]  # type: ignore[return-value]

    def arguments(self, device: str = "cpu") -> tuple[torch.Tensor, ...]:
        torch.manual_seed(self.seed)
        return tuple(each.make(device) for each in self.inputs.values())

    def __str__(self) -> str:
        inputs = ", ".join(f"{name}: {each}" for name, each in self.inputs.items())
        return f"{inputs}; " + "; ".join(f"x = {line}" for line in self.lines)


def draw(seed: int, largest: float = LARGEST) -> Recipe:
    draft = _Draft(seed, largest)
    length = draft.weighted(LENGTHS)
    while (len(draft.recipe.lines) < length and draft.x.numel() > 1) or draft.is_view:
        draft.attempt(draft.weighted(STEPS))
    return draft.recipe


class _Draft(random.Random):
    """A recipe so far, with a meta tensor for its value."""

    def __init__(self, seed: int, largest: float) -> None:
        super().__init__(seed)
        shape, dtype = self._first_shape(largest), self.weighted(DTYPES)
        order = (0, 2, 3, 1) if len(shape) == 4 and self.random() < 0.25 else None
        self.recipe = Recipe(seed, {"x": Input(shape, dtype, order=order)})
        self.x = self.recipe.inputs["x"].make("meta")
        self.is_view = True
        # Whether x has the same bits under any compiler. If not, an argmax or a comparison could rightly differ.
        self.is_exact = True

    def _first_shape(self, largest: float) -> tuple[int, ...]:
        """Each axis is short, round or awkward, and the long ones share the elements at random."""
        rank = self.weighted(RANKS)
        elements = math.exp(self.uniform(math.log(min(SMALLEST, largest)), math.log(largest)))
        sizes = [self.choice(SHORT_SIZES) for _ in range(rank - 1) if self.random() < 0.35]
        elements /= math.prod(sizes)
        shares = [self.uniform(1, 3) for _ in range(rank - len(sizes))]
        for share in shares:
            size = max(2, round(elements ** (share / sum(shares))))
            step = 2 ** max(0, size.bit_length() - 2)
            sizes.append(round(size / step) * step if self.random() < 0.55 else size)
        self.shuffle(sizes)
        return tuple(sizes)

    def attempt(self, step: Callable[["_Draft"], str | None]) -> None:
        """Add the step, if it suits the value."""
        inputs, is_exact = dict(self.recipe.inputs), self.is_exact
        if (line := step(self)) is not None:
            scope = {name: each.make("meta") for name, each in self.recipe.inputs.items()}
            value = eval(line, {"torch": torch, "F": F, **scope, "x": self.x})
            if 0 < value.numel() <= MOST_ELEMENTS:
                self.x = value
                self.is_view &= step in VIEWS
                self.recipe.lines.append(line)
                return
        self.recipe.inputs, self.is_exact = inputs, is_exact

    def weighted(self, weights: dict):  # type: ignore[no-untyped-def]
        return self.choices(list(weights), list(weights.values()))[0]

    def new(self, shape: Sequence[int], dtype: str | None = None, **details) -> str:  # type: ignore[no-untyped-def]
        name = "abcdefghijklmnop"[len(self.recipe.inputs) - 1]
        self.recipe.inputs[name] = Input(tuple(shape), dtype or self.dtype, **details)
        return name

    def operand(self, dtype: str | None = None) -> str:
        """A new input that broadcasts against x: whole, in another layout, or without some axes."""
        shape, kind = self.shape, self.weighted({"whole": 4, "transposed": 1, "last": 2, "some": 3})
        if kind == "transposed" and len(shape) > 1:
            return self.new(shape, dtype, order=self.permutation())
        if kind == "last":
            return self.new(shape[-1:], dtype)
        return self.new([1 if kind == "some" and self.random() < 0.5 else size for size in shape], dtype)

    def permutation(self) -> tuple[int, ...]:
        order = list(range(self.x.ndim))
        while order == sorted(order):
            self.shuffle(order)
        return tuple(order)

    def axis(self) -> int:
        """The last half of the time, else any."""
        return self.x.ndim - 1 if self.random() < 0.5 else self.randrange(self.x.ndim)

    def axes(self) -> int | tuple[int, ...]:
        if self.x.ndim < 2 or self.random() < 0.7:
            return self.axis()
        return tuple(sorted(self.sample(range(self.x.ndim), self.randint(2, self.x.ndim))))

    def inexact(self, line: str) -> str:
        self.is_exact = False
        return line

    @property
    def shape(self) -> list[int]:
        return list(self.x.shape)

    @property
    def dtype(self) -> str:
        return str(self.x.dtype).removeprefix("torch.")

    @property
    def is_float(self) -> bool:
        return self.x.is_floating_point()


def _unary(d: _Draft) -> str:
    if not d.is_float:
        return d.choice(("x * 3 + 1", "x // 7", "x % 5", "(x >> 2) & 15", "x.clamp(10, 80)", "x.float() / 255"))
    if d.random() < 0.4:
        return d.choice(("x.relu()", "x * 0.5 + 1", "x.abs()", "x.clamp(-1, 1)", "x * x", "F.leaky_relu(x, 0.1)"))
    forms = ("x.sigmoid()", "x.tanh()", "F.gelu(x)", "F.gelu(x, approximate='tanh')", "F.silu(x)", "F.softplus(x)")
    more = ("(-x.abs()).exp()", "(x.abs() + 1).log()", "x.abs().sqrt()", "(x.abs() + 1).rsqrt()", "F.hardswish(x)")
    return d.inexact(d.choice((*forms, *more, *(("x.sin()", "x.cos()") if d.is_exact else ()))))


def _binary(d: _Draft) -> str:
    forms = ["x + {}", "x + {}", "x * {}", "x * {}", "x - {}", "torch.maximum(x, {})"]
    forms += ["x / ({}.abs() + 1)", "x * {} + {}"] if d.is_float else ["x ^ {}"]
    form = d.choice(forms)
    return form.format(*(d.operand() for _ in range(form.count("{}"))))


def _select(d: _Draft) -> str:
    if d.is_exact and d.random() < 0.4:
        return f"torch.where(x > {d.operand()}, x, 0)"
    mask = d.operand("bool")
    return f"x.masked_fill({mask}, 0)" if d.random() < 0.5 else f"torch.where({mask}, x, {d.operand()})"


def _cast(d: _Draft) -> str | None:
    dtype = "float32" if d.dtype != "float32" else d.choice(("bfloat16", "bfloat16", "float16"))
    # Widening what was rounded differently would be judged by float32's tolerance.
    return f"x.to(torch.{dtype})" if d.is_exact or dtype != "float32" else None


def _permute(d: _Draft) -> str | None:
    return f"x.permute{d.permutation()}" if d.x.ndim > 1 else None


def _transposed_copy(d: _Draft) -> str | None:
    return f"x.permute{d.permutation()}.contiguous()" if d.x.ndim > 1 and d.x.is_contiguous() else None


def _slice(d: _Draft) -> str | None:
    if not d.x.ndim or (size := d.shape[axis := d.axis()]) < 3:
        return None
    part = d.choice(("1:", ":-1", "1:-1", "::2", "1::2", "::3", f":{size // 2}", f"{size // 2}:"))
    return f"x[{':, ' * axis}{part}]"


def _regroup(d: _Draft) -> str | None:
    if d.x.ndim > 1 and d.random() < 0.5:
        axis = d.randrange(d.x.ndim - 1)
        return f"x.flatten({axis}, {axis + 1})"
    if not 0 < d.x.ndim < 4:
        return None
    size = d.shape[axis := d.axis()]
    factors = [factor for factor in (2, 3, 4, 8, 16, 32, 64) if size % factor == 0 and size > factor]
    return f"x.unflatten({axis}, {tuple(d.sample([-1, d.choice(factors)], 2))})" if factors else None


def _neighbours(d: _Draft) -> str | None:
    """A value combined with another part of itself."""
    if not d.x.ndim or (size := d.shape[axis := d.axis()]) < 2:
        return None
    before, half = ":, " * axis, size // 2
    forms = [f"x[{before}1:] - x[{before}:-1]", f"x + x.flip({axis})", f"x + x.roll({d.randint(1, half)}, {axis})"]
    if size % 2 == 0:
        forms += [f"x[{before}:{half}] * x[{before}{half}:]", f"x[{before}::2] + x[{before}1::2]"]
    return d.choice(forms)


def _join(d: _Draft) -> str | None:
    if not d.x.ndim:
        return None
    if d.x.ndim < 4 and d.random() < 0.25:
        return f"torch.stack((x, {d.new(d.shape)}), {d.choice((0, 1, -1))})"
    shape, axis = d.shape, d.axis()
    shape[axis] = d.choice((1, shape[axis], d.randint(1, shape[axis])))
    return f"torch.cat((x, {', '.join(d.new(shape) for _ in range(d.choice((1, 1, 2))))}), {axis})"


def _pad(d: _Draft) -> str | None:
    if not d.x.ndim:
        return None
    axes = d.randint(1, min(2, d.x.ndim))
    amounts = tuple(d.randint(1, 3) for _ in range(2 * axes))
    mirrors = d.is_float and d.x.ndim - axes in (1, 2) and min(d.shape[-axes:]) > 3 and d.random() < 0.3
    return f"F.pad(x, {amounts}, {d.choice(('reflect', 'replicate'))!r})" if mirrors else f"F.pad(x, {amounts})"


def _gather(d: _Draft) -> str | None:
    if not d.x.ndim:
        return None
    shape, kind = d.shape, d.choice(("rows", "select", "gather"))
    size = shape[axis := 0 if kind == "rows" else d.axis()]
    shape[axis] = d.randint((size + 3) // 4, size)
    index = d.new(shape if kind == "gather" else [shape[axis]], "int64", below=size)
    forms = {"rows": "x[{1}]", "select": "x.index_select({0}, {1})", "gather": "x.gather({0}, {1})"}
    return forms[kind].format(axis, index)


def _reduce(d: _Draft) -> str | None:
    if not d.x.ndim:
        return None
    axes = d.axes()
    if d.random() < 0.3:
        return f"x.{d.choice(('amax', 'amax', 'amin'))}({axes})"
    if d.is_exact and d.random() < 0.15:
        return f"(x > 1).{d.choice(('sum', 'any'))}({axes})"
    if not d.is_float:
        return f"x.sum({axes})"
    forms = ("x.sum({})", "x.sum({})", "x.mean({})", "x.mean({})", "torch.linalg.vector_norm(x, dim={})")
    return d.inexact(d.choice(forms).format(axes))


def _statistic(d: _Draft) -> str | None:
    if not d.x.ndim or d.shape[axis := d.axis()] < 2:
        return None
    if d.is_exact and d.random() < 0.4:
        return f"x.{d.choice(('argmax', 'argmax', 'argmin'))}({axis})"
    return d.inexact(f"x.{d.choice(('var', 'std', 'logsumexp'))}({axis})") if d.is_float else None


def _pairs(d: _Draft) -> str | None:
    """Every row of x against every row of another, reduced over the features."""
    if d.x.ndim not in (2, 3) or not d.is_float:
        return None
    other = d.new([d.choice((4, 10, 16, 50, 128, 500)), d.shape[-1]])
    forms = ("(x[..., None, :] - {}).square().sum(-1)", "(x[..., None, :] - {}).abs().sum(-1)")
    is_small = d.x.numel() * d.recipe.inputs[other].shape[0] <= MOST_ELEMENTS
    return d.inexact(d.choice((*forms, "(x[..., None, :] + {}).amax(-1)")).format(other)) if is_small else None


def _normalise(d: _Draft) -> str | None:
    if not d.x.ndim or not d.is_float or d.shape[axis := d.axis()] < 2:
        return None
    forms = {
        f"x.softmax({axis})": 4,
        f"x.log_softmax({axis})": 2,
        f"F.normalize(x, dim={axis}, eps=1e-3)": 1,
        f"x - x.mean({d.axes()}, keepdim=True)": 1,
        f"(x - x.mean({axis}, keepdim=True)) / (x.std({axis}, keepdim=True) + 0.1)": 1,
        f"x / (x.abs().amax({axis}, keepdim=True) + 0.1)": 1,
    }
    return d.inexact(d.weighted(forms))


def _norm_layer(d: _Draft) -> str | None:
    if d.x.ndim < 2 or not d.is_float:
        return None
    last, channels = d.shape[-1], d.shape[1]
    kind = d.weighted({"layer": 4, "rms": 3, "batch": 1, "group": 1})
    if kind == "layer" and last > 2:
        return d.inexact(f"F.layer_norm(x, ({last},), {d.new([last])}, {d.new([last])})")
    if kind == "rms":
        return d.inexact(f"F.rms_norm(x, ({last},), {d.new([last])}, 1e-3)")
    if kind == "batch" and d.x.numel() > 2 * channels:
        return d.inexact(f"F.batch_norm(x, None, None, {d.new([channels])}, {d.new([channels])}, training=True)")
    if kind == "group" and d.x.ndim > 2 and math.prod(d.shape[2:]) > 2:
        groups = d.choice([count for count in (1, 2, 4, 8, 32) if channels % count == 0])
        return d.inexact(f"F.group_norm(x, {groups}, {d.new([channels])}, {d.new([channels])})")
    return None


def _scan(d: _Draft) -> str | None:
    if not d.x.ndim or d.dtype == "bool":
        return None
    return d.inexact(f"x.cumsum({d.axis()})") if d.is_float else f"x.cumsum({d.axis()})"


def _image(d: _Draft) -> str | None:
    if d.x.ndim != 4 or not d.is_float or min(d.shape[2:]) < 4:
        return None
    exact = ("F.max_pool2d(x, 2)", "F.max_pool2d(x, 3, 2, 1)", "F.interpolate(x, scale_factor=2)")
    averages = ("F.avg_pool2d(x, 2)", "F.avg_pool2d(x, 3, 1, 1)", "F.adaptive_avg_pool2d(x, 1)")
    line = d.choice((*exact, *averages, "F.interpolate(x, scale_factor=2, mode='bilinear')"))
    return line if line in exact else d.inexact(line)


def _for_numbers(step: Callable[[_Draft], str | None]) -> Callable[[_Draft], str | None]:
    return lambda d: None if d.dtype == "bool" else step(d)


VIEWS = (_permute, _slice, _regroup)
STEPS: dict[Callable[[_Draft], str | None], int] = {
    _for_numbers(_unary): 16,
    _for_numbers(_binary): 18,
    _for_numbers(_select): 4,
    _cast: 3,
    _permute: 4,
    _transposed_copy: 3,
    _slice: 5,
    _regroup: 3,
    _for_numbers(_neighbours): 3,
    _join: 4,
    _pad: 2,
    _gather: 4,
    _for_numbers(_reduce): 12,
    _for_numbers(_statistic): 5,
    _pairs: 3,
    _normalise: 7,
    _norm_layer: 6,
    _scan: 2,
    _image: 14,  # it suits one value in eight
}
