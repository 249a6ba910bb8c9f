"""All that ranks send each other: rows of a field, and reductions. `torch.distributed` carries both."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor


class Ranks:
    """A process group. Without `torch.distributed` there is one rank."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank = dist.get_rank(group) if dist.is_initialized() else 0
        self.count = dist.get_world_size(group) if dist.is_initialized() else 1
        self.sent_bytes = 0
        """Those of the rows that this rank has sent."""

    def reduce(
        self, values: NDArray[np.float64], greatest: bool = False, failure: BaseException | None = None
    ) -> NDArray[np.float64]:
        """The sums of all ranks' values, or their greatest. If any rank has a failure, all raise it."""
        if self.count == 1:
            if failure is not None:
                raise failure
            return values
        # NCCL takes only CUDA tensors.
        device = "cuda" if dist.get_backend(self.group) == "nccl" else "cpu"
        both = torch.tensor(np.append(values, failure is not None), device=device)
        dist.all_reduce(both, dist.ReduceOp.MAX if greatest else dist.ReduceOp.SUM, self.group)
        if both[-1] == 0:
            return both[:-1].cpu().numpy()
        failures: list[Any] = [None] * self.count
        dist.all_gather_object(failures, failure and (type(failure), str(failure)), self.group)
        rank, (kind, message) = next(found for found in enumerate(failures) if found[1])
        raise kind(f"on rank {rank}, {message}")

    def gathered(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers, of which each has as many."""
        table = np.zeros((self.count, len(numbers)))
        table[self.rank] = numbers
        return self.reduce(table.ravel()).reshape(table.shape).astype(int).tolist()

    def moved(
        self, x: Tensor, dim: int, have: Sequence[range], want: Sequence[range], room: Tensor | None = None
    ) -> Tensor:
        """The rows that this rank wants, given those that each has. Wanted rows may wrap round the field.

        Each pair of ranks exchanges at most one message each way. `room` is used for the result if it has its shape.
        """
        if list(have) == list(want):
            return x
        side = have[-1].stop
        shape = (*x.shape[:dim], len(want[self.rank]), *x.shape[dim + 1 :])
        result = room if room is not None and room.shape == shape else x.new_empty(shape)
        transfers = []
        arrivals: list[tuple[Tensor, Tensor]] = []
        for peer in range(self.count):
            leaving = [x.narrow(dim, start, rows) for start, _, rows in _overlaps(have[self.rank], want[peer], side)]
            places = [
                result.narrow(dim, start, rows) for _, start, rows in _overlaps(have[peer], want[self.rank], side)
            ]
            if peer == self.rank:
                arrivals += zip(places, leaving, strict=True)
                continue
            if leaving:
                message = torch.cat(leaving, dim).contiguous()
                self.sent_bytes += message.nbytes
                transfers.append(dist.P2POp(dist.isend, message, group=self.group, group_peer=peer))
            if places:
                lengths = [place.shape[dim] for place in places]
                message = x.new_empty(*shape[:dim], sum(lengths), *shape[dim + 1 :])
                arrivals += zip(places, message.split(lengths, dim), strict=True)
                transfers.append(dist.P2POp(dist.irecv, message, group=self.group, group_peer=peer))
        for transfer in dist.batch_isend_irecv(transfers) if transfers else ():
            transfer.wait()
        for place, values in arrivals:
            place.copy_(values)
        return result


def _overlaps(have: range, want: range, side: int) -> Iterator[tuple[int, int, int]]:
    """Each run of rows that both hold: where it starts in each, and its length."""
    for shift in range(want.start // side * side, want.stop, side):
        start = max(have.start + shift, want.start)
        stop = min(have.stop + shift, want.stop)
        if start < stop:
            yield start - shift - have.start, start - want.start, stop - start
