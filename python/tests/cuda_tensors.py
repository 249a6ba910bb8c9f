"""Run by test_bindings.py on a stand-in with two devices: the engine's use of another library's CUDA tensors."""

import os
from pathlib import Path

import numpy as np
import pytest

import atca
from atca.gpu_check.libraries import Driver
from harness import waves

log = Path(os.environ["ATCA_STANDIN_LOG"])
cuda = Driver()
engine = atca.Engine("burgers", "cuda")
x = waves(2)[:, None]
expected = engine.predict(x)
base = engine.predict(x, uniform=0).prediction
assert not cuda.make("cuCtxGetCurrent"), "a thread that had no context still has none"


def calls_since(start):
    return log.read_text()[start:].splitlines()


# Nothing as large as a field is uploaded, and the stand-in's stream order holds.
tensor = cuda.upload(x)
start = len(log.read_text())
found = engine.predict(tensor)
uploads = [int(line.split()[1]) for line in calls_since(start) if line.startswith("upload ")]
assert 0 < max(uploads) < x[0].nbytes
assert (found.prediction.shape, found.prediction.__dlpack_device__()) == (x.shape, (2, 0))
assert np.array_equal(found.steps, expected.steps) and np.array_equal(found.difficulty, expected.difficulty)

# A result is an input in its turn, even of an engine that goes first, and a consumer's capsule keeps its memory alive.
second = cuda.from_dlpack(atca.Engine("burgers", "cuda").predict(found.prediction).prediction)
assert np.array_equal(cuda.download(second), engine.predict(expected.prediction).prediction)

# Dropping results waits for nothing, unless a consumer may read on another stream than the default one.
start = len(log.read_text())
del found, second
assert calls_since(start).count("cuMemFreeAsync") == 2
assert [call for call in calls_since(start) if "Synchronize" in call] == []
engine.predict(tensor).prediction.__dlpack__(stream=-1)
assert "cuCtxSynchronize" in calls_since(start)

# As CuPy does, a consumer destroys its stream while it still holds the result.
with cuda.side_stream():
    held = cuda.from_dlpack(engine.predict(cuda.upload(x)).prediction)
    copy = cuda.copy(held)
    cuda.call("cuStreamDestroy_v2", cuda.stream)
del held
assert np.array_equal(cuda.download(copy), expected.prediction)

# Results come from the engine's own pool, which keeps their memory for the next ones.
assert calls_since(start).count("cuMemAllocFromPoolAsync") == 2
assert f"pool keeps {2**64 - 1}" in calls_since(0)

out = cuda.upload(np.zeros_like(x))
assert engine.predict(cuda.upload(x), initial=cuda.upload(1.01 * base), out=out).prediction is out
assert np.array_equal(cuda.download(out), engine.predict(x, initial=1.01 * base).prediction)

with cuda.on_device(1):
    elsewhere = cuda.upload(x)
for error, message, tensor, arguments in [
    (TypeError, "float32", cuda.upload(x.astype(np.float64)), {}),
    (ValueError, "contiguous", cuda.upload(np.asfortranarray(x)), {}),
    (ValueError, "on cuda:1, but the engine is on cuda:0", elsewhere, {}),
    (ValueError, r"the output has the shape \[1, 1, 256\]", cuda.upload(x), {"out": cuda.upload(x[:1])}),
    (ValueError, "on the input's device", cuda.upload(x), {"initial": x}),
    (FloatingPointError, "not finite", cuda.upload(np.full_like(x, np.nan)), {"uniform": 0}),
]:
    with cuda.on_device(1):
        with pytest.raises(error, match=message):
            engine.predict(tensor, **arguments)
        assert cuda.current_device() == 1
with pytest.raises(ValueError, match="this engine runs on cpu"):
    atca.Engine("burgers", "cpu").predict(cuda.upload(x))
