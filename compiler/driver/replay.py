"""Tracing without running: one whole call for export, and the recorded calls again under a suggested fix."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from compiler.driver.compiled import Compiled
from compiler.driver.segments import COMPILING, break_error, call_site, guard_function
from compiler.guards.writer import Miss
from compiler.records.errors import OptionError
from compiler.records.options import Options
from compiler.tracer.capture import FROM_CALL, Call, Capture, capture
from compiler.tracer.profile import Profile
from compiler.tracer.tracer import Settings


def trace_whole(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic: bool | None = None) -> Capture:
    """Trace one call as one graph, or raise GraphBreakError. Use the result in a `with`, which releases the inputs."""
    with COMPILING.held:
        settings = Settings(Profile(), dynamic, guards_values=False, call_site=call_site())
        traced = capture(Call(target, tuple(args), dict(kwargs)), settings)
    if traced.stop is not None:
        with traced:
            raise break_error(traced.stop)
    return traced


def replay(
    compiled: Compiled, mark_dynamic: Mapping[str, Sequence[int] | int] | None = None, **options: Any
) -> dict[str, int]:
    """How many compilations the recorded calls need as they are (`before`), and under a fix (`after`).

    The fix is `dynamic=`, `recompile_limit=`, or `mark_dynamic={"x": [0]}` by argument name. Only the start of each
    call is traced, on tensors whose memory is never touched. Nothing is compiled and nothing runs.
    Only arguments are recorded, so compilations that an attribute or a global caused are counted on both sides.
    """
    if unknown := options.keys() - {"dynamic", "recompile_limit"}:
        raise OptionError(f"replay takes dynamic, recompile_limit and mark_dynamic, not {min(unknown)!r}")
    present = compiled.options
    fixed = Options(**{"dynamic": present.dynamic, "recompile_limit": present.recompile_limit, **options})
    marked = {name: [dims] if isinstance(dims, int) else list(dims) for name, dims in (mark_dynamic or {}).items()}
    before = len(compiled.journal.compiled_signatures)
    from_state = max(before - _count(compiled, present, {}), 0)
    return {"before": before, "after": min(_count(compiled, fixed, marked) + from_state, fixed.recompile_limit)}


def _count(compiled: Compiled, options: Options, marked: Mapping[str, Sequence[int]]) -> int:
    journal, profile = compiled.journal, Profile()
    checks: list[Any] = []
    for signature in [*journal.compiled_signatures, *(call[3] for call in list(journal.calls))]:
        if len(checks) == options.recompile_limit:
            break
        call = Call(compiled.target, *signature.example())
        with torch.set_grad_enabled(signature.grad_enabled), COMPILING.held:
            if all(check(*call) is Miss for check in checks):
                settings = Settings(profile, options.dynamic, marked=marked, finite_bet=compiled.segments.finite_bet)
                settings.size_bet = compiled.segments.size_bet
                settings.share_limit(len(checks), options.recompile_limit)
                with capture(call, settings) as traced:
                    checks.append(guard_function(traced.guards, FROM_CALL))
                profile.commit()
    return len(checks)
