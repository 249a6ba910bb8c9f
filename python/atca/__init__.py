"""An inference engine for adaptive neural PDE solvers. The names listed here are the package's stable interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from atca.engine import Engine, Prediction

__all__ = ["Engine", "Prediction", "adapt", "export"]

if TYPE_CHECKING:
    from atca.exporting import export
    from atca.train.adapting import adapt
else:

    def __getattr__(name: str) -> object:
        """These need PyTorch, which inference does without."""
        homes = {"adapt": "atca.train.adapting", "export": "atca.exporting"}
        if name not in homes:
            raise AttributeError(f"module 'atca' has no attribute '{name}'")
        try:
            return getattr(import_module(homes[name]), name)
        except ModuleNotFoundError as error:
            raise ImportError(f"atca.{name} needs {error.name}; install the extra `atca[train]`") from error
