"""An inference engine for adaptive neural PDE solvers. The names listed here are the package's stable interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from atca.engine import Engine, Prediction

# `eval` is left out, so that `from atca import *` does not hide Python's own.
__all__ = ["Engine", "Module", "Prediction", "adapt", "bench", "export", "profile"]

if TYPE_CHECKING:
    from atca.exporting import export
    from atca.measuring import bench, profile
    from atca.measuring import eval as eval
    from atca.module import Module
    from atca.train.adapting import adapt
else:

    def __getattr__(name: str) -> object:
        """These are imported on first use. Three need PyTorch, which inference does without."""
        homes = {"adapt": "atca.train.adapting", "export": "atca.exporting", "Module": "atca.module"}
        homes |= dict.fromkeys(["bench", "eval", "profile"], "atca.measuring")
        if name not in homes:
            raise AttributeError(f"module 'atca' has no attribute '{name}'")
        try:
            return getattr(import_module(homes[name]), name)
        except ModuleNotFoundError as error:
            raise ImportError(f"atca.{name} needs {error.name}; install the extra `atca[train]`") from error
