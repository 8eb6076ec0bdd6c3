"""Finds keys and values whose heads were repeated to match the queries', as `repeat_interleave` does.

The attention routines share a key head among its queries by themselves, so the repeated copy need not be made.
"""

from collections.abc import Collection

from torch import fx

from compiler.graph.geometry import same_numbers
from compiler.graph.operators import aten

# From the last to the first.
_STEPS = (aten.view.default, aten.clone.default, aten.expand.default, aten.unsqueeze.default)


def before_repeating(heads: fx.Node, stored: Collection[str]) -> fx.Node | None:
    nodes = [heads]
    for target in _STEPS:
        if nodes[-1].target is not target or nodes[-1].name in stored:
            return None
        nodes.append(nodes[-1].all_input_nodes[0])
    repeated, _, expanded, _, source = (node.meta["val"].shape for node in nodes)
    if len(source) != 4 or len(expanded) != 5 or nodes[-2].args[1] not in (2, -3):
        return None
    keeps_the_rest = same_numbers((*expanded[:2], *expanded[3:]), source)
    return (
        nodes[-1] if keeps_the_rest and same_numbers((repeated[0], *repeated[2:]), (source[0], *source[2:])) else None
    )
