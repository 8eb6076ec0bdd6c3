"""What it means to agree with eager. Tests and benchmarks share this one definition."""

import torch
from torch.utils._pytree import tree_leaves


def assert_agrees(got, want, exact=None):
    """Floats pass `assert_close`, or are at most twice as far from a float64 run as eager is.

    `exact` is a function that makes the float64 run. It is called only when it is needed.
    """
    got, want, wide = tree_leaves(got), tree_leaves(want), None
    assert len(got) == len(want), f"{len(got)} results, but eager has {len(want)}"
    for position, (ours, eager) in enumerate(zip(got, want)):
        if not isinstance(eager, torch.Tensor):
            assert type(ours) is type(eager) and ours == eager, f"{ours!r} is not {eager!r}"
            continue
        try:
            torch.testing.assert_close(ours, eager, equal_nan=True)
        except AssertionError:
            alike = (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
            if exact is None or not alike or not eager.is_floating_point():
                raise
            wide = wide or tree_leaves(exact())
            if not _as_near(ours, eager, wide[position]):
                raise


def _as_near(ours, eager, exact):
    finite = eager.isfinite()
    if not torch.allclose(ours[~finite], eager[~finite], equal_nan=True):
        return False
    our_error, eager_error = ((result.double() - exact)[finite].abs().max() for result in (ours, eager))
    return bool(our_error <= 2 * eager_error)
