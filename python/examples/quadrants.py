"""Writes four-quadrant Riemann problems for `atca solve euler`. No shipped model has trained on them.

They are the 19 configurations of Lax and Liu (1998). The box is periodic, so each one's states meet at four corners.
"""

import argparse
from pathlib import Path

import numpy as np

GAMMA = 1.4
# The density, the velocities and the pressure of each quadrant, anticlockwise from that of high x and high y.
CONFIGURATIONS = [
    [(1, 0, 0, 1), (0.5197, -0.7259, 0, 0.4), (0.1072, -0.7259, -1.4045, 0.0439), (0.2579, 0, -1.4045, 0.15)],
    [(1, 0, 0, 1), (0.5197, -0.7259, 0, 0.4), (1, -0.7259, -0.7259, 1), (0.5197, 0, -0.7259, 0.4)],
    [(1.5, 0, 0, 1.5), (0.5323, 1.206, 0, 0.3), (0.138, 1.206, 1.206, 0.029), (0.5323, 0, 1.206, 0.3)],
    [(1.1, 0, 0, 1.1), (0.5065, 0.8939, 0, 0.35), (1.1, 0.8939, 0.8939, 1.1), (0.5065, 0, 0.8939, 0.35)],
    [(1, -0.75, -0.5, 1), (2, -0.75, 0.5, 1), (1, 0.75, 0.5, 1), (3, 0.75, -0.5, 1)],
    [(1, 0.75, -0.5, 1), (2, 0.75, 0.5, 1), (1, -0.75, 0.5, 1), (3, -0.75, -0.5, 1)],
    [(1, 0.1, 0.1, 1), (0.5197, -0.6259, 0.1, 0.4), (0.8, 0.1, 0.1, 0.4), (0.5197, 0.1, -0.6259, 0.4)],
    [(0.5197, 0.1, 0.1, 0.4), (1, -0.6259, 0.1, 1), (0.8, 0.1, 0.1, 1), (1, 0.1, -0.6259, 1)],
    [(1, 0, 0.3, 1), (2, 0, -0.3, 1), (1.039, 0, -0.8133, 0.4), (0.5197, 0, -0.4259, 0.4)],
    [(1, 0, 0.4297, 1), (0.5, 0, 0.6076, 1), (0.2281, 0, -0.6076, 0.3333), (0.4562, 0, -0.4297, 0.3333)],
    [(1, 0.1, 0, 1), (0.5313, 0.8276, 0, 0.4), (0.8, 0.1, 0, 0.4), (0.5313, 0.1, 0.7276, 0.4)],
    [(0.5313, 0, 0, 0.4), (1, 0.7276, 0, 1), (0.8, 0, 0, 1), (1, 0, 0.7276, 1)],
    [(1, 0, -0.3, 1), (2, 0, 0.3, 1), (1.0625, 0, 0.8145, 0.4), (0.5313, 0, 0.4276, 0.4)],
    [(2, 0, -0.5606, 8), (1, 0, -1.2172, 8), (0.4736, 0, 1.2172, 2.6667), (0.9474, 0, 1.1606, 2.6667)],
    [(1, 0.1, -0.3, 1), (0.5197, -0.6259, -0.3, 0.4), (0.8, 0.1, -0.3, 0.4), (0.5313, 0.1, 0.4276, 0.4)],
    [(0.5313, 0.1, 0.1, 0.4), (1.0222, -0.6179, 0.1, 1), (0.8, 0.1, 0.1, 1), (1, 0.1, 0.8276, 1)],
    [(1, 0, -0.4, 1), (2, 0, -0.3, 1), (1.0625, 0, 0.2145, 0.4), (0.5197, 0, -1.1259, 0.4)],
    [(1, 0, 1, 1), (2, 0, -0.3, 1), (1.0625, 0, 0.2145, 0.4), (0.5197, 0, 0.2741, 0.4)],
    [(1, 0, 0.3, 1), (2, 0, -0.3, 1), (1.0625, 0, 0.2145, 0.4), (0.5197, 0, -0.4259, 0.4)],
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--grid", type=int, default=512)
    numbers = range(1, len(CONFIGURATIONS) + 1)
    parser.add_argument("--configurations", type=int, nargs="+", choices=numbers, default=[12], metavar="N")
    args = parser.parse_args()
    half = np.arange(args.grid) * 2 // args.grid
    quadrants = np.array([[2, 1], [3, 0]])[half][:, half]
    states = np.array(CONFIGURATIONS)[np.array(args.configurations) - 1]
    density, u, v, pressure = np.moveaxis(states[:, quadrants], -1, 0)
    energy = pressure / (GAMMA - 1) + density * (u**2 + v**2) / 2
    np.save(args.output, np.stack([density, density * u, density * v, energy], 1).astype(np.float32))


if __name__ == "__main__":
    main()
