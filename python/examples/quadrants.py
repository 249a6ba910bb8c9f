"""Writes a four-quadrant Riemann problem for `atca solve euler`. The shipped `euler` saw nothing like it in training.

The states are those of configuration 12 in Lax and Liu (1998). The box is periodic, so they meet at four corners.
"""

import argparse
from pathlib import Path

import numpy as np

GAMMA = 1.4
# The density, the velocities and the pressure, by the halves of x and of y.
QUADRANTS = [[(0.8, 0.0, 0.0, 1.0), (1.0, 0.7276, 0.0, 1.0)], [(1.0, 0.0, 0.7276, 1.0), (0.5313, 0.0, 0.0, 0.4)]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--grid", type=int, default=512)
    args = parser.parse_args()
    half = np.arange(args.grid) * 2 // args.grid
    density, u, v, pressure = np.array(QUADRANTS)[half][:, half].transpose(2, 0, 1)
    energy = pressure / (GAMMA - 1) + density * (u**2 + v**2) / 2
    np.save(args.output, np.stack([density, density * u, density * v, energy]).astype(np.float32))


if __name__ == "__main__":
    main()
