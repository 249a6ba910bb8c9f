"""An inference engine for adaptive neural PDE solvers. The names listed here are the package's stable interface."""

from atca.engine import Engine, Prediction

__all__ = ["Engine", "Prediction"]
