"""Seeded random programs of views, writes and gradient switches, with inputs that may share memory."""

import random

import torch

from tests.agreement import assert_agrees
from tests.graph.observing import observe

VIEWS = (
    *("{a}.t()", "{a}.transpose(0, -1)", "{a}[1:]", "{a}[..., ::2]", "{a}[0]", "{a}[..., -1]", "{a}[None]"),
    *("{a}.squeeze()", "{a}.view(-1)", "{a}.reshape(2, -1)", "{a}.diagonal()", "{a}.detach()", "{a}.chunk(2)[-1]"),
    *("{a}.unbind(-1)[0]", "{a}.expand(2, *{a}.shape)", "{a}.unfold(0, 2, 2)", "{a}.contiguous()", "{a}[:]"),
    *("{a}.movedim(0, -1)", "{a}.data", "{a}.flatten()", "{a}.narrow(-1, 0, 2)"),
)
VALUES = (
    *("{a} + {b}", "{a} * {b}", "{a}.sin()", "{a}.tanh()", "{a} * 1", "{a}.clone()", "{a}.sum(0)", "{a}.relu()"),
    *("{a} @ {b}", "{a}.softmax(-1)", "torch.zeros_like({a})", "torch.cat([{a}, {b}])", "-(-{a})", "{a} + 1"),
)
WRITES = (
    *("{a}.add_({b})", "{a}.mul_(2)", "{a}.copy_({b})", "{a}.relu_()", "{a}.zero_()", "{a}.fill_(3)"),
    *("{a}.sub_({b}.sum())", "{a}.clamp_(-1, 1)", "{a}.masked_fill_({b} > 0, 2)", "{a}.cumsum_(0)"),
    *("{a}.unsqueeze_(0)", "{a}.transpose_(0, -1)", "torch.mul({b}, 3, out={a})"),
)
ARRANGEMENTS = (
    lambda pool: (pool[:16].view(4, 4).clone(), pool[16:32].view(4, 4).clone()),
    lambda pool: (pool[:16].view(4, 4).clone().t(), pool[16:20].clone()),
    lambda pool: (pool.clone().view(6, 8)[1:5, ::2], pool[:16].view(4, 4).clone()),
    lambda pool: (pool[:16].view(4, 4), pool[20:36].view(4, 4)),
    lambda pool: (pool[2:18].view(4, 4), pool[10:26].view(4, 4).t()),
)


class Program:
    """Statements are drawn until eager, forward and backward, accepts them."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.seed = seed
        self.arrange = self.random.choice(ARRANGEMENTS)
        self.requires_grad = self.random.random() < 0.5
        self.names, self.lines = ["x", "y"], []
        for _ in range(self.random.randint(3, 9)):
            self._grow()
        self.returned = self.random.sample(self.names, min(len(self.names), self.random.randint(1, 4)))
        self.source = self._source(self.lines, self.returned)

    def _grow(self):
        for _ in range(20):
            form = self.random.choice(self.random.choice((VIEWS, VALUES, VALUES, WRITES)))
            a, b = self.random.choice(self.names[-4:]), self.random.choice(self.names)
            name = f"v{len(self.lines)}"
            line = f"{name} = {form.format(a=a, b=b)}"
            if form in VALUES and self.random.random() < 0.1:
                line = f"with torch.no_grad(): {line}"
            try:
                self.run(self.function(self._source([*self.lines, line], [*self.names, name])))
            except (RuntimeError, IndexError, UserWarning):
                continue
            self.lines.append(line)
            self.names.append(name)
            return

    def _source(self, lines, returned):
        return "\n    ".join(["def program(x, y):", *lines, f"return [{', '.join(returned)}]"])

    def function(self, source=None):
        namespace = {"torch": torch}
        exec(source or self.source, namespace)
        return namespace["program"]

    def run(self, function):
        """The forward pass, then a backward pass from some of the outputs with a hook on each."""
        generator = torch.Generator().manual_seed(self.seed)
        leaf = torch.randn(48, dtype=torch.float64, generator=generator, requires_grad=self.requires_grad)
        values, facts = observe(function, self.arrange(leaf * 1))
        outputs = [value for value in values[2:] if value.grad_fn is not None]
        chosen = outputs[self.seed % 2 :]
        if self.seed % 3 == 0:
            for output in outputs:
                output.register_hook(lambda gradient: None if gradient is None else gradient * 2)
        if chosen:
            sum((value * torch.randn(value.shape, generator=generator)).sum() for value in chosen).backward()
        return [values, leaf.grad], facts

    def check(self, fast):
        (got, our_facts), (want, eager_facts) = self.run(fast), self.run(self.function())
        assert our_facts == eager_facts, self.source
        assert_agrees(got, want)
