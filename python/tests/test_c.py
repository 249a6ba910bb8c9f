"""The C library, installed and used as a solver would: through pkg-config, from C and from Fortran."""

import ctypes
import os
import shutil
import subprocess
from ctypes import byref, c_char_p, c_int32, c_size_t, c_void_p

import numpy as np
import pytest

from atca import Engine
from harness import BINARY, ROOT, STANDIN, blast, gas_at_rest

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    subprocess.run([ROOT / "scripts/install-c", folder], env=os.environ | {"ATCA_BUILT": "1"}, check=True)
    return folder


def built(prefix, folder, compiler, *sources):
    env = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "atca"], env=env, text=True).split()
    subprocess.run([compiler, "-Wall", "-Werror", *sources, *flags, "-lm", "-o", "program"], cwd=folder, check=True)
    return folder / "program"


def test_the_header_is_what_cbindgen_writes():
    assert subprocess.check_output([BINARY.parent / "examples/header"]) == (ROOT / "c/include/atca.h").read_bytes()


@pytest.mark.parametrize("compiler", ["cc", "gfortran"])
def test_each_example_steps_the_gas_as_python_does(prefix, tmp_path, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    sources = {
        "cc": [ROOT / "c/examples/blast.c"],
        "gfortran": [prefix / "include/atca.f90", ROOT / "c/examples/blast.f90"],
    }
    printed = subprocess.check_output([built(prefix, tmp_path, compiler, *sources[compiler])])
    engine = Engine("euler", "cpu")
    u = gas_at_rest(96, 64)[None].copy()
    x, y = np.indices([96, 64])
    for _ in range(8):
        u[0, 3] += 0.5 * ((x - 40) ** 2 + (y - 30) ** 2 < 100)
        u = engine.predict(u, budget=0.25).prediction
    assert abs(u[0, 0, 52, 30] - 1) > 0.01
    assert float(printed) == pytest.approx(u[0, 0, 52, 30], abs=1e-6)


def test_each_misuse_gets_a_status_and_a_message(prefix, tmp_path):
    program = built(prefix, tmp_path, "cc", "-pthread", ROOT / "c/tests/misuse.c")
    lines = [line.split("|") for line in subprocess.check_output([program], text=True).splitlines()]
    expected = {
        "no model": (1, "`model` is a null pointer"),
        "unknown model": (2, "nothing"),
        "no handle": (1, "`engine` is a null pointer"),
        "unknown device": (1, "the device must be"),
        "no engine": (1, "`engine` is a null pointer"),
        "open": (0, ""),
        "no input": (1, "`input` is a null pointer"),
        "no data": (1, "`output` has a null"),
        "short output": (1, "[1, 1, 255], and not [1, 1, 256]"),
        "two channels": (1, "takes 1 channel(s)"),
        "huge": (1, "too large"),
        "unknown order": (1, "unknown order"),
        "unknown effort": (1, "the effort -1"),
        "no parameters": (1, "`parameters` is a null pointer"),
        "two threads": (0, ""),
        "not finite": (1, "NaN at index [0, 0, 7]"),
    }
    for (call, status, message), (name, (wanted, cause)) in zip(lines, expected.items(), strict=True):
        assert (call, int(status)) == (name, wanted) and cause in message, message


class Field(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("sizes", c_size_t * 5), ("order", c_int32), ("memory", c_int32))


@pytest.mark.parametrize(("model", "grid"), [("euler", [40, 24]), ("euler-3d", [24, 8, 20])])
def test_each_order_gives_the_same_bits(prefix, model, grid):
    library = ctypes.CDLL(prefix / "lib/libatca_c.so")
    engine = c_void_p()
    assert library.atca_open(c_char_p(model.encode()), None, byref(engine)) == 0
    x = np.concatenate([blast(*grid), np.roll(blast(*grid), 3, -1)])
    expected = Engine(model, "cpu").predict(x).prediction
    space = list(range(2, x.ndim))
    for order, axes in enumerate([[1, *space], [*space, 1], [1, *space[::-1]], [*space[::-1], 1]]):
        values = x.transpose(0, *axes).copy()
        field = Field(values.ctypes.data, x.shape, order)
        assert library.atca_predict(engine, byref(field), byref(field), None) == 0
        assert np.array_equal(values, expected.transpose(0, *axes))
    library.atca_close(engine)


def test_device_memory_is_read_and_written_in_the_streams_order(prefix, tmp_path):
    driver = [f"-L{STANDIN}", "-lcuda"]
    program = built(prefix, tmp_path, "cc", ROOT / "c/tests/device.c", *driver)
    subprocess.run([program], env=os.environ | {"LD_LIBRARY_PATH": str(STANDIN)}, check=True)
