"""The peers' runtimes. Each turns a module and its arguments into something to call and time."""

import copy
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Call = Callable[[], Any]
"""Runs on fixed arguments. It returns a tensor, or a sequence whose first item is the one to check."""

PEERS = {"cpu": ["eager", "compile", "onnxruntime"], "cuda": ["eager", "graphs", "compile"]}


def channels_last(tensor: Tensor) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.to(memory_format=formats.get(tensor.ndim, torch.preserve_format))


class _Holder(nn.Module):
    """The exporter fails on a module with a child named `code`, unless that module is itself a child."""

    def __init__(self, held: nn.Module) -> None:
        super().__init__()
        self.held = held

    def forward(self, *arguments: Tensor) -> Tensor:
        return self.held(*arguments)


def write_onnx(module: nn.Module, arguments: Sequence[Tensor], path: Path) -> None:
    plain = _Holder(copy.deepcopy(module)).to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    names = ["u0", "a"][-len(arguments) :]
    torch.onnx.export(
        plain.eval(), tuple(arguments), path, input_names=names, opset_version=20, external_data=False, verbose=False
    )


@dataclass(frozen=True)
class Runtime:
    """PyTorch on a GPU computes in f16, with cuDNN's autotuning."""

    peer: str
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.device.type == "cuda" else torch.float32

    def rounded(self, argument: Tensor) -> Tensor:
        """The values that the peer sees."""
        return argument.to(self.dtype).float()

    def prepare(self, module: nn.Module, *arguments: Tensor) -> Call:
        if self.peer == "onnxruntime":
            return _onnx_session(module, arguments)
        on_gpu = self.device.type == "cuda"
        torch.backends.cudnn.benchmark = True
        run: Callable[..., Any] = copy.deepcopy(module).to(self.device, self.dtype) if on_gpu else module
        placed = [channels_last(value.to(self.device, self.dtype)) for value in arguments]
        if self.peer == "compile":
            # Freezing lets Inductor fold and prepack the weights. Each module must then be compiled afresh.
            torch._dynamo.config.recompile_limit = 256
            run = torch.compile(run, dynamic=False, fullgraph=True, options={"freezing": True})

        @torch.no_grad()
        def call() -> Any:
            return run(*placed)

        return _as_graph(call) if on_gpu and self.peer != "eager" else call

    def time(self, call: Call) -> float:
        """Returns milliseconds, by the device's own clock."""
        if self.device.type == "cpu":
            began = time.perf_counter()
            call()
            return 1e3 * (time.perf_counter() - began)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)


def result_of(call: Call) -> Tensor:
    result = call()
    return torch.as_tensor(result if isinstance(result, Tensor) else result[0]).to("cpu", torch.float32, copy=True)


def _as_graph(call: Call) -> Call:
    # Autotuning and compiling must be over before the capture.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            call()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay(_owner_of_the_weights: Call = call) -> Any:
        graph.replay()
        return result

    return replay


def _onnx_session(module: nn.Module, arguments: Sequence[Tensor]) -> Call:
    import onnxruntime  # type: ignore[import-untyped]  # a GPU host need not have it

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a run, and would otherwise go on spinning through the next contender's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(module, arguments, Path(folder) / "model.onnx")
        session = onnxruntime.InferenceSession(Path(folder) / "model.onnx", options, ["CPUExecutionProvider"])
    feed = {port.name: value.contiguous().numpy() for port, value in zip(session.get_inputs(), arguments, strict=True)}
    return lambda: session.run(None, feed)
