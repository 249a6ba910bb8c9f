import os
import re
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("harness")

from harness import BACKENDS, BINARY, Atca, cuobjdump  # noqa: E402


@pytest.fixture
def atca(tmp_path):
    return Atca(tmp_path)


@pytest.fixture(params=BACKENDS, ids=str)
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def public_data():
    if "ATCA_PUBLIC_DATA" not in os.environ:
        pytest.skip("ATCA_PUBLIC_DATA does not name the folder of public data")
    return Path(os.environ["ATCA_PUBLIC_DATA"]).resolve()


@pytest.fixture(scope="session")
def fatbin():
    """The kernels that the binary embeds."""
    built, binary = (BINARY.parent / "build").glob("atca-*/out/kernels.fatbin"), BINARY.read_bytes()
    return next(path for path in built if path.stat().st_size and path.read_bytes() in binary)


@pytest.fixture(scope="session")
def kernel_names(fatbin):
    return set(re.findall(r"Function (\w+):", cuobjdump("-res-usage", fatbin)))
