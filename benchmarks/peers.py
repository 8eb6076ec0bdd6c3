"""The compilers that are compared, and their disk caches."""

import functools
import importlib.util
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
    function = torch.compile(case.function, dynamic=None if case.later_args else False)
    if freeze:
        with torch._inductor.config.patch(freezing=True):  # Dynamo reads the setting too, so not an option
            case.step(function)()
    return function


def onnx_runtimes(case: Case) -> dict[str, Callable]:
    """Those that are installed, each with the case as an ONNX model."""
    installed = {name: load for name, load in _ONNX_RUNTIMES.items() if importlib.util.find_spec(name)}
    model = functools.cache(lambda: _as_onnx(case))
    return {name: load(model()) for name, load in installed.items()}


def _as_onnx(case: Case) -> bytes:
    class Whole(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.parts = torch.nn.ModuleList(case.modules)

        def forward(self, *args: torch.Tensor) -> torch.Tensor:
            return case.function(*args)

    changing = tuple(
        {dim: torch.export.Dim.DYNAMIC for dim in range(len(calls[0].shape)) if len({x.shape[dim] for x in calls}) > 1}
        for calls in zip(case.args, *case.later_args)
    )
    program = torch.onnx.export(Whole().eval(), case.args, dynamo=True, verbose=False, dynamic_shapes=(changing,))
    return program.model_proto.SerializeToString()


def _onnx_runtime(model: bytes) -> Callable:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads slow the next turn
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *args: torch.from_numpy(session.run(None, {name: x.numpy() for name, x in zip(names, args)})[0])


def _openvino(model: bytes) -> Callable:
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    settings["ENABLE_CPU_PINNING"] = False  # or this thread stays on one core for the other contenders too
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda *args: torch.from_numpy(request.infer([x.numpy() for x in args], share_outputs=True)[0])


_ONNX_RUNTIMES = {"onnxruntime": _onnx_runtime, "openvino": _openvino}
