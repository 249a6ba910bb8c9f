"""The engine as a contender: a process that makes one prediction each time that it is asked."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor


class PeerError(Exception):
    """The comparison cannot be made, or would not be fair."""


class Engine:
    """A turn names the `model` and `input` files, and optionally a `uniform` depth or a `budget`, and a `halo`."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self.command = command
        self.folder = folder
        self.setting: dict[str, Any] = {}
        try:
            self.process = subprocess.Popen(
                [*command, "pace"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        except OSError as error:
            raise PeerError(f"cannot start {command[0]} ({error.strerror}); name the binary with --engine") from error

    def report(self, *words: str) -> dict[str, Any]:
        """The JSON of another of the engine's commands."""
        done = subprocess.run([*self.command, *words, "--json"], stdout=subprocess.PIPE)
        if done.returncode:
            raise PeerError(f"`atca {words[0]}` failed; its message is above")
        return json.loads(done.stdout)

    def save_input(self, fields: Tensor) -> str:
        path = self.folder / f"input-{'-'.join(map(str, fields.shape))}.npy"
        np.save(path, fields.numpy())
        return str(path)

    def predict(self, turn: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The field, and each patch's depth."""
        self.setting = self._ask(turn | {"output": str(self.folder / "output.npz")})
        with np.load(self.folder / "output.npz") as arrays:
            return torch.from_numpy(arrays["prediction"]), torch.from_numpy(arrays["steps"]).long()

    def time(self, turn: dict[str, Any]) -> tuple[float, float]:
        """The refinement's milliseconds, and the total."""
        answer = self._ask(turn)
        return answer["refine_ms"], answer["total_ms"]

    def close(self) -> None:
        self.process.communicate()

    def _ask(self, turn: dict[str, Any]) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        try:
            print(json.dumps(turn), file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError) as error:
            raise PeerError("the engine stopped; its message is above") from error
