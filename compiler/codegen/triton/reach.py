"""How large a kernel's indices can get, which decides between 32 and 64 bits for them.

Only the lanes inside the extents count. The others may wrap around, for their masks keep them from memory.
"""

from collections.abc import Iterator

from compiler.codegen.triton.tiling import Tiling
from compiler.loops.index import (
    Apply,
    Atom,
    Axis,
    Indirect,
    Size,
    atoms_of,
    maximum,
    never_negative,
    product,
    terms_of,
    total,
)
from compiler.schedule.kernel import Kernel

NARROW_LIMIT = 2**31


def reaches(kernel: Kernel, tiling: Tiling) -> list[Size]:
    """Bounds, in terms of the kernel's symbols, one of which is above every index and every part of one."""
    indices = [store.offset for store in kernel.all_stores] + [each for expr in kernel.exprs for each in expr.indices]
    padded = [dimension.extent + dimension.size for dimension in tiling.dimensions]
    parts = [part for index in (*indices, *padded) for part in _parts(index)]
    largest: list[Size] = []
    for bound in dict.fromkeys(map(_magnitude, [*parts, *(n for n in kernel.numbers if isinstance(n, Atom))])):
        if not any(never_negative(other - bound) for other in largest):
            largest = [other for other in largest if not never_negative(bound - other)] + [bound]
    return largest


def _parts(index: Size) -> Iterator[Size]:
    yield index
    for atom in atoms_of(index):
        if isinstance(atom, Apply):
            yield from (atom.left, atom.right)


def _magnitude(index: Size) -> Size:
    return total(product(map(_atom_magnitude, key)) * abs(weight) for key, weight in terms_of(index).items())


def _atom_magnitude(atom: Atom) -> Size:
    if isinstance(atom, Axis | Indirect):
        return _magnitude(atom.extent)
    if not isinstance(atom, Apply):
        return maximum(atom, -atom)
    left, right = _magnitude(atom.left), _magnitude(atom.right)
    if atom.op == "//":
        return left // atom.right + 1 if isinstance(atom.right, int) else left
    return right if atom.op == "%" else maximum(left, right)
