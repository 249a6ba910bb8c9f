"""Replays a training step as a CUDA graph, since a small network's kernels end sooner than PyTorch launches them."""

from collections.abc import Callable

import torch

# The first calls allocate the optimisers' state and cuDNN's plans, which a graph cannot record.
_EAGER_CALLS = 2


class Replayed:
    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self) -> None:
        self._calls += 1
        if self._calls <= _EAGER_CALLS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._work()
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if self._calls == _EAGER_CALLS + 1:
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._work()
        self._graph.replay()
