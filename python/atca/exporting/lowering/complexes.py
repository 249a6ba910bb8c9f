"""Complex tensors, as pairs of real values. A Fourier transform is then a few matrices along each axis."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import tau
from typing import Any

import torch
from torch import Tensor

from atca.exporting.lowering.builder import Builder, Call, Lower, Rules
from atca.exporting.lowering.cellwise import combined, unary
from atca.exporting.lowering.constants import with_constant
from atca.exporting.lowering.layout import Value, require
from atca.exporting.lowering.products import along_axis
from atca.exporting.lowering.transforms import TRANSFORMS, Transform, twins
from atca.exporting.lowering.views import concatenated, selected, zeros_like

RULES = Rules()

_MAX_FACTORS = 1 << 24


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value


def _is_complex(x: Any) -> bool:
    return isinstance(x, Complex | complex) or (isinstance(x, Tensor) and x.is_complex())


def parts_of(builder: Builder, x: Any) -> tuple[Any, Any]:
    """The real and the imaginary part of a value, a constant, or each of a list."""
    if isinstance(x, list):
        return [parts_of(builder, one)[0] for one in x], [parts_of(builder, one)[1] for one in x]
    if _is_complex(x):
        return x.real, x.imag
    if isinstance(x, Value):
        return x, replace(zeros_like(builder, x), expanded=x.expanded)
    return x, torch.zeros_like(x) if isinstance(x, Tensor) else 0.0


def partwise(builder: Builder, call: Call, lower: Lower) -> Any:
    """An op that treats both parts alike, by its rule for real values."""
    operands = [name for name in ("self", "input", "other", "tensors", "src", "value") if call.get(name) is not None]
    parts = {name: parts_of(builder, call[name]) for name in operands}
    real, imag = (lower(builder, call.changed(**{name: parts[name][part] for name in parts})) for part in (0, 1))
    if isinstance(real, list):
        return list(map(Complex, real, imag))
    return Complex(real, imag) if real is not None and call.node.meta["val"].is_complex() else real


def product(builder: Builder, call: Call, lower: Lower) -> Complex:
    """An op that is linear in each of two operands, by its rule for real values."""
    if call.name == "div":
        require(not isinstance(call["other"], Complex), "a division by a complex value that depends on the input")
        if _is_complex(call["other"]):
            call = replace(call.changed(other=1 / call["other"]), name="mul")
    operands = call["tensors"] if call.name == "einsum" else [call["self"], call["other"]]
    require(len(operands) == 2, "an einsum of other than two operands, outside a linear spectral layer")
    lefts, rights = ([x.real, x.imag] if _is_complex(x) else [x] for x in operands)
    sums: dict[int, Value] = {}
    for part in (0, 1):
        for first, left in enumerate(lefts):
            second = (part - first) % 2
            if second < len(rights):
                term = lower(builder, call.changed(self=left, other=rights[second], tensors=[left, rights[second]]))
                how = "sub" if first and second else "add"
                sums[part] = combined(builder, how, sums[part], term) if part in sums else term
    return Complex(sums[0], sums[1])


@RULES.add("real", "imag")
def _part(_builder: Builder, call: Call) -> Value:
    return getattr(call["self"], call.name)


@RULES.add("complex")
def _complex(builder: Builder, call: Call) -> Complex:
    return joined(builder, call["real"], call["imag"])


def joined(builder: Builder, real: Value | Tensor, imag: Value | Tensor) -> Complex:
    """One of the parts may be a constant."""
    like = real if isinstance(real, Value) else imag
    assert isinstance(like, Value)
    return Complex(
        *(
            x if isinstance(x, Value) else with_constant(builder, "add", zeros_like(builder, like), x)
            for x in (real, imag)
        )
    )


@RULES.add("view_as_real")
def _view_as_real(builder: Builder, call: Call) -> Value:
    pieces = [(x.at(x.node, [*x.dims, ()]), 1) for x in (call["self"].real, call["self"].imag)]
    return concatenated(builder, pieces, len(call.shape) - 1, call.shape)


@RULES.add("view_as_complex")
def _view_as_complex(builder: Builder, call: Call) -> Complex:
    return Complex(selected(builder, call.x, -1, 0), selected(builder, call.x, -1, 1))


@RULES.add("conj", "_conj", "conj_physical")
def _conjugate(builder: Builder, call: Call) -> Complex:
    return Complex(call["self"].real, with_constant(builder, "mul", call["self"].imag, -1.0))


@RULES.add("abs")
def _magnitude(builder: Builder, call: Call) -> Value:
    squares = [combined(builder, "mul", x, x) for x in (call["self"].real, call["self"].imag)]
    return unary(builder, combined(builder, "add", *squares), "sqrt")


@lru_cache(maxsize=8)
def _fourier_matrices(points: int, given: int, inverse: bool, halved: bool, power: float) -> tuple[Tensor, Tensor]:
    """The real and the imaginary part of a transform's matrix. Layers that share the tensors share them in the file."""
    require(points * given <= _MAX_FACTORS, f"a Fourier transform of {points} cells, outside a linear spectral layer")
    rows = torch.arange(points // 2 + 1 if halved and not inverse else points)
    columns = torch.arange(given)
    counts = twins(columns, points) * (columns <= points // 2) if halved and inverse else (columns < points).double()
    turns = rows[:, None] * columns % points
    angles = turns.double() * (tau if inverse else -tau) / points
    # What should vanish must do so exactly: a sign or a root may follow, and the CPU looks for equal columns.
    is_real = 2 * turns % points == 0
    sines = angles.sin() * ~is_real
    cosines = angles.cos() * (is_real | (4 * turns % points != 0))
    return (cosines * counts / points**power).float(), (sines * counts / points**power).float()


@RULES.add(*TRANSFORMS)
def _transform(builder: Builder, call: Call) -> Value | Complex:
    transform = Transform.of(call.node)
    x = call["self"]
    # The halved axis is the first to be transformed, and the last to come back.
    for index in transform.points if transform.inverse else reversed(transform.points):
        real = x.real if isinstance(x, Complex) else x
        points = transform.points[index]
        halved = index == transform.halved
        along_space = real.axis(index) is not None or points == real.shape[index] == 1
        require(along_space, "a Fourier transform along an axis that is not one of space")
        cosines, sines = _fourier_matrices(points, real.shape[index], transform.inverse, halved, transform.power)
        parts = []
        for own, other, how in [(cosines, sines, "sub"), (sines, cosines, "add")][: 2 - (halved and transform.inverse)]:
            part = along_axis(builder, real, index, own)
            if isinstance(x, Complex):
                part = combined(builder, how, part, along_axis(builder, x.imag, index, other))
            parts.append(part)
        x = Complex(*parts) if len(parts) == 2 else parts[0]
    return x
