"""Run by test_bindings.py on the stand-in: a small DLPack library of CUDA tensors, and the engine's use of it."""

import ctypes
import os
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

import atca
from harness import waves

cuda = ctypes.CDLL("libcuda.so")
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Header(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("device_type", ctypes.c_int), ("device_id", ctypes.c_int))


def header(capsule):
    return Header.from_address(capsule_pointer(capsule, b"dltensor"))


def make(call, *args):
    handle = c_void_p()
    assert getattr(cuda, call)(byref(handle), *args) == 0
    return handle


def download(address, like):
    found = np.zeros_like(like)
    assert cuda.cuMemcpyDtoHAsync_v2(found.ctypes, address, c_size_t(found.nbytes), make("cuStreamCreate", 0)) == 0
    return found


class Tensor:
    """Its values wait on its own stream, so a reader that does not wait for that stream sees NaN."""

    def __init__(self, values, device=0):
        self.values, self.device, self.stream = values, device, make("cuStreamCreate", 0)
        self.address = make("cuMemAllocAsync", c_size_t(values.nbytes), self.stream)
        assert cuda.cuMemcpyHtoDAsync_v2(self.address, values.ctypes, c_size_t(values.nbytes), self.stream) == 0

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream=None, **_):
        event = make("cuEventCreate", 0)
        assert cuda.cuEventRecord(event, self.stream) == cuda.cuStreamWaitEvent(c_void_p(stream), event, 0) == 0
        capsule = self.values.__dlpack__()
        fields = header(capsule)
        fields.data, fields.device_type, fields.device_id = self.address, 2, self.device
        return capsule


engine, log = atca.Engine("burgers", "cuda"), Path(os.environ["ATCA_STANDIN_LOG"])
x = waves(2)[:, None]
expected, base = engine.predict(x), engine.predict(x, uniform=0).prediction

# Nothing as large as a field is uploaded, and the stand-in's stream order holds.
tensor, start = Tensor(x), len(log.read_text())
found = engine.predict(tensor)
uploads = [int(line.split()[1]) for line in log.read_text()[start:].splitlines() if line.startswith("upload ")]
assert 0 < max(uploads) < x[0].nbytes
assert (found.prediction.shape, found.prediction.__dlpack_device__()) == (x.shape, (2, 0))
assert np.array_equal(found.steps, expected.steps) and np.array_equal(found.difficulty, expected.difficulty)

# A result is an input in its turn, and a consumer's capsule keeps its memory alive.
second = engine.predict(found.prediction).prediction.__dlpack__(stream=1)
assert np.array_equal(download(c_void_p(header(second).data), x), engine.predict(expected.prediction).prediction)

out = Tensor(np.zeros_like(x))
assert engine.predict(Tensor(x), initial=Tensor(1.01 * base), out=out).prediction is out
assert np.array_equal(download(out.address, x), engine.predict(x, initial=1.01 * base).prediction)

for error, message, tensor, arguments in [
    (TypeError, "float32", Tensor(x.astype(np.float64)), {}),
    (ValueError, "contiguous", Tensor(np.asfortranarray(x)), {}),
    (ValueError, "on cuda:1, but the engine is on cuda:0", Tensor(x, device=1), {}),
    (ValueError, r"the output has the shape \[1, 1, 256\]", Tensor(x), {"out": Tensor(x[:1])}),
    (ValueError, "on the input's device", Tensor(x), {"initial": x}),
    (FloatingPointError, "not finite", Tensor(np.full_like(x, np.nan)), {"uniform": 0}),
]:
    with pytest.raises(error, match=message):
        engine.predict(tensor, **arguments)
with pytest.raises(ValueError, match="this engine runs on cpu"):
    atca.Engine("burgers", "cpu").predict(Tensor(x))
