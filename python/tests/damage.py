"""Damages data files and model files at random, and checks that each gives one message or a result.

python python/tests/damage.py 10000 [--seed N] [--keep FOLDER]
"""

import argparse
import collections
import json
import random
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import safetensors
import safetensors.torch
import scipy.io
import xarray
from the_well.utils.dummy_data import write_dummy_data

import layouts
from atca.exporting import modelfile
from harness import BINARY, FIXTURES, ROOT, Atca, waves

SECONDS, KIB = 10, 2 * 1024**2
HUGE = [0, 1, 255, 2**15, 2**16 - 1, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**40, 2**63 - 1, 2**63, 2**64 - 1]
MODELS = ["burgers", "burgers-dr", "burgers-recurrent", "darcy", "navier-stokes"]


@dataclass
class Subject:
    """A sound file, and the commands that read it. `{}` stands for its path."""

    path: Path
    commands: list[list]
    # A checksum covers the whole file, so any result must be this one.
    prediction: np.ndarray | None = None


def write_links(path, source):
    """A virtual field with scales, and coordinates behind external links."""
    layout = h5py.VirtualLayout((3, 4, 16), "f4")
    for sample in range(3):
        layout[sample] = h5py.VirtualSource(source, "u", (3, 4, 16))[sample]
    with h5py.File(path, "w") as file:
        file["t"] = h5py.ExternalLink(source, "t")
        file.create_dataset("x", data=layouts.centres(16)).make_scale()
        file.create_virtual_dataset("u", layout).dims[2].attach_scale(file["x"])


def data_files(atca):
    def model(name, grid, channels, dt=0.5):
        return layouts.save_model(atca, grid, channels, dt).rename(atca.folder / f"{name}.safetensors")

    line, plane, two = model("line", [16], 1), model("plane", [4, 6], 1), model("two", [4, 6], 2)
    steady, gas, well = model("steady", [4, 6], 1, None), model("gas", [4, 6], 4), model("well", [32, 32], 2, 1 / 9)
    u, v = layouts.noise(3, 4, 1, 16), layouts.noise(3, 4, 4, 4, 6)
    arrays = {"u": u[:, :, 0], "t": np.arange(4) / 2, "x": layouts.centres(16), "nu": np.ones(3)}
    chunked = {"chunks": (2, 2, 8), "compression": "gzip", "shuffle": True}
    named = xarray.Dataset({"u": (("sample", "time", "x"), arrays["u"])}, {"time": arrays["t"], "x": arrays["x"]})
    packed = {"u": {"dtype": "int16", "scale_factor": 1e-3, "_FillValue": -32768}}
    filters = {
        "zstd": hdf5plugin.Zstd(),
        "lz4": hdf5plugin.LZ4(),
        "bzip2": hdf5plugin.BZip2(),
        "blosc": hdf5plugin.Blosc(),
        "blosc2": hdf5plugin.Blosc2(),
        "bitshuffle": hdf5plugin.Bitshuffle(),
    }
    # Whole numbers compress, so that a filter does more than copy them.
    coarse = arrays | {"u": np.round(arrays["u"])}
    layouts.write_hdf5(atca.folder / "source.h5", arrays)
    writers = {
        "c.npy": (line, lambda path: np.save(path, u)),
        "fortran.npy": (line, lambda path: np.save(path, np.asfortranarray(u.astype(">f8")))),
        "stored.npz": (line, lambda path: np.savez(path, **arrays)),
        "compressed.npz": (line, lambda path: np.savez_compressed(path, **arrays)),
        "5.mat": (line, lambda path: scipy.io.savemat(path, arrays | {"u": u[:, :, 0] + 0j, "note": "text"})),
        "7.mat": (line, lambda path: scipy.io.savemat(path, arrays, do_compression=True)),
        "7.3.mat": (line, lambda path: layouts.write_matlab_73(path, arrays, compression="gzip")),
        "gzip.h5": (line, lambda path: layouts.write_hdf5(path, arrays, {"note": "text"}, **chunked)),
        "latest.h5": (line, lambda path: layouts.write_hdf5(path, arrays, libver="latest", fletcher32=True, **chunked)),
        "burgers.h5": (line, lambda path: layouts.pdebench_burgers(path, u)),
        "darcy.h5": (steady, lambda path: layouts.pdebench_darcy(path, v[:, :2, :1])),
        "water.h5": (plane, lambda path: layouts.pdebench_shallow_water(path, v[:, :, :1])),
        "incompressible.h5": (two, lambda path: layouts.pdebench_incompressible(path, v[:, :, :2])),
        "compressible.h5": (gas, lambda path: layouts.pdebench_compressible(path, v)),
        "well.hdf5": (well, write_dummy_data),
        "pdearena.h5": (line, lambda path: layouts.pdearena(path, u)),
        "links.h5": (line, lambda path: write_links(path, "source.h5")),
        "growing.h5": (line, lambda path: layouts.write_hdf5(path, arrays, maxshape=(None, 4, 16))),
        "4.nc": (line, named.to_netcdf),
        "packed.nc": (line, lambda path: named.to_netcdf(path, encoding=packed, unlimited_dims=["sample"])),
        "classic.nc": (line, lambda path: named.to_netcdf(path, format="NETCDF3_CLASSIC", encoding=packed)),
        "records.nc": (line, lambda path: named.to_netcdf(path, format="NETCDF3_64BIT", unlimited_dims=["sample"])),
        "cdf5.nc": (line, lambda path: named.to_netcdf(path, format="NETCDF3_64BIT_DATA", engine="netcdf4")),
    }
    for name, storage in filters.items():
        writers[f"{name}.h5"] = line, partial(layouts.write_hdf5, arrays=coarse, chunks=(2, 4, 16), **storage)
    np.random.seed(0)
    for name, (reader, write) in writers.items():
        write(atca.folder / name)
        commands = [["inspect", "{}"], ["run", reader, "{}", "-o", "out.h5"], ["eval", reader, "--data", "{}"]]
        yield Subject(atca.folder / name, commands)


def model_files(atca):
    for name in MODELS:
        grid = atca.json("inspect", name)["grid"]
        fields = atca.save(f"{name}.npy", 3 + waves(1, np.prod(grid)).reshape(grid))
        path, prediction = ROOT / f"models/{name}.safetensors", atca.run(name, fields)["prediction"]
        yield Subject(path, [["run", "{}", fields, "-o", "out.npz"]], prediction)
    # The first is in format 1. The second has all that format 2 added: features, a residual and a coarser refiner.
    for folder in (FIXTURES / "format-1", FIXTURES / "format-2"):
        path, fields = folder / "model.safetensors", folder / "input.npy"
        yield Subject(path, [["run", "{}", fields, "-o", "out.npz"]], atca.run(path, fields)["prediction"])


def structure(path):
    """Where a file's headers are: most bytes of a larger one are values, and damage there is seldom noticed."""
    size = path.stat().st_size
    if path.suffix == ".safetensors":
        return range(8 + int.from_bytes(path.read_bytes()[:8], "little"))
    if path.read_bytes().startswith(b"CDF"):
        return range(400)
    places = np.ones(size, bool)

    def leave_out(_, found):
        if isinstance(found, h5py.Dataset) and (start := found.id.get_offset()):
            places[start : start + found.id.get_storage_size()] = False

    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            file.visititems(leave_out)
        # HDF5 pads its nodes and heaps with zeros that nothing reads.
        places &= np.convolve(np.frombuffer(path.read_bytes(), "u1") != 0, np.ones(17), "same") > 0
    return np.flatnonzero(places) if path.suffix != ".npy" else range(128)


def damage_bytes(data, headers, draw):
    kind = draw.choice(["truncated", "flipped", "flipped header", "flipped header", "huge size", "huge size"])
    data, at = bytearray(data), int(draw.choice(headers))
    if kind == "truncated":
        del data[draw.choice([at, draw.randrange(len(data))]) :]
    elif kind == "huge size" and (numbers := [i for i in headers[:4096] if data[i : i + 2] in (b"(3", b":[")]):
        # NumPy and safetensors write their shapes as text.
        at, digits = int(draw.choice(numbers)) + 1, str(draw.choice(HUGE)).encode()
        end = data.find(b" " * len(digits), at)
        data[at : max(at, end + len(digits))] = digits + data[at : max(at, end)]
    elif kind == "huge size":
        width = draw.choice([2, 4, 8])
        data[at - at % width : at - at % width + width] = struct.pack("<Q", draw.choice(HUGE))[:width]
    else:
        for _ in range(draw.choice([1, 1, 2, 8])):
            at = draw.randrange(len(data)) if kind == "flipped" else int(draw.choice(headers))
            data[at] ^= draw.choice([1 << draw.randrange(8), draw.randrange(1, 256)])
    return kind, data


def damage_manifest(source, target, draw):
    """Changes a few values, and writes the checksum that makes the validator look at them."""
    with safetensors.safe_open(source, "pt") as file:
        manifest = json.loads(file.metadata()["atca.manifest"])

    def slots(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list) and key != "recipe":
                yield from slots(node[key])

    for _ in range(draw.choice([1, 1, 2, 3])):
        everywhere = list(slots(manifest))
        # The graphs have most of the values, and would crowd out the settings.
        settings = [(n, k) for n, k in everywhere if not isinstance(n[k], dict) and len(str(n[k])) < 30][:24]
        node, key = draw.choice(draw.choice([everywhere, everywhere, settings or everywhere]))
        old, action = node[key], draw.random()
        if action < 0.1:
            del node[key]
        elif isinstance(old, bool):
            node[key] = not old
        elif isinstance(old, int | float):
            node[key] = draw.choice([old + 1, old - 1, 2 * old, -old, draw.randrange(9), draw.choice(HUGE)])
        else:
            kindred = [n[k] for n, k in everywhere if type(n[k]) is type(old) and (k == key or action < 0.3)]
            node[key] = json.loads(json.dumps(draw.choice(kindred)))
    # The writer reads the format, which may be what was deleted.
    modelfile.write({"format": None} | manifest, safetensors.torch.load_file(source), target)


def judge(atca, command, prediction):
    """`result`, `message`, or what is wrong."""
    capped = ["sh", "-c", f'ulimit -v {KIB} && exec "$@"', "sh", BINARY, *command, "--device=cpu", "--threads=1"]
    try:
        done = subprocess.run(capped, cwd=atca.folder, capture_output=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return "hang"
    lines = done.stderr.decode(errors="replace").strip().split("\n")
    if done.returncode == 1 and len(lines) == 1 and lines[0].startswith("error: ") and not done.stdout:
        return "message"
    if done.returncode != 0 or not all(line.startswith("warning: ") for line in lines if line):
        return f"exit {done.returncode}: {' '.join(lines)[:300]}"
    same = prediction is None or np.array_equal(atca.load("out.npz")["prediction"], prediction)
    return "result" if same else "another answer, in silence"


def campaign(atca, count, seed=0, keep=None):
    """Counts of the outcomes, and a line for each fault. Every fourth file is a model."""
    data, models = list(data_files(atca)), list(model_files(atca))
    headers = {subject.path: structure(subject.path) for subject in data + models}
    assert all(judge(atca, with_path(one.commands[-1], one.path), one.prediction) == "result" for one in data + models)
    outcomes, faults = collections.Counter(), []
    for case in range(count):
        draw = random.Random(f"{seed} {case}")
        subject = draw.choice(data if case % 4 else models)
        path, prediction = atca.folder / f"damaged{subject.path.suffix}", subject.prediction
        if prediction is not None and draw.random() < 0.7:
            kind, prediction = "manifest", None
            damage_manifest(subject.path, path, draw)
        else:
            kind, damaged = damage_bytes(subject.path.read_bytes(), headers[subject.path], draw)
            path.write_bytes(damaged)
        command = with_path(draw.choice([*subject.commands, subject.commands[-1]]), path)
        outcome = judge(atca, command, prediction)
        if outcome not in ("result", "message"):
            faults.append(f"case {case}, {subject.path.name}, {kind}, {command[0]}: {outcome}")
            outcome = "fault"
            if keep:
                (keep / f"{case}-{subject.path.name}").write_bytes(path.read_bytes())
        outcomes["data" if case % 4 else "model", outcome] += 1
    return outcomes, faults


def with_path(command, path):
    return [path if word == "{}" else word for word in command]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the files that show faults")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        outcomes, faults = campaign(Atca(Path(folder)), args.count, args.seed, args.keep)
    print(
        *faults, *(f"{kind} files, {outcome}: {count}" for (kind, outcome), count in sorted(outcomes.items())), sep="\n"
    )
    return bool(faults)


if __name__ == "__main__":
    raise SystemExit(main())
