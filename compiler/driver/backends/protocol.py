"""What the pipeline asks of a back end. One is made for each graph, from its devices and the user's options.

A class that names one of these protocols as its base inherits the defaults, which suit a CPU.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch.fx import GraphModule, Node

from compiler.bridge.generators import RandomState, random_state
from compiler.codegen.host.program import HostProgram
from compiler.driver.backends.built import Built
from compiler.loops.program import Program
from compiler.lowering import lower_graph
from compiler.records.history import GraphLog
from compiler.records.options import Options
from compiler.runtime.host import HostFunction
from compiler.schedule import schedule_program
from compiler.schedule.decisions import Overrides
from compiler.schedule.kernel import Kernel, Schedule
from compiler.schedule.target import Target
from compiler.toolchain.timing import measure

OpObserver = Callable[[str, Sequence[object], torch.Tensor], None]  # an op's name, fake arguments and fake result


class Obstacle(NamedTuple):
    """Why a back end cannot work on this machine."""

    reason: str  # for the report
    remedy: str  # for a warning


class Backend(Protocol):
    """What holds for any way to run a graph, with or without generated kernels."""

    name: ClassVar[str]  # as the option `backend` takes it
    options: Options
    devices: Sequence[torch.device]

    def __init__(self, options: Options, devices: Sequence[torch.device]) -> None:
        self.options, self.devices = options, devices

    def time(self, call: Callable[[], object], budget_seconds: float) -> float:
        """The seconds that one call keeps the device busy."""
        return measure(call, budget_seconds)

    def random_state(self) -> RandomState:
        """That of each generator from which the graph may draw."""
        return random_state(self.devices)


class KernelBackend(Backend, Protocol):
    """A back end that generates kernels. The pipeline calls `lower`, `schedule`, `build` and `launch` in turn."""

    device_types: ClassVar[frozenset[str]]  # of the tensors that its kernels take
    variants: ClassVar[Sequence[str]] = ("default",)  # the ways to write a kernel, among which the autotuner chooses
    # Whether its kernels are better for knowing that a size is not huge, which costs a guard.
    bounds_sizes: ClassVar[bool] = False
    # Whether it schedules a layer alike among few and among many, and builds a `RepeatedKernel` from its pattern.
    repeats_layers: ClassVar[bool] = False

    @property
    def target(self) -> Target:
        """What the scheduler is to know of the machine."""

    @property
    def machine(self) -> object:
        """JSON for all that its kernels' times depend on, or None if those times say nothing."""

    def obstacle(self) -> Obstacle | None:
        return None

    def prebuilder(self) -> OpObserver | None:
        """Something to see each op as it is traced, and to start the builds that the graph will probably need."""
        return None

    def has_own_matmul(self, operand: torch.Tensor) -> bool:
        return False

    def free_nodes(self, graph: GraphModule) -> Collection[Node]:
        """Those that it does in passing, so that freezing their values would only take memory and time."""
        return ()

    def lower(self, graph: GraphModule, stored: Collection[str] = ()) -> Program:
        """The values of the nodes in `stored` must go to memory."""
        return lower_graph(graph)

    def schedule(self, program: Program, overrides: Overrides) -> Schedule:
        return schedule_program(program, self.target, overrides)

    def build(self, schedule: Schedule, variants: Mapping[Kernel, int]) -> Built:
        """`variants` has positions in `self.variants`, for the kernels that are not to be written the default way."""

    def launch(
        self, load: Callable[[], HostFunction], host: HostProgram, built: Built, log: GraphLog
    ) -> HostFunction | None:
        """Its own way to run the host program, which `load` gives. With None, callers get that program itself."""
        return None
