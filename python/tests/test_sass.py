"""What nvcc made of the kernels."""

import re

import pytest

from harness import cuobjdump


@pytest.fixture(scope="module", params=["sm_80", "sm_90"])
def sass(request, fatbin):
    """Each kernel's instructions."""
    _, *parts = re.split(r"Function : (\w+)", cuobjdump("-sass", "-arch", request.param, fatbin))
    opcodes = re.compile(r"\*/\s+(?:@!?U?P\d+ )?([A-Z][A-Z0-9]+)")
    return {name: set(opcodes.findall(code)) for name, code in zip(parts[::2], parts[1::2], strict=True)}


def test_the_convolution_uses_tensor_cores_and_asynchronous_copies(sass):
    halves = [opcodes for name, opcodes in sass.items() if name.startswith(("conv_f16", "conv_bf16"))]
    assert len(halves) == 4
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
