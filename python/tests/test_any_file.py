"""One field, written at random as xarray and h5py can. It reads as the clean file does, or the cause is named."""

import random
from collections import Counter

import h5py
import hdf5plugin
import numpy as np
import pytest
import xarray as xr

from layouts import centres, flat, save_model, save_model_with_equation

pytestmark = pytest.mark.full

CASES = 500
CHANNELS, GRID = 2, (4, 6)
NAMES = {
    "s": ["sample", "batch", "trajectory", "member", "n_samples", "case"],
    "t": ["t", "time", "frames", "valid_time"],
    "c": ["channel", "component", "c"],
    "x": ["x", "lon", "x-coordinate", "nx"],
    "y": ["y", "latitude", "y-coordinate", "ny"],
}
# Each holds eighths from -4 to 4 exactly.
PACKINGS = [
    {"dtype": "f4"},
    {"dtype": "f8"},
    {"dtype": "f4", "_FillValue": -999.0},
    {"dtype": "i2", "scale_factor": 1 / 64, "add_offset": 3.0, "_FillValue": -32768},
    {"dtype": "i1", "scale_factor": 1 / 8, "_FillValue": -128},
    {"dtype": "i4", "scale_factor": 2**-20, "add_offset": -1000.0, "missing_value": -1},
]
NETCDF_FILTERS = [{}, {"zlib": True, "shuffle": True}, {"fletcher32": True}, {"compression": "zstd"}]
HDF5_FILTERS = [
    {},
    {"compression": "gzip", "shuffle": True},
    {"compression": "lzf", "fletcher32": True},
    hdf5plugin.Zstd(),
    hdf5plugin.LZ4(),
    hdf5plugin.BZip2(),
    hdf5plugin.Blosc(),
    hdf5plugin.Bitshuffle(),
]


def coordinates_of(field):
    return {"t": np.arange(field.sizes["t"]) / 2, "x": centres(field.sizes["x"]), "y": centres(field.sizes["y"])}


def drawn_names(draw):
    cases = [str.lower, str.upper, str.title]
    return {axis: draw.choice(cases)(draw.choice(names)) for axis, names in NAMES.items()}


def drawn_chunks(field, draw):
    return tuple(draw.randint(1, length) for length in field.shape)


def by_xarray(path, field, draw):
    engine = draw.choice(["netcdf4", "netcdf4", "h5netcdf", "scipy"])
    encoding = dict(draw.choice(PACKINGS))
    if engine != "scipy" and draw.random() < 0.7:
        filters = NETCDF_FILTERS if engine == "netcdf4" else NETCDF_FILTERS[:-1]
        encoding |= {"chunksizes": drawn_chunks(field, draw)} | draw.choice(filters)
    coordinates = {axis: values for axis, values in coordinates_of(field).items() if draw.random() < 0.5}
    named = field.assign_coords(coordinates).rename(drawn_names(draw))
    unlimited = named.dims[: draw.randint(0, 1)]
    named.to_netcdf(path, engine=engine, encoding={"u": encoding}, unlimited_dims=unlimited)


def by_h5py(path, field, draw, naming):
    packing = dict(draw.choice([*PACKINGS, {"dtype": "f2"}]))
    dtype = draw.choice("<>") + packing.pop("dtype")
    stored = (field.values - packing.get("add_offset", 0)) / packing.get("scale_factor", 1)
    hole = packing.get("_FillValue", packing.get("missing_value", np.nan))
    storage = {"chunks": drawn_chunks(field, draw), **draw.choice(HDF5_FILTERS)} if draw.random() < 0.7 else {}
    with h5py.File(path, "w", libver=draw.choice(["earliest", "latest"])) as file:
        group = file.require_group(draw.choice(["/", "run/1"]))
        array = group.create_dataset("u", data=np.nan_to_num(stored, nan=hole).astype(dtype), **storage)
        array.attrs.update(packing)
        names, coordinates = drawn_names(draw), coordinates_of(field)
        for dimension, axis in zip(array.dims, field.dims, strict=True):
            if naming == "labels":
                dimension.label = names[axis]
            elif naming == "scales":
                scale = group.create_dataset(names[axis], data=coordinates.get(axis, np.arange(field.sizes[axis])))
                scale.make_scale()
                dimension.attach_scale(scale)
            elif axis in coordinates:
                group[draw.choice([axis, axis.upper(), f"{axis}-coordinate"])] = coordinates[axis]


def drawn_order(sizes, draw, naming):
    """Any, but that without names nothing in a file could tell two axes of one length and kind apart."""
    order = draw.sample("stcxy", 5)
    for first, second in ("sc", "xy") if naming == "coordinates" else ():
        places = sorted(map(order.index, (first, second)))
        if sizes[first] == sizes[second]:
            order[places[0]], order[places[1]] = first, second
    return order


def test_a_field_is_read_as_the_clean_file_is_or_the_cause_is_named(atca):
    models = {True: save_model_with_equation(atca, GRID, CHANNELS), False: save_model(atca, GRID, CHANNELS)}
    outcomes = Counter()
    for case in range(CASES):
        draw = random.Random(case)
        naming = draw.choice(["xarray", "xarray", "labels", "scales", "coordinates", "coordinates"])
        samples, frames = draw.choice([(3, 5), (5, 3), (3, 7), (3, 3), (2, 2), (4, 4), (4, 6), (6, 3)])
        shape = samples, frames, CHANNELS, *draw.choice([GRID, GRID, (4, 4), (2, 2), (6, 4)])
        clean = np.random.default_rng(case).integers(-32, 33, shape) / 8
        has_hole, has_equation = draw.random() < 0.1, naming == "coordinates" or draw.random() < 0.5
        if has_hole:
            clean.flat[draw.randrange(clean.size)] = np.nan
        field = xr.DataArray(clean, dims=list("stcxy"), name="u")
        order = drawn_order(field.sizes, draw, naming)
        if naming == "xarray":
            by_xarray(atca.folder / "in", field.transpose(*order), draw)
        else:
            by_h5py(atca.folder / "in", field.transpose(*order), draw, naming)

        done = atca.call("run", models[has_equation], "in", "--frames=:", "-o", "out.npz")
        about = f"case {case}, {naming}, {order}, {shape}: {done.stderr}"
        if done.returncode == 0:
            as_stored = not has_equation and order.index("y") < order.index("x")
            expected = flat(clean).swapaxes(2, 3) if as_stored else flat(clean)
            assert np.array_equal(atca.load("out.npz")["prediction"][:, 0], expected), about
            outcomes[naming, "result"] += 1
        elif "can be read in several ways; choose --axes" in done.stderr:
            assert naming == "coordinates" and len(set(shape)) < len(shape), about
            outcomes[naming, "choice"] += 1
        else:
            assert has_hole and done.returncode == 1 and "must be finite" in done.stderr, about
            outcomes[naming, "hole"] += 1
    # Each way of naming has given results and holes, and coordinates alone have also left a choice.
    assert len(outcomes) == 4 * 2 + 1, outcomes
