"""Which lowerings stay right when the data leaves a tensor with no elements. The rest leave that case to ATen.

Any other size of 0 is known when the graph is compiled, so a lowering can treat it apart.
"""

from collections.abc import Iterable
from typing import Any

from compiler.loops.index import may_be_zero
from compiler.loops.program import Array
from compiler.lowering.registry import Declined, Lowering, qualified_name
from compiler.lowering.sizes import Geometry

# Their loops run over their tensors' own sizes, and they decline an extreme or an index of what may be empty.
_FAMILIES = frozenset({
    "activations", "arithmetic", "creation", "indexing", "joining", "logic", "pointwise", "reductions", "regions",
    "scans", "scatters", "softmax", "views",
})  # fmt: skip
_ALSO = frozenset({
    "embedding", "embedding_dense_backward", "constant_pad_nd", "native_layer_norm", "native_layer_norm_backward",
    "linalg_vector_norm", "mse_loss", "mse_loss_backward",
})  # fmt: skip
# These look at a last element, or take a position modulo a size.
_EXCEPT = frozenset({"linspace", "masked_scatter", "masked_scatter_backward", "roll", "as_strided", "unfold"})


def decline_if_empty_matters(target: Any, lowering: Lowering, values: Iterable[Any]) -> None:
    """`values` are the op's arguments and results."""
    if not any(may_be_zero(size) for value in values if isinstance(value, Array | Geometry) for size in value.shape):
        return
    name = str(qualified_name(target)).partition("::")[2].partition(".")[0]
    family = getattr(lowering, "func", lowering).__module__.rpartition(".")[2]
    if name in _EXCEPT or not (family in _FAMILIES or name in _ALSO):
        raise Declined("the data may leave one of its tensors empty")
