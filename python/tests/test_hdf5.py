"""HDF5 as people save it: with plug-in filters, links, parts that are not written yet, and attributes on groups."""

import shutil

import h5py
import hdf5plugin
import numpy as np
import pytest

from harness import waves
from layouts import pdebench_shallow_water, write_hdf5

FIELDS = np.round(8 * waves(3)) / 8
FILTERS = {
    "zstd": hdf5plugin.Zstd(),
    "lz4": hdf5plugin.LZ4(),
    "bzip2": hdf5plugin.BZip2(),
    "szip": {"compression": "szip"},
    "scale-offset": {"scaleoffset": 3},
    **{f"bitshuffle {name}": hdf5plugin.Bitshuffle(cname=name) for name in ("none", "lz4", "zstd")},
    **{f"blosc {name}": hdf5plugin.Blosc(name) for name in ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")},
    **{f"blosc2 {name}": hdf5plugin.Blosc2(name) for name in ("blosclz", "lz4", "zlib", "zstd")},
}


def assert_reads(atca, file, fields, *flags):
    assert np.array_equal(atca.run("burgers", file, *flags)["prediction"], atca.run("burgers", fields)["prediction"])


def refusal(atca, file, *flags):
    message = atca.refuses("run", "burgers", file, "-o", "out.npz", *flags)
    assert "damaged" not in message
    return message


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_is_undone(atca, name):
    with h5py.File(write_hdf5(atca.folder / "in.h5", {"u": FIELDS}, chunks=(2, 200), **FILTERS[name])) as file:
        assert file["u"].id.get_chunk_info(0).filter_mask == 0
        assert_reads(atca, "in.h5", file["u"][()])


def test_a_filter_that_atca_lacks_is_named(atca):
    write_hdf5(atca.folder / "in.h5", {"u": FIELDS}, **hdf5plugin.Zfp(reversible=True))
    assert "ZFP" in refusal(atca, "in.h5")


@pytest.mark.parametrize(("link", "target"), [("u", "run/u"), ("far/away", "run"), ("all", "/")])
def test_an_external_link_is_followed_from_any_folder_and_a_broken_one_is_named(atca, link, target):
    (atca.folder / "data").mkdir()
    source = write_hdf5(atca.folder / "data/source.h5", {"run/u": FIELDS})
    with h5py.File(atca.folder / "data/in.h5", "w") as file:
        file[link] = h5py.ExternalLink("source.h5", target)
    assert_reads(atca, "data/in.h5", FIELDS)
    source.unlink()
    assert "links to the file source.h5, which is missing" in refusal(atca, "data/in.h5")
    with h5py.File(atca.folder / "data/in.h5", "r+") as file:
        file["other"] = FIELDS
    assert "source.h5, which is missing; it was passed over" in atca("inspect", "data/in.h5", "--model=burgers").stderr


def test_groups_that_hold_each_other_are_read(atca):
    with h5py.File(write_hdf5(atca.folder / "in.h5", {"run/u": FIELDS}), "r+") as file:
        file["run/top"] = file["/"]
    assert_reads(atca, "in.h5", FIELDS)


def test_a_virtual_dataset_needs_the_sources_of_the_part_that_is_read(atca):
    layout = h5py.VirtualLayout((4, 256), "f4")
    for sample in range(3):
        write_hdf5(atca.folder / f"{sample}.h5", {"field": FIELDS[sample]})
        layout[sample] = h5py.VirtualSource(f"{sample}.h5", "field", (256,))
    with h5py.File(atca.folder / "in.h5", "w") as file:
        file.create_virtual_dataset("u", layout)
    assert_reads(atca, "in.h5", FIELDS, "--samples=3")
    assert "not all of it was given a source" in refusal(atca, "in.h5")
    (atca.folder / "2.h5").unlink()
    assert "`field` in 2.h5, is missing" in refusal(atca, "in.h5", "--samples=3")
    assert_reads(atca, "in.h5", FIELDS[:2], "--samples=2")
    write_hdf5(atca.folder / "1.h5", {"renamed": FIELDS[1]})
    assert "`field` in 1.h5, is missing" in refusal(atca, "in.h5", "--samples=2")


def test_a_raw_file_that_has_gone_is_named(atca):
    write_hdf5(atca.folder / "in.h5", {"u": FIELDS}, external=str(atca.folder / "values.raw"))
    assert_reads(atca, "in.h5", FIELDS)
    (atca.folder / "values.raw").unlink()
    assert "values.raw" in refusal(atca, "in.h5")


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_the_written_part_of_a_dataset_is_read_and_the_rest_is_refused(atca, libver):
    fields = FIELDS * [[1], [0], [1]]
    with h5py.File(atca.folder / "in.h5", "w", libver=libver) as file:
        file.create_dataset("u", (100_000, 256), "f4", chunks=(1, 100))[:3] = fields
        file.create_dataset("nu", (100_000,), "f4", chunks=(3,))[:3] = 0.008
        file.create_dataset("filled", (3, 256), "f4", chunks=(1, 100), fillvalue=0.5)[0] = 1
        file.create_dataset("never", (100_000, 256), "f4")
    assert_reads(atca, "in.h5", {"u": fields, "nu": 0.008}, "--variable=u", "--samples=3")
    assert "`nu` was never written at index [3]" in refusal(atca, "in.h5", "--variable=u")
    assert "`u` was never written at index [3, 0]" in refusal(atca, "in.h5", "--variable=u", "--param=nu=0.008")
    assert "holds no values" in refusal(atca, "in.h5", "--variable=never", "--param=nu=0.008")
    filled = np.ones((3, 256)) * [[1], [0.5], [0.5]]
    assert_reads(atca, "in.h5", {"u": filled, "nu": 0.008}, "--variable=filled", "--param=nu=0.008")


def test_a_file_that_its_writer_has_open_is_not_called_damaged(atca):
    with h5py.File(atca.folder / "live.h5", "w", libver="latest") as file:
        growing = file.create_dataset("u", (0, 256), "f4", maxshape=(None, 256), chunks=(1, 256))
        file.swmr_mode = True
        growing.resize(3, 0)
        growing[:] = FIELDS
        growing.flush()
        shutil.copy(atca.folder / "live.h5", atca.folder / "in.h5")
    assert "its writer has not closed it" in refusal(atca, "in.h5")
    assert_reads(atca, "live.h5", FIELDS)


@pytest.mark.parametrize("owner", ["study/run/u", "study/run", "study"])
def test_the_nearest_attribute_gives_a_parameter(atca, owner):
    with h5py.File(write_hdf5(atca.folder / "in.h5", {"study/run/u": FIELDS}, {"nu": 0.002}), "r+") as file:
        file[owner].attrs["nu"] = 0.008
    assert_reads(atca, "in.h5", {"u": FIELDS, "nu": 0.008})


def test_each_samples_group_gives_its_own_parameters_and_times(atca):
    def reading(*flags):
        return atca.json("inspect", "in.h5", *flags)["reading"]

    with h5py.File(pdebench_shallow_water(atca.folder / "in.h5", np.ones((3, 4, 1, 5, 6))), "r+") as file:
        for sample, group in enumerate(file.values()):
            group.attrs["depth"] = sample
            group["g"] = 10 + sample
        file["0000/grid/t"][:] *= 2
    assert reading("--samples=1:")["parameters"] == [
        {"name": "g", "min": 11, "max": 12},
        {"name": "depth", "min": 1, "max": 2},
    ]
    assert [reading(*flags)["dt"] for flags in (["--samples=1"], ["--samples=1:"], [])] == [1, 0.5, None]
