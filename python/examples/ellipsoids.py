"""Writes ellipsoids.npz: clouds on ellipsoids, with the exact pressure coefficient of potential flow along x.

The points are independent draws, so they are less regular than those of `atca solve potential-flow`.
"""

import numpy as np
from numpy.typing import NDArray


def peak_speed(semi_axes: NDArray[np.float64]) -> float:
    """The speed at the widest section, which is 2 / (2 - alpha) for Green's integral alpha."""
    nodes, weights = np.polynomial.legendre.leggauss(64)
    # The integral runs over s from 0 to infinity, and 1 + s = 1 / t² makes it smooth on (0, 1).
    t = (nodes + 1) / 2
    squares = semi_axes[:, None] ** 2 + 1 / t**2 - 1
    alpha = semi_axes.prod() * np.sum(weights / (t**3 * squares[0] * np.sqrt(squares.prod(0))))
    return float(2 / (2 - alpha))


def ellipsoid(semi_axes: NDArray[np.float64], directions: NDArray[np.float64]) -> tuple[NDArray[np.float32], ...]:
    """The input and the target as `[channel, point]`, for `[axis, point]` directions of any length."""
    on_sphere = directions / np.linalg.norm(directions, axis=0)
    normals = on_sphere / semi_axes[:, None]
    normals /= np.linalg.norm(normals, axis=0)
    pressure = 1 - peak_speed(semi_axes) ** 2 * (1 - normals[:1] ** 2)
    return np.concatenate([on_sphere * semi_axes[:, None], normals]).astype(np.float32), pressure.astype(np.float32)


def main() -> None:
    random = np.random.default_rng(0)
    bodies = [ellipsoid(random.uniform(0.6, 1.4, 3), random.standard_normal((3, 1024))) for _ in range(256)]
    inputs, targets = map(np.stack, zip(*bodies, strict=True))
    np.savez("ellipsoids.npz", input=inputs, target=targets)


if __name__ == "__main__":
    main()
