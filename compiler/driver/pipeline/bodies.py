"""Builds a graph together with the bodies of its branches and loops, so that they share their like kernels."""

from torch.fx import GraphModule

from compiler.driver.backends.built import Built
from compiler.driver.backends.protocol import KernelBackend
from compiler.driver.pipeline.autotune import autotune
from compiler.schedule.bodies import flattened, with_bodies
from compiler.schedule.decisions import Overrides
from compiler.schedule.kernel import Schedule
from compiler.schedule.stretch import schedule_once_per_layer


def build_with_bodies(backend: KernelBackend, graph: GraphModule, overrides: Overrides) -> tuple[Schedule, Built]:
    tuned: list[Built] = []

    def schedule_one(module: GraphModule) -> Schedule:
        tunes = backend.options.tunes and backend.machine is not None
        if backend.repeats_layers and not tunes and overrides == Overrides():  # an override names one layer's node
            return schedule_once_per_layer(module, backend.lower, lambda each: backend.schedule(each, overrides))
        lowered = backend.lower(module, overrides.split)
        if not tunes:
            return backend.schedule(lowered, overrides)
        schedule, alone = autotune(backend, lowered, overrides)
        tuned.append(alone)
        return schedule

    schedule = with_bodies(graph, schedule_one)
    if len(tuned) == 1:
        return schedule, tuned[0]
    timed = {kernel: function for alone in tuned for function in alone.kernels for kernel in function.kernels}
    winners = {kernel: backend.variants.index(function.tuning["variant"]) for kernel, function in timed.items()}
    built = backend.build(flattened(schedule), winners)
    for function in built.kernels:
        if function.kernels and (earlier := timed.get(function.kernels[0])):
            function.seconds, function.tuning = earlier.seconds, earlier.tuning
    return schedule, built
