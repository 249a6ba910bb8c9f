"""Writes data files as their publishers do, with h5py and SciPy, and makes models that are easy to predict."""

import h5py
import hdf5plugin
import numpy as np
from torch import nn

from atca.exporting import modelfile
from atca.nn.equations import Custom
from atca.nn.pipeline import Pipeline, Problem

# Once netCDF4 is imported, h5py would take that package's filters, which are built for another copy of HDF5.
hdf5plugin.register(force=True)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def centres(cells, start=0.0, end=1.0):
    return np.linspace(start, end, 2 * cells + 1, dtype=np.float32)[1::2]


def write_hdf5(path, arrays, attributes=(), libver=None, **storage):
    """`storage` applies to the arrays of several axes."""
    with h5py.File(path, "w", libver=libver) as file:
        file.attrs.update(attributes)
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **(storage if np.ndim(array) > 1 else {}))
    return path


def write_matlab_73(path, arrays, **storage):
    """HDF5 behind MATLAB's header, with the axes reversed and at least two of them."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            stored = np.ascontiguousarray(np.atleast_2d(array).T)
            if np.iscomplexobj(stored):
                stored = stored.view([("real", stored.real.dtype), ("imag", stored.real.dtype)])
            file.create_dataset(name, data=stored, **storage).attrs["MATLAB_class"] = np.bytes_("double")
        file.create_dataset("note", data=np.full((9, 2), 97, "u2")).attrs["MATLAB_class"] = np.bytes_("char")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


def _coordinates(grid, frames, dt, domain=(0, 1)):
    """PDEBench's, which have one time too many."""
    space = {f"{axis}-coordinate": centres(side, *domain) for axis, side in zip("xyz", grid, strict=False)}
    return space | {"t-coordinate": np.float32(dt) * np.arange(frames + 1, dtype=np.float32)}


# Each of these takes `[sample, time, channel, *space]`.


def pdebench_burgers(path, u, dt=0.5, nu=0.01, domain=(-1, 1), **storage):
    arrays = {"tensor": u[:, :, 0]} | _coordinates(u.shape[3:], u.shape[1], dt, domain)
    return write_hdf5(path, arrays, {"Nu": nu}, **storage)


def pdebench_darcy(path, u):
    return write_hdf5(path, {"nu": u[:, 0, 0], "tensor": u[:, 1]} | _coordinates(u.shape[3:], 9, 0.2), {"beta": 1.0})


def pdebench_shallow_water(path, u, dt=0.5):
    grid = {"x": centres(u.shape[3]), "y": centres(u.shape[4]), "t": dt * np.arange(u.shape[1], dtype=np.float32)}
    arrays = {f"{sample:04}/data": np.moveaxis(frames, 1, -1) for sample, frames in enumerate(u)}
    return write_hdf5(path, arrays | {f"{s:04}/grid/{name}": grid[name] for s in range(len(u)) for name in grid})


def pdebench_incompressible(path, u, dt=0.5):
    velocity = np.moveaxis(u, 2, -1)
    arrays = {"velocity": velocity, "particles": 2 * velocity[..., :1], "force": 3 * velocity[:, 0]}
    arrays["t"] = np.tile(dt * np.arange(u.shape[1], dtype=np.float32), (len(u), 1))
    return write_hdf5(path, arrays, compression="lzf", shuffle=True)


def pdebench_compressible(path, u, dt=0.5):
    arrays = dict(zip(["density", "pressure", "Vx", "Vy", "Vz"], np.moveaxis(u, 2, 0), strict=False))
    return write_hdf5(path, arrays | _coordinates(u.shape[3:], u.shape[1], dt), {"eta": 0.1})


def pdearena(path, u, dt=0.5, length=1.0):
    """`dt` and `length` may have a value for each trajectory."""
    (samples, frames, _, *grid), each = u.shape, np.ones((len(u), 1))
    dt, length = (np.reshape(value, (-1, 1)) * each for value in (dt, length))
    arrays = {"u": u[:, :, 0], "t": dt * np.arange(frames), "dt": dt.reshape(samples)}
    for axis, side in zip("xy", grid, strict=False):
        arrays |= {axis: length * np.arange(side) / side, f"d{axis}": length.reshape(samples) / side}
    return write_hdf5(path, {f"test/{name}": array for name, array in arrays.items()})


class Same(nn.Module):
    def forward(self, a, params=None):
        return a * 1.0


def save_model(atca, grid, channels=1, dt=0.5, module=None, **problem):
    """By default it predicts its input, so that `run` shows what was read."""
    path, problem = atca.folder / "model.safetensors", Problem(grid, [True] * len(grid), channels, dt, **problem)
    modelfile.save(Pipeline(problem, module or Same()), path, "made")
    return path


class Change(nn.Module):
    def forward(self, a, u0, spacing):
        return u0 - a


def save_model_with_equation(atca, grid, channels=1):
    """It too predicts its input, but knows which axis is x. Its domain has the length one."""
    return save_model(atca, grid, channels, equation=Custom(1.0, Change())).rename(atca.folder / "equation.safetensors")


def read(atca, model, file, *flags):
    """Every chosen frame of every chosen sample, as `[sample × time, channel, *space]`."""
    every = [] if any(flag.startswith("--frames") for flag in flags) else ["--frames=:"]
    return atca.run(model, file, *every, *flags)["prediction"][:, 0]


def flat(u):
    return u.reshape(-1, *u.shape[2:])
