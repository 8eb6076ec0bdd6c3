"""Concatenation."""

from collections.abc import Sequence

from compiler.loops import expr as ops
from compiler.loops.build import Coords
from compiler.loops.expr import Expr
from compiler.loops.index import Size
from compiler.loops.program import Array
from compiler.lowering.op import Op, replaced
from compiler.lowering.registry import lowers
from compiler.lowering.views import reshape

# A selection fuses with its neighbours but tests every piece at every element. Past this many, pieces are stored.
MOST_SELECTED_PIECES = 6


@lowers("cat")
def concatenate(op: Op, tensors: Sequence[Array], dim: int = 0) -> Array | None:
    dim %= len(op.shape)
    pieces: list[tuple[Array, Size]] = []
    start: Size = 0
    for tensor in tensors:
        # An empty vector joins tensors of any rank.
        if 0 not in tensor.shape and len(tensor.shape) == len(op.shape):
            pieces.append((tensor, start))
            start = start + tensor.shape[dim]
    if not pieces:
        return None
    return _selected(op, pieces, dim) if len(pieces) <= MOST_SELECTED_PIECES else _stored(op, pieces, dim)


@lowers("stack")
def stack(op: Op, tensors: Sequence[Array], dim: int = 0) -> Array | None:
    dim %= len(op.shape)
    return concatenate(op, [reshape(op, tensor, replaced(op.shape, dim, 1)) for tensor in tensors], dim)


def _selected(op: Op, pieces: list[tuple[Array, Size]], dim: int) -> Array:
    def element(at: Coords) -> Expr:
        value, before_next = None, ops.TRUE
        for piece, start in reversed(pieces):
            reached = ops.holds(at[dim] - start)
            own = piece.read(replaced(at, dim, at[dim] - start), reached & before_next).to(op.dtype)
            value = own if value is None else ops.where(before_next, own, value)
            before_next = ~reached
        assert value is not None
        return value

    return op.map(op.shape, element)


def _stored(op: Op, pieces: list[tuple[Array, Size]], dim: int) -> Array:
    def with_piece(whole: Array, piece: Array, start: Size) -> Array:
        return op.scatter(
            whole, piece.shape, lambda at: (replaced(at, dim, at[dim] + start), piece[at].to(op.dtype), ops.TRUE)
        )

    whole = op.zeros(op.shape, op.dtype)
    whole.strides = op.strides
    for piece, start in pieces:
        whole = with_piece(whole, piece, start)
    return whole
