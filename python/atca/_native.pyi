from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Field = NDArray[np.float32]

def command(arguments: list[str]) -> int: ...

class Engine:
    facts: dict[str, Any]

    def __init__(self, model: str | PathLike[str], device: str, precision: str | None, threads: int | None) -> None: ...
    def predict(self, input: _Field, initial: _Field | None, settings: dict[str, Any]) -> dict[str, Any]: ...
