"""From a captured graph to a callable with the same effects."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from compiler.records.history import GraphLog
from compiler.records.options import Options


def compile_graph(
    captured: fx.GraphModule, fake_inputs: Sequence[Any], real_inputs: Sequence[Any], options: Options, log: GraphLog
) -> Callable[..., Sequence[Any]]:
    forward = options.backend(captured, list(real_inputs)) if callable(options.backend) else captured.forward

    def run(*inputs: Any) -> Sequence[Any]:
        return forward(*inputs)

    run.draws_random = True  # type: ignore[attr-defined]
    return run
