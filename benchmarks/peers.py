"""The compilers that are compared, and their disk caches."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import compiler
from benchmarks.cases import Case


def use_caches(folder: Path) -> None:
    """Forget all that is in memory, and keep both compilers' disk caches under `folder`."""
    from torch._inductor.utils import clear_caches

    os.environ["COMPILER_CACHE_DIR"] = str(folder / "ours")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    torch.compiler.reset()
    clear_caches()
    compiler.reset()


def warm_up(device: str) -> None:
    """Pay each compiler's imports and its probes of the machine, which belong to no workload."""
    for compile_with in (torch.compile, compiler.compile):
        x = torch.ones(64, device=device, requires_grad=True)
        compile_with(lambda x: x.exp().sum())(x).backward()


def ours(case: Case, **options: Any) -> Callable:
    return compiler.compile(case.function, fullgraph=True, name=case.name, **options)


def inductor(case: Case, freeze: bool = False) -> Callable:
    function = torch.compile(case.function, dynamic=False)
    if freeze:
        with torch._inductor.config.patch(freezing=True):  # Dynamo reads the setting too, so not an option
            function(*case.args)
    return function


def onnx_runtime(case: Case) -> Callable | None:
    """None if ONNX Runtime, which the `bench` extra installs, is absent."""
    try:
        import onnxruntime
    except ImportError:
        return None

    class Whole(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.parts = torch.nn.ModuleList(case.modules)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return case.function(x)

    model = io.BytesIO()
    model.write(
        torch.onnx.export(Whole().eval(), case.args, dynamo=True, verbose=False).model_proto.SerializeToString()
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads slow the next turn
    session = onnxruntime.InferenceSession(model.getvalue(), settings, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])
