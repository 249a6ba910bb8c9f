"""Two libraries of CUDA tensors: PyTorch, and one on the bare driver, which the stand-in can run too.

Each delays its copies, so that a reader that does not wait for their stream sees NaN.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float32]

_DLPACK_CUDA = 2
_LEGACY_STREAM = 1
_NON_BLOCKING = 1
# About 20 ms on a GPU.
_DELAY_CYCLES = 30_000_000


class Library(Protocol):
    """All work is queued on the thread's current stream and device."""

    name: str

    def upload(self, values: Values) -> Any: ...
    def copy(self, tensor: Any) -> Any: ...
    def download(self, tensor: Any) -> Values: ...
    def from_dlpack(self, producer: Any) -> Any: ...
    def side_stream(self) -> contextlib.AbstractContextManager[Any]: ...
    def on_device(self, ordinal: int) -> contextlib.AbstractContextManager[Any]: ...
    def current_device(self) -> int: ...
    def synchronize(self) -> None: ...


class Torch:
    def __init__(self) -> None:
        import torch

        self._torch = torch
        self.name = f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}"

    def upload(self, values: Values) -> Any:
        return self.copy(self._torch.from_numpy(values).cuda())

    def copy(self, tensor: Any) -> Any:
        copy = self._torch.full_like(tensor, float("nan"))
        self._torch.cuda._sleep(_DELAY_CYCLES)
        return copy.copy_(tensor)

    def download(self, tensor: Any) -> Values:
        return tensor.cpu().numpy()

    def from_dlpack(self, producer: Any) -> Any:
        return self._torch.utils.dlpack.from_dlpack(producer)

    def side_stream(self) -> contextlib.AbstractContextManager[Any]:
        return self._torch.cuda.stream(self._torch.cuda.Stream())

    def on_device(self, ordinal: int) -> contextlib.AbstractContextManager[Any]:
        return self._torch.cuda.device(ordinal)

    def current_device(self) -> int:
        return self._torch.cuda.current_device()

    def synchronize(self) -> None:
        self._torch.cuda.synchronize()


class _Header(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (("data", c_void_p), ("device_type", c_int), ("device_id", c_int))

    @classmethod
    def of(cls, capsule: object) -> "_Header":
        signature = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
        return cls.from_address(signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


class Driver:
    """The stand-in runs a stream only when something waits for it, which is the delay. It frees none of its memory."""

    def __init__(self) -> None:
        self._cuda = ctypes.CDLL("libcuda.so")
        self._thread = threading.local()
        self.call("cuInit", 0)
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), 0)
        self.name = f"the driver's own calls on {name.value.decode()}"

    def call(self, function: str, *args: object) -> None:
        if status := getattr(self._cuda, function)(*args):
            raise RuntimeError(f"{function} gave the CUDA error {status}")

    def make(self, function: str, *args: object) -> c_void_p:
        handle = c_void_p()
        self.call(function, byref(handle), *args)
        return handle

    @property
    def stream(self) -> c_void_p:
        return getattr(self._thread, "stream", c_void_p(_LEGACY_STREAM))

    def _empty(self, like: NDArray[Any]) -> "DriverTensor":
        device = self.current_device()
        return DriverTensor(self, self.make("cuMemAllocAsync", c_size_t(like.nbytes), self.stream), like, device)

    def upload(self, values: NDArray[Any]) -> "DriverTensor":
        tensor = self._empty(values)
        self.call("cuMemcpyHtoDAsync_v2", tensor.address, values.ctypes, c_size_t(values.nbytes), self.stream)
        return tensor

    def copy(self, tensor: "DriverTensor") -> "DriverTensor":
        copy = self._empty(tensor.like)
        self.call("cuMemcpyDtoDAsync_v2", copy.address, tensor.address, c_size_t(tensor.like.nbytes), self.stream)
        return copy

    def download(self, tensor: "DriverTensor") -> Values:
        values = np.empty_like(tensor.like)
        self.call("cuMemcpyDtoHAsync_v2", values.ctypes, tensor.address, c_size_t(values.nbytes), self.stream)
        return values

    def from_dlpack(self, producer: Any) -> "DriverTensor":
        capsule = producer.__dlpack__(stream=self.stream.value)
        header = _Header.of(capsule)
        like = np.empty(producer.shape, np.float32)
        return DriverTensor(self, c_void_p(header.data), like, header.device_id, owner=capsule)

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        self.current_device()
        earlier = self.stream
        self._thread.stream = self.make("cuStreamCreate", _NON_BLOCKING)
        try:
            yield
        finally:
            self._thread.stream = earlier

    @contextlib.contextmanager
    def on_device(self, ordinal: int) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", self.make("cuDevicePrimaryCtxRetain", ordinal))
        try:
            yield
        finally:
            self.make("cuCtxPopCurrent_v2")

    def current_device(self) -> int:
        """As in the CUDA runtime, this is the current context's device, and a thread without one takes device 0's."""
        if not self.make("cuCtxGetCurrent"):
            self.call("cuCtxSetCurrent", self.make("cuDevicePrimaryCtxRetain", 0))
        device = c_int()
        self.call("cuCtxGetDevice", byref(device))
        return device.value

    def synchronize(self) -> None:
        self.current_device()
        self.call("cuCtxSynchronize")


class DriverTensor:
    def __init__(
        self, driver: Driver, address: c_void_p, like: NDArray[Any], device: int, owner: object = None
    ) -> None:
        """`like` gives the shape, strides and type. `owner` keeps another library's memory alive."""
        self.driver = driver
        self.address = address
        self.like = like
        self.device = device
        self.owner = owner

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device

    def __dlpack__(self, *, stream: int | None = None, **_: object) -> object:
        if self.device != self.driver.current_device():
            raise BufferError("as in PyTorch, only a tensor of the current device can be exported")
        event = self.driver.make("cuEventCreate", 0)
        self.driver.call("cuEventRecord", event, self.driver.stream)
        self.driver.call("cuStreamWaitEvent", c_void_p(stream), event, 0)
        # NumPy describes the layout, and only the place of the values is changed.
        capsule = self.like.__dlpack__()
        header = _Header.of(capsule)
        header.data = self.address
        header.device_type = _DLPACK_CUDA
        header.device_id = self.device
        return capsule
