"""Decides which matmuls to pad: as the user says, by rule where padding cannot help, and else by timing."""

from torch.fx import GraphModule

from compiler.bridge.dispatcher import without_autocast
from compiler.driver.backends.protocol import KernelBackend
from compiler.graph.pad_matmuls import MARGIN, Product, pad_matmuls
from compiler.records.history import GraphLog
from compiler.records.tables import Row
from compiler.toolchain import cache

BUDGET_SECONDS = 0.01


def pad_where_faster(graph: GraphModule, backend: KernelBackend, log: GraphLog) -> None:
    if backend.options.pad is False:
        return

    verdicts: dict[str, Row] = {}  # like layers ask alike

    def decide(product: Product) -> Row:
        if backend.options.pad is True:
            return {"padded": True, "reason": "pad=True asks for it", "cached": False}
        if backend.machine is None and product.operands[0].device.type != "cpu":
            return {"padded": False, "reason": "it cannot be timed now", "cached": False}
        if (earlier := verdicts.get(asked := repr(product.key))) is not None:
            return {**earlier, "cached": True}
        by_routine = backend.has_own_matmul(product.operands[0])
        key = cache.key("padding", product.key, backend.machine, by_routine)
        row, cached = cache.remember(key, lambda: _verdict(backend, product, by_routine))
        verdicts[asked] = row
        return {**row, "cached": cached}

    for row in pad_matmuls(graph, decide):
        log.add("paddings", **row)


def _verdict(backend: KernelBackend, product: Product, by_routine: bool) -> Row:
    reason = product.reason_not_to_time()
    if reason is None and by_routine:
        reason = "our routine already packs its operands into padded panels"
    if reason is not None:
        return {"padded": False, "reason": reason}
    with without_autocast():
        seconds, padded_seconds = product.timings(lambda call: backend.time(call, BUDGET_SECONDS))
    padded = padded_seconds < MARGIN * seconds
    reason = "it was faster padded, copies included" if padded else "it was no faster padded"
    return {"padded": padded, "reason": reason, "seconds": seconds, "padded_seconds": padded_seconds}
