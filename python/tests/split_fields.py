"""Run by test_distributed.py on each rank: a split field gets the depths and the result of the whole one."""

import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import atca
from atca import distributed
from harness import assert_agrees
from stage_models import disc, rough, step_profile

dist.init_process_group("gloo")
rank, count = dist.get_rank(), dist.get_world_size()
device = f"cuda:{rank}" if sys.argv[1] == "cuda" else "cpu"


def uneven(side):
    """This rank's rows of a split that cuts patches."""
    cuts = [0, *(int(side * ((index + 1) / count) ** 1.3) for index in range(count))]
    return np.arange(cuts[rank], cuts[rank + 1])


def compare(model, x, axis, patch, balance=False, **options):
    whole = atca.Engine(model, "cpu", threads=1, regardless=True).rollout(x, 2, **options)
    engine = distributed.Engine(model, device, axis=axis, precision="f32", threads=1, regardless=True)
    part = x.take(uneven(x.shape[2 + axis]), 2 + axis)
    frames = list(engine.frames(part, 2, balance=balance, **options))
    assert len(np.unique(whole.steps)) > 1
    for time, frame in enumerate(frames):
        patches = range(frame.computed.start // patch, -(-frame.computed.stop // patch))
        assert np.array_equal(frame.steps, whole.steps[:, time].take(patches, 1 + axis))
        parts = [None] * count
        dist.all_gather_object(parts, frame.prediction)
        assert_agrees(np.concatenate(parts, 2 + axis), whole.prediction[:, time], 1e-5)
        assert sum(frame.shares) == pytest.approx(1)
    return frames


torch.manual_seed(0)
cases = [([301], 0, "wall/open"), ([64, 24], 0, "periodic"), ([16, 53], 1, "periodic,wall")]
cases += [([40, 8, 12], 0, "periodic,wall,open")] * (device == "cpu")
for grid, axis, boundaries in cases:
    x = rough(*grid)
    for effort in {"threshold": 0.002}, {"budget": 0.4}, {"tolerance": 2.0 ** -len(grid)}:
        compare(f"{len(grid)}.safetensors", x, axis, 4, boundaries=boundaries, **effort)

# The budget ends among equal priorities.
compare("2.safetensors", np.tile(disc(16, 5), (6, 1)), 0, 4, boundaries="periodic", budget=0.27)
compare("m.safetensors", np.tile(step_profile(), (2, 1)), 0, 8, budget=0.2)

# The cuts move towards a front that lies in the first rows.
x = rough(128, 16)
x[:, :, 32:] = 0
first, second = compare("2.safetensors", x, 0, 4, balance=True, boundaries="wall", threshold=1e-6)
assert max(second.shares) < max(first.shares)

engine = distributed.Engine("2.safetensors", device, precision="f32", threads=1)
x = rough(24, 70)
split = distribute_tensor(torch.tensor(x), init_device_mesh("cpu", (count,)), [Shard(3)])
found = engine.predict(split, boundaries="wall").prediction
assert found.placements == split.placements
assert_agrees(found.full_tensor(), atca.Engine("2.safetensors", "cpu").predict(x, boundaries="wall").prediction, 1e-5)

x[0, 1, 23, 5] = np.nan
with pytest.raises(ValueError, match=rf"on rank {count - 1}, the input holds NaN at index \[0, 1, 23, 5\]"):
    engine.predict(x.take(uneven(24), 2), boundaries="wall")
with pytest.raises(ValueError, match=r"cannot be split over ranks.*`group_norm` needs the whole field"):
    distributed.Engine("navier-stokes", device).predict(np.zeros([1, 1, 32, 64]))
# Gloo aborts if Python ends while one of its threads still holds a tensor.
dist.barrier()
dist.destroy_process_group()
