"""Runs the `atca` binary as a user would, on any backend."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
BINARY = Path(os.environ.get("ATCA_BINARY", ROOT / "target/debug/atca"))
FIXTURES = ROOT / "tests/fixtures"
STANDIN = ROOT / "target/standin"
CUDA_TOOLS = ROOT / ".cuda/nvidia/cu13/bin"
# The environment in which the stand-in executes nvcc's code, and not the sources.
MACHINE_CODE = {"ATCA_STANDIN_SASS": 1}


@dataclass(frozen=True)
class Backend:
    device: str
    precision: str
    tolerance: float

    @property
    def flags(self):
        return [f"--device={self.device}", f"--precision={self.precision}"]

    def __str__(self):
        return f"{self.device}-{self.precision}"


REFERENCE, CPU = Backend("reference", "f32", 1e-5), Backend("cpu", "f32", 1e-5)
CUDA_F32, CUDA_F16 = Backend("cuda", "f32", 1e-5), Backend("cuda", "f16", 5e-3)
CUDA_BF16 = Backend("cuda", "bf16", 8 * 5e-3)  # three bits fewer than f16
BACKENDS = [REFERENCE, CPU, CUDA_F32, CUDA_F16, CUDA_BF16]


class Atca:
    """The binary, run in `folder`. Its GPU is the stand-in, so it uses the CPU unless a test names a device."""

    def __init__(self, folder):
        self.folder = folder

    def environment(self, **env):
        env = {"LD_LIBRARY_PATH": STANDIN, "ATCA_CACHE": self.folder / "cache"} | env
        return os.environ | {name: str(value) for name, value in env.items()}

    def driver_log(self, *args, **env):
        """The stand-in's lines for a command, and the command's JSON."""
        log = self.folder / "driver.log"
        log.unlink(missing_ok=True)
        report = self.json(*args, "--device=cuda", ATCA_STANDIN_LOG=log, **env)
        return [line for line in log.read_text().splitlines() if not line.endswith("etCurrent")], report

    def call(self, *args, **env):
        named = any(str(arg).startswith("--device") for arg in args)
        command = [BINARY, *map(str, args), *([] if named else ["--device=cpu"])]
        return subprocess.run(
            command, cwd=self.folder, env=self.environment(**env), capture_output=True, text=True, timeout=600
        )

    def __call__(self, *args, **env):
        done = self.call(*args, **env)
        assert done.returncode == 0, done.stderr
        return done

    def json(self, *args, **env):
        return json.loads(self(*args, "--json", **env).stdout)

    def refuses(self, *args, **env):
        """The one line with which a command fails."""
        done = self.call(*args, **env)
        assert done.returncode == 1, done.stderr
        (message,) = done.stderr.splitlines()
        assert message.startswith("error: ")
        return message

    def peak_kib(self, *args):
        """The most memory that a command held."""
        # A child's own peak starts at its parent's, so a small process stands between them.
        script = "import os, sys; _, code, use = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], {}), 0); "
        words = [sys.executable, "-S", "-c", script + "print(code, use.ru_maxrss)", BINARY, *args, "--device=cpu"]
        done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True, check=True)
        code, peak = map(int, done.stdout.split()[-2:])
        assert code == 0, done.stderr
        return peak

    def save(self, name, array):
        np.save(self.folder / name, np.asarray(array))
        return name

    def run(self, model, fields, *args, **env):
        """The arrays that `atca run` writes, less its labels. `fields` is a file, an array, or a dict of arrays."""
        if not isinstance(fields, str | Path):
            arrays = fields if isinstance(fields, dict) else {"input": fields}
            np.savez(self.folder / "input.npz", **{name: np.asarray(array) for name, array in arrays.items()})
            fields = "input.npz"
        self("run", model, fields, "-o", "out.npz", *args, **env)
        return {name: array for name, array in self.load("out.npz").items() if array.ndim > 1 and name != "static"}

    def load(self, name):
        with np.load(self.folder / name) as file:
            return dict(file)


def gas_at_rest(*grid):
    """`[channel, *space]`, with the density and the pressure 1."""
    state = np.array([1, *[0] * len(grid), 2.5], np.float32)
    return np.ascontiguousarray(np.broadcast_to(state.reshape(-1, *[1] * len(grid)), (len(state), *grid)))


def blast(*grid):
    gas = gas_at_rest(*grid)[None].copy()
    offsets = np.indices(grid) - np.reshape(grid, (-1, *[1] * len(grid))) * 0.45
    gas[0, -1] += 2 * (np.linalg.norm(offsets, axis=0) < min(grid) / 3)
    return gas


def assert_agrees(found, expected, tolerance):
    """Both the relative L2 error and the worst cell are under the tolerance. NaN fails."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) / np.linalg.norm(expected) < tolerance
    assert np.abs(found - expected).max() / np.abs(expected).max() < tolerance


def mean_error(prediction, truth):
    """The mean over samples of the relative L2 error."""
    prediction, truth = (np.reshape(array, (len(truth), -1)) for array in (prediction, truth))
    return np.mean(np.linalg.norm(prediction - truth, axis=1) / np.linalg.norm(truth, axis=1))


def waves(samples, cells=256):
    """Smooth periodic fields that differ from sample to sample."""
    x = np.linspace(-1, 1, cells, endpoint=False)
    return np.stack([np.sin(np.pi * x + i) + 0.2 * np.cos(2 * np.pi * x) for i in range(samples)]).astype(np.float32)


def cuobjdump(*args):
    env = os.environ | {"NVDISASM_PATH": str(CUDA_TOOLS)}
    return subprocess.run([CUDA_TOOLS / "cuobjdump", *args], env=env, capture_output=True, text=True, check=True).stdout


def kernel_runs(log):
    """The name and the counts of each kernel in the stand-in's log."""
    runs = (line.split()[1:] for line in log if line.startswith("kernel "))
    return [{"name": name} | {k: int(v) for k, v in (word.split("=") for word in words)} for name, *words in runs]
