from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Field = NDArray[np.float32]

def command(arguments: list[str]) -> int: ...

class CudaArray:
    """A finished float32 prediction on a GPU. `torch.from_dlpack` and its kin take it without a copy."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

class Engine:
    facts: dict[str, Any]

    def __init__(self, model: str | PathLike[str], device: str, precision: str | None, threads: int | None) -> None: ...
    def predict(self, input: _Field, initial: _Field | None, settings: dict[str, Any]) -> dict[str, Any]: ...
    def predict_on_device(self, input: Any, initial: Any, out: Any, settings: dict[str, Any]) -> dict[str, Any]: ...
