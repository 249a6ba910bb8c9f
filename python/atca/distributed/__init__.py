"""One field, split along an axis over the ranks of `torch.distributed` (docs/production.md)."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Unpack

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

import atca
from atca import _arguments, _native, _stepping
from atca.distributed import cuts, ranks
from atca.distributed.exchange import Ranks
from atca.module import raw

__all__ = ["Engine", "Frame"]


@dataclass(frozen=True)
class Frame:
    """One rank's part of a prediction."""

    prediction: Any
    """A `DTensor` if the input was one. Otherwise it is the rank's `rows`, as `[sample, channel, *space]`."""
    rows: range
    computed: range
    """The rows that this rank has computed. They differ from `rows` where a given cut would split a patch."""
    steps: NDArray[np.int32]
    """`[sample, *patches]` for those."""
    out_of_reach: list[int]
    shares: list[float]
    """Each rank's share of the frame's FLOPs."""
    sent_bytes: int
    """The cells that this rank has sent to others for this frame."""


class Engine:
    """A local model on each rank's own device. Every rank of the `group` must make the same calls.

    The device is by default the GPU of the local rank, or else the CPU, whose cores the local ranks then share.
    A rank's own part is its rows along one `axis` of the grid, in the order of the ranks. A `DTensor` brings its own
    group and axis. The other arguments are those of `atca.Engine`.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        device: str | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        axis: int = 0,
        precision: str | None = None,
        threads: int | None = None,
        regardless: bool = False,
    ) -> None:
        cores = max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self.engine = atca.Engine(
            model, device or str(ranks.device()), precision=precision, threads=threads or cores, regardless=regardless
        )
        """The rank's own engine, which tells of the model."""
        self._group = group
        self._axis = _arguments.whole("axis", axis, bits=2)
        self._work = np.array(_native.Slabs.work(self.engine._engine))
        # The last frame's cells with their ghosts, whose memory the next frame uses again.
        self._held: Tensor | None = None

    def rows(self, grid: Sequence[int], boundaries: _arguments.Boundaries | None = None) -> list[range]:
        """Each rank's rows of an even split that cuts no patch."""
        count = Ranks(self._group).count
        slabs = self._slabs(self.engine._between(boundaries), _arguments.settings(), grid, self._axis, count)
        side = grid[self._axis]
        return cuts.aligned([side * rank / count for rank in range(1, count)], side, slabs.unit)

    def predict(
        self, x: Any, *, boundaries: _arguments.Boundaries | None = None, **options: Unpack[_arguments.Options]
    ) -> Frame:
        """Predicts one frame, as `atca.Engine.predict` would on the whole field.

        `x` is a `DTensor` that is sharded along one axis of space, or the rank's own part as a tensor or an array. A
        budget, a tolerance and conserved sums hold for the whole field, and `depths` are those of the whole field.
        """
        return next(self.frames(x, 1, boundaries=boundaries, **options))

    def frames(
        self,
        x: Any,
        frames: int,
        *,
        every: int = 1,
        balance: bool = False,
        forcing: Mapping[str, Any] | None = None,
        boundaries: _arguments.Boundaries | None = None,
        **options: Unpack[_arguments.Options],
    ) -> Iterator[Frame]:
        """Yields each `every`-th frame of a rollout. A `forcing` channel has the rank's own rows of `x`.

        With `balance`, the cuts follow the work from frame to frame. A rank's own part then has other `rows` than
        it began with. A `DTensor` keeps its layout.
        """
        kept = _stepping.kept_frames(frames, every)
        settings = _arguments.settings(**options)
        engine = self.engine._between(boundaries)
        state, group, axis = self._own_part(x)
        peers = Ranks(group)
        dim = 2 + axis
        given = _rows_of(state, dim, peers)
        grid = [*state.shape[2:dim], given[-1].stop, *state.shape[dim + 1 :]]
        slabs = self._slabs(engine, settings, grid, axis, peers.count)
        engine.check_rollout(frames, grid)
        forced = _stepping.Forcing(engine, forcing, state.shape, frames)
        is_one_frame = self.engine.history == 1 and self.engine.static == 0
        rows = given
        working = cuts.aligned([own.start for own in given[1:]], grid[axis], slabs.unit)

        for time in range(frames):
            peers.sent_bytes = 0
            for channel, values in forced.channels(time, state).items():
                state = state.clone() if time == 0 else state
                is_field = values.shape[1:].numel() > 1
                state[:, channel] = peers.moved(values, dim - 1, given, rows) if is_field else values
            held = [range(*slabs.held((own.start, own.stop))) for own in working]
            cells = peers.moved(state, dim, rows, held, self._held).contiguous()
            self._held = None if cells.data_ptr() == state.data_ptr() else cells
            own = working[peers.rank]
            owned = cells.narrow(dim, own.start - held[peers.rank].start, len(own))
            now = _arguments.at_frame(settings, time, forced.parameters(time))
            try:
                prediction, found = self._predict(engine, slabs, (cells, owned), own, now, peers)
            except FloatingPointError as cause:
                raise FloatingPointError(f"at frame {time + 1}, {cause}") from None
            work = peers.reduce(self._work_of(found["steps"], axis, own, grid[axis]))
            rows = working
            if time + 1 < frames:
                # The caller may change a frame that it gets, and any other needs no copy.
                is_next_input = time not in kept and prediction.shape == owned.shape and is_one_frame
                state = prediction if is_next_input else _stepping.advanced(engine, owned, prediction)
                working = cuts.balanced(work, working, slabs.unit) if balance else working
            if time in kept:
                shown = rows if balance and not isinstance(x, DTensor) else given
                field = _like(x, peers.moved(prediction, dim, rows, shown), grid)
                steps = found["steps"].view(np.int32)
                yield Frame(
                    field,
                    shown[peers.rank],
                    own,
                    steps,
                    found["out_of_reach"],
                    cuts.shares(work, rows),
                    peers.sent_bytes,
                )

    def _own_part(self, x: Any) -> tuple[Tensor, dist.ProcessGroup | None, int]:
        """The rank's cells, the group, and the axis of the grid that is cut."""
        group = self._group
        axis = self._axis
        if isinstance(x, DTensor):
            placement, *others = x.placements
            if others or not isinstance(placement, Shard) or placement.dim < 2:
                raise ValueError(
                    f"`x` is placed as {x.placements}; shard it along one axis of space, on a mesh of one axis"
                )
            group = x.device_mesh.get_group()
            axis = placement.dim - 2
            x = x.to_local()
        part = x.detach().float() if isinstance(x, Tensor) else torch.tensor(_arguments.real_array("x", x))
        if part.dim() != 2 + len(self.engine.grid) or part.shape[1] != self.engine.channels or 2 + axis >= part.dim():
            raise ValueError(
                f"`x` has the shape {list(part.shape)}, but a part is [sample, channel, *space], with "
                f"{self.engine.channels} channel(s) and {len(self.engine.grid)} axes, of which axis {axis} is cut"
            )
        if part.is_cuda and str(part.device) != self.engine.device:
            raise ValueError(f"`x` is on {part.device}, but the engine is on {self.engine.device}")
        return part, group, axis

    def _slabs(
        self, engine: _native.Engine, settings: dict[str, Any], grid: Sequence[int], axis: int, count: int
    ) -> _native.Slabs:
        slabs = _native.Slabs(engine, settings, grid, axis)
        if count > slabs.most:
            raise ValueError(
                f"axis {axis} of the grid {list(grid)} can be split over at most {slabs.most} rank(s), and not "
                f"{count}: cuts lie at multiples of {slabs.unit} cells, and so must the end of a periodic axis"
            )
        return slabs

    def _predict(
        self,
        engine: _native.Engine,
        slabs: _native.Slabs,
        inputs: tuple[Tensor, Tensor],
        rows: range,
        settings: dict[str, Any],
        peers: Ranks,
    ) -> tuple[Tensor, dict[str, Any]]:
        """The `inputs` are the rank's cells with their ghosts, and without."""
        cells, owned = inputs
        channels = engine.prediction_shape([self.engine.channels, *self.engine.grid])[1]
        out = cells.new_empty(len(cells), channels, *owned.shape[2:])
        if cells.is_cuda:
            fields: Any = (raw(cells), raw(out), torch.cuda.current_stream(cells.device).cuda_stream)
        else:
            fields = (cells.numpy(), out.numpy())
        found = slabs.predict(engine, fields, (rows.start, rows.stop), settings, peers.reduce)
        for warning in found["warnings"] if peers.rank == 0 else ():
            warnings.warn(warning, stacklevel=3)
        return out, found

    def _work_of(self, steps: NDArray[np.uint32], axis: int, rows: range, side: int) -> NDArray[np.float64]:
        """The work of each row of the field, as far as this rank has done it."""
        by_patch = (
            np.moveaxis(self._work.take(steps, mode="clip"), 1 + axis, 0).reshape(steps.shape[1 + axis], -1).mean(1)
        )
        work = np.zeros(side)
        work[rows.start : rows.stop] = by_patch[np.arange(len(rows)) * len(by_patch) // len(rows)]
        return work


def _rows_of(part: Tensor, dim: int, peers: Ranks) -> list[range]:
    shapes = peers.gathered(part.shape)
    if len({(*shape[:dim], *shape[dim + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"the ranks' parts have the shapes {shapes}, which may differ only in their rows")
    return cuts.of_lengths([shape[dim] for shape in shapes])


def _like(x: Any, part: Tensor, grid: Sequence[int]) -> Any:
    """A rank's part of a prediction, as the kind of array that `x` is."""
    if not isinstance(x, DTensor):
        return part if isinstance(x, Tensor) else part.numpy()
    whole = torch.empty(*part.shape[:2], *grid, device="meta")
    return DTensor.from_local(part, x.device_mesh, x.placements, shape=whole.shape, stride=whole.stride())
