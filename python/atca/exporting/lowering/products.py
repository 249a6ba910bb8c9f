"""Matrix products: with a constant, across the channels or along an axis of space, and of two computed tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from atca.exporting.lowering.attention import Scores, product_of_two
from atca.exporting.lowering.builder import Builder, Call, Rules
from atca.exporting.lowering.constants import with_constant
from atca.exporting.lowering.layers import pointwise
from atca.exporting.lowering.layout import CHANNEL, RefusalError, Value, dim_of, length_of, only_channels, require
from atca.exporting.lowering.norms import summed
from atca.exporting.lowering.terms import Term

RULES = Rules()


def along_axis(builder: Builder, x: Value, index: int, matrix: Tensor) -> Value:
    """`[out, in]` weights times one axis of space."""
    if matrix.numel() == 1:
        # The module would do more on a longer axis, which a comparison may miss.
        lengths = [{"exactly": 1} if side == 1 else "any" for side in x.sides]
        return with_constant(builder, "mul", builder.apply({"check_grid": lengths}, x), float(matrix))
    if (axis := x.axis(index)) is None:
        raise RefusalError("a change of length along an axis that is not one of space")
    op = {"axis_matrix": {"axis": axis, "weight": builder.store(matrix)}}
    return x.at(builder.emit(op, x.node), x.with_dim(index, dim_of(axis, len(matrix))))


@RULES.add("upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa")
def _resize(builder: Builder, call: Call) -> Value:
    """These filters are products of one for each axis, and PyTorch gives each as the resized identity."""
    x = call.x
    options: dict[str, Any] = {
        "mode": "bicubic" if "bicubic" in call.name else "bilinear",
        "align_corners": call["align_corners"],
        "antialias": call.name.endswith("_aa"),
    }
    for index in (-1, -2):
        identity = torch.eye(x.shape[index])
        if call.get("scale_factors"):
            options["scale_factor"] = (1.0, call["scale_factors"][index])
        else:
            options["size"] = (len(identity), call.shape[index])
        matrix = F.interpolate(identity[None, None], **options)[0, 0].T
        x = x if matrix.equal(identity) else along_axis(builder, x, index, matrix)
    return x


@RULES.add("linear")
def _linear(builder: Builder, call: Call) -> Value:
    require(not isinstance(call["weight"], Tensor) or call["weight"].dim() == 2, "a product with a vector")
    return pointwise(builder, call.x, -1, call["weight"], call["bias"])


@RULES.add("matmul", "bmm", "mm")
def _matmul(builder: Builder, call: Call) -> Value | Scores:
    left, right = call.arguments.values()
    if isinstance(right, Tensor) and right.dim() == 2 and isinstance(left, Value):
        return pointwise(builder, left, -1, right.T)
    require(min(len(left.shape), len(right.shape)) >= 2, "a product with a vector")
    return _einsum(builder, call.changed(equation="...ij,...jk->...ik", tensors=[left, right]))


def _labels(term: str, rank: int) -> list[str]:
    """A label for each axis. Those that an ellipsis stands for are numbered from its end."""
    before, dots, after = term.partition("...")
    hidden = rank - len(before) - len(after) if dots else 0
    return [*before, *map(str, range(hidden, 0, -1)), *after]


@RULES.add("einsum")
def _einsum(builder: Builder, call: Call) -> Value | Scores:
    terms, arrow, result = call["equation"].replace(" ", "").partition("->")
    operands = [(_labels(term, len(x.shape)), x) for term, x in zip(terms.split(","), call["tensors"], strict=True)]
    require(bool(arrow) and len(operands) <= 2, "an einsum of over two operands, or without a named result")
    require(all(len(set(labels)) == len(labels) for labels, _ in operands), "an einsum that takes a diagonal")
    result_labels = _labels(result, len(call.shape))
    (labels, x), *others = sorted(operands, key=lambda operand: isinstance(operand[1], Tensor))
    if others and not isinstance(others[0][1], Tensor):
        return product_of_two(builder, operands[0], operands[1], result_labels)
    require(isinstance(x, Value), "a product of attention's scores and a constant")
    if not others:
        lost = [index for index, label in enumerate(labels) if label not in result_labels]
        return Term(labels, summed(builder, x, lost) if lost else x).as_value(builder, result_labels)
    constant_labels, constant = others[0]
    kept = {label: dim for label, dim in zip(labels, x.dims, strict=True) if not only_channels(dim)}
    apart = all(label in result_labels and length_of(dim, CHANNEL) == 1 for label, dim in kept.items())
    require(apart, "a product with a constant across space or the batch")
    require(
        all(length == 1 for label, length in zip(constant_labels, constant.shape, strict=True) if label in kept),
        "weights for each cell or mode, other than in a spectral layer that is linear, along one axis or all",
    )

    numbers = {label: number for number, label in enumerate({*labels, *constant_labels}, 1)}
    basis = torch.eye(x.channels, dtype=constant.dtype).reshape(-1, *(length_of(dim, CHANNEL) for dim in x.dims))
    own, other, wanted = ([numbers[label] for label in listed] for listed in (labels, constant_labels, result_labels))
    matrix = torch.einsum(basis, [0, *own], constant, other, [0, *wanted]).reshape(x.channels, -1).T
    outermost = next((length_of(dim) for dim in x.dims if dim and only_channels(dim)), 1)
    weight, groups = _diagonal_blocks(matrix, outermost)
    flat = x.at(x.node, [*kept.values(), dim_of(CHANNEL, x.channels)])
    dims = [kept.get(label, dim_of(CHANNEL, length)) for label, length in zip(result_labels, call.shape, strict=True)]
    return x.at(pointwise(builder, flat, -1, weight, groups=groups).node, dims)


def _diagonal_blocks(matrix: Tensor, groups: int) -> tuple[Tensor, int]:
    """A grouped convolution's weights if the matrix has only so many blocks on its diagonal, or else itself."""
    if len(matrix) % groups or groups == matrix.shape[1]:
        return matrix, 1
    blocks = [rows.chunk(groups, 1)[group] for group, rows in enumerate(matrix.chunk(groups))]
    return (torch.cat(blocks), groups) if torch.block_diag(*blocks).equal(matrix) else (matrix, 1)
