"""A workload, ready to run under any compiler and to be checked against eager."""

import copy
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from benchmarks.pretrained import PRETRAINED
from benchmarks.workloads import AUTOCAST, INFERENCE, KERNELS, TRAINING
from tests.agreement import assert_agrees

WORKLOADS = KERNELS | INFERENCE | PRETRAINED | TRAINING | AUTOCAST


@dataclass
class Case:
    name: str
    function: Callable
    args: tuple
    later_args: tuple[tuple, ...] = ()  # of the further calls of a step, whose lengths differ

    @classmethod
    def build(cls, name: str, device: str = "cpu") -> "Case":
        torch.manual_seed(0)
        function, *calls = WORKLOADS[name]()
        first, *later = (tuple(arg.to(device) for arg in args) for args in calls)
        case = cls(name, function, first, tuple(later))
        for module in case.modules:
            module.to(device)
        return case

    @property
    def trains(self) -> bool:
        return self.name in TRAINING or self.name in AUTOCAST

    @property
    def modules(self) -> list[nn.Module]:
        held = [cell.cell_contents for cell in getattr(self.function, "__closure__", None) or ()]
        return [each for each in (self.function, *held) if isinstance(each, nn.Module)]

    def step(self, function: Callable) -> Callable[[], Any]:
        """What is timed: a call with each set of arguments; in training, with its backward."""
        parameters = [parameter for module in self.modules for parameter in module.parameters()]

        def train() -> Any:
            for parameter in parameters:
                parameter.grad = None
            with self._precision():
                loss = function(*self.args)
            loss.backward()
            return loss.detach()

        if self.later_args:
            return lambda: [function(*args) for args in (self.args, *self.later_args)]
        return train if self.trains else lambda: function(*self.args)

    def check(self, function: Callable) -> None:
        """Raise unless `function` agrees with eager."""

        def seeded(run: Callable) -> Any:
            torch.manual_seed(0)
            with self._precision():
                return [run(*(arg.clone() for arg in args)) for args in (self.args, *self.later_args)]

        assert_agrees(seeded(function), seeded(self.function), lambda: seeded(self._in_float64))

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.args[0].device.type, torch.bfloat16, enabled=self.name in AUTOCAST)

    def _in_float64(self, *args: torch.Tensor) -> Any:
        function = self.function
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function).double()
        elif self.modules:
            held = (cell.cell_contents for cell in function.__closure__)
            cells = (
                types.CellType(copy.deepcopy(each).double() if isinstance(each, nn.Module) else each) for each in held
            )
            function = types.FunctionType(function.__code__, function.__globals__, closure=tuple(cells))
        return function(*(arg.double() if arg.is_floating_point() else arg for arg in args))

    @contextmanager
    def mode(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.trains):
            yield
