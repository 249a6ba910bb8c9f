"""Equations whose residual the engine computes."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Burgers:
    """u_t + u u_x = nu u_xx on a periodic interval. Its one parameter is nu."""

    length: float = 2.0

    def residual(self, a: Tensor, u: Tensor, params: Tensor, dt: float) -> Tensor:
        """The midpoint residual of the step from `a` to `u`, times dt."""
        dx = self.length / a.shape[-1]
        middle = (a + u) / 2
        left, right = middle.roll(1, -1), middle.roll(-1, -1)
        return u - a + dt * ((right**2 - left**2) / (4 * dx) - params * (right - 2 * middle + left) / dx**2)
