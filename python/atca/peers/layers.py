"""Single 3x3 convolutions, in the engine and in each peer: on a GPU, cuDNN.

A layer's time is the difference between a stack of nine and a stack of one, over eight. That leaves out the launch
of the graph, and the layers before and after, on both sides. The layers pad with zeros. A bare one has no bias or
activation, so that the peer runs nothing but its convolution. A step's epilogue adds a bias and the latent, and
applies GELU to that sum and the encoding.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from atca.exporting import modelfile
from atca.measuring.runtimes import Runtime, result_of
from atca.nn.pipeline import Pipeline, Problem
from atca.peers.engine import Engine
from atca.peers.forms import for_speed
from atca.peers.race import Contender, require_agreement

SIZES = [(32, 64), (32, 128), (64, 64), (64, 128), (256, 64), (256, 128), (1024, 16)]
"""Channels, and the side of the grid."""
_LENGTHS = (1, 9)


class Stack(nn.Module):
    def __init__(self, channels: int, epilogue: bool) -> None:
        super().__init__()
        self.lift = nn.Conv2d(1, channels, 1)
        self.project = nn.Conv2d(channels, 1, 1, bias=False)
        self.layer = nn.Conv2d(channels, channels, 3, padding=1, bias=epilogue)
        self.length = 1
        # Values keep their size, so that they neither overflow f16 nor decay to zeros.
        nn.init.kaiming_uniform_(self.layer.weight, nonlinearity="linear")

    def forward(self, a: Tensor) -> Tensor:
        x = self.lift(a).contiguous(memory_format=torch.channels_last)
        encoding = x
        for _ in range(self.length):
            x = self.layer(x) if self.layer.bias is None else x + self.layer(F.gelu(x + encoding))
        return self.project(x)


def contenders(
    engine: Engine, runtimes: Sequence[Runtime], size: tuple[int, int], batches: Sequence[int], epilogue: bool
) -> Iterator[Contender]:
    channels, side = size
    weights = Stack(channels, epilogue).state_dict()
    stacks = []
    models = []
    for length in _LENGTHS:
        stack = Stack(channels, epilogue)
        model = engine.folder / f"stack-{channels}-{side}-{length}.safetensors"
        stack.load_state_dict(weights)
        stack.length = length
        modelfile.save(Pipeline(Problem([side, side], [False, False]), stack), model, "stack")
        stacks.append(for_speed(stack))
        models.append(str(model))

    for batch in batches:
        a = 2 * torch.rand(batch, 1, side, side) - 1
        record = {"batch": batch, "channels": channels, "side": side}
        turns = [{"model": model, "input": engine.save_input(a), "uniform": 0} for model in models]
        expected = engine.predict(turns[-1])[0]
        tolerance = 1e-4 if engine.setting["precision"] == "f32" else 1e-2
        ours = [partial(lambda turn: engine.time(turn)[1], turn) for turn in turns]
        yield Contender(record | {"contender": "atca"}, partial(_time, ours))
        for runtime in runtimes:
            calls = [runtime.prepare(stack, a) for stack in stacks]
            difference = require_agreement(f"{runtime.peer}'s stack", result_of(calls[-1]), expected, tolerance)
            details = {"contender": runtime.peer, "difference": difference}
            yield Contender(record | details, partial(_time, [partial(runtime.time, call) for call in calls]))


def _time(timers: Sequence[Callable[[], float]]) -> tuple[float, float]:
    short, long = (timer() for timer in timers)
    return (long - short) / (_LENGTHS[1] - _LENGTHS[0]), long


def ratios(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each layer, the fastest peer's time over the engine's."""
    found = []
    for ours in (row for row in rows if row["contender"] == "atca"):
        layer = {name: ours[name] for name in ("batch", "channels", "side")}
        peer = min(
            (row for row in rows if layer.items() <= row.items() and row is not ours), key=lambda r: r["layer_ms"]
        )
        found.append(layer | {"peer": peer["contender"], "speedup": peer["layer_ms"] / ours["layer_ms"]})
    return found


def summary(ratios: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    """On a noisy machine a difference of times can be negative, and then there is no mean."""
    speedups = [ratio["speedup"] for ratio in ratios]
    return {
        "geometric_mean": statistics.geometric_mean(speedups) if min(speedups) > 0 else None,
        "worst": min(speedups),
    }
