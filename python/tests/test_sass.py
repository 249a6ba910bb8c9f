"""What nvcc made of the kernels."""

import re
from collections import Counter

import pytest

from harness import cuobjdump


@pytest.fixture(scope="module", params=["sm_80", "sm_90"])
def listings(request, fatbin):
    """The address, opcode and operands of each kernel's instructions."""
    _, *parts = re.split(r"Function : (\w+)", cuobjdump("-sass", "-arch", request.param, fatbin))
    instruction = re.compile(r"/\*(\w+)\*/\s+(?:@!?U?P\d+ )?([A-Z][A-Z0-9]+)(.*?);")
    return {name: instruction.findall(code) for name, code in zip(parts[::2], parts[1::2], strict=True)}


@pytest.fixture(scope="module")
def sass(listings):
    return {name: {opcode for _, opcode, _ in listing} for name, listing in listings.items()}


def main_loop(listing):
    """The opcodes of the shortest loop that uses the tensor cores."""
    jumps = [(int(rest.split()[-1], 16), int(at, 16)) for at, opcode, rest in listing if opcode == "BRA"]
    loops = [[opcode for at, opcode, _ in listing if start <= int(at, 16) <= end] for start, end in jumps]
    return Counter(min((loop for loop in loops if "HMMA" in loop), key=len))


@pytest.mark.full
@pytest.mark.parametrize("width", ["", "_wide"])
@pytest.mark.parametrize("kind", ["staged_f16", "staged_bf16", "tabled"])
def test_a_staged_convolutions_main_loop_has_one_branch_and_no_barrier(listings, kind, width):
    loop = main_loop(listings[f"conv_{kind}{width}"])
    assert (loop["BRA"], loop["BAR"]) == (1, 0)
    assert loop.total() < 3 * loop["HMMA"]


@pytest.mark.full
@pytest.mark.parametrize(("family", "instructions"), [("attention", 480), ("product", 160)])
@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_attention_and_the_spectral_product_have_short_loops_with_one_barrier(listings, family, instructions, kind):
    loop = main_loop(listings[f"{family}_{kind}"])
    assert loop["BAR"] == 1
    assert loop.total() <= instructions


def test_the_convolution_uses_tensor_cores_and_asynchronous_copies(sass):
    halves = [opcodes for name, opcodes in sass.items() if name.startswith(("conv_f16", "conv_bf16", "conv_staged"))]
    assert len(halves) == 8
    assert all({"HMMA", "LDSM", "LDGSTS"} <= opcodes for opcodes in halves)


@pytest.mark.parametrize("name", ["product_f16", "product_bf16", "attention_f16", "attention_bf16"])
def test_spectral_layers_and_attention_use_them_too(sass, name):
    assert {"HMMA", "LDSM", "LDGSTS"} <= sass[name]


def test_no_kernel_touches_local_memory(sass, kernel_names):
    assert set(sass) == kernel_names
    assert [name for name, opcodes in sass.items() if opcodes & {"LDL", "STL"} or "EXIT" not in opcodes] == []


def test_no_kernel_has_a_stack_to_spill_to(fatbin):
    assert set(re.findall(r"(?:STACK|LOCAL):(\d+)", cuobjdump("-res-usage", fatbin))) == {"0"}


def test_three_blocks_of_a_narrow_convolution_fit_an_a100s_registers(fatbin):
    usage = dict(re.findall(r"Function (\w+):\s+REG:(\d+)", cuobjdump("-res-usage", "-arch", "sm_80", fatbin)))
    assert max(int(usage[f"conv_{precision}"]) for precision in ("f16", "bf16", "f32")) * 3 * 128 <= 65536


def test_later_gpus_get_ptx(fatbin):
    assert "sm_80.ptx" in cuobjdump("-lptx", fatbin)


def test_nsight_can_map_instructions_to_lines(fatbin):
    assert "gemm.cuh" in cuobjdump("-ptx", fatbin)
