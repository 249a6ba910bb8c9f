"""Recognises a norm that a module spells out in means, variances and roots, so that it can be one op."""

from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from atca.exporting.lowering.aliases import Aliases
from atca.exporting.lowering.builder import arguments_of, name_of


@dataclass(frozen=True)
class Norm:
    """Divides values by √(their mean square + `epsilon`), or by `floor` if that is more."""

    indices: tuple[int, ...]
    """The axes of the tensor that it spans."""
    centred: bool
    """The values' mean is taken away first."""
    epsilon: float = 0.0
    floor: float = 0.0
    unbiased: bool = False
    """The squares of n values are divided by n - 1."""
    sums: bool = False
    """The squares are not divided at all."""


Found = tuple[fx.Node, Norm] | None
"""A norm, and the node that it applies to."""


def spelled_norm(node: fx.Node, aliases: Aliases) -> Found:
    """The norm that a node is the last step of."""
    readings = []
    if quotient := _operands(node, "div"):
        readings = [(quotient[0], _size(quotient[1]))]
    elif factors := _operands(node, "mul"):
        readings = [(values, _inverse_size(gain)) for values, gain in (factors, factors[::-1])]
    for values, found in readings:
        if found is None:
            continue
        source, norm = found
        is_same = _centred(values) == (source, norm.indices) if norm.centred else values is source
        # A write in place may have changed a tensor between two of its uses.
        overwritten = (writer for used in (source, values) for writer in aliases.writers(used, node) if writer > used)
        if is_same and not any(overwritten):
            return found
    return None


def _arguments(node: Any, *names: str) -> dict[str, Any]:
    """Those of a node that is one of these ops, and otherwise nothing."""
    is_named = isinstance(node, fx.Node) and node.op == "call_function" and name_of(node) in names
    return arguments_of(node, node.args, node.kwargs) if is_named else {}


def _operands(node: Any, name: str) -> list[Any]:
    given = _arguments(node, name)
    is_plain = given and given.get("alpha", 1) == 1 and given.get("rounding_mode") is None
    return [given["self"], given["other"]] if is_plain else []


def _reduced(node: Any, name: str) -> tuple[fx.Node, tuple[int, ...]] | None:
    """The source and the axes of a reduction that keeps its axes."""
    given = _arguments(node, name)
    if not given.get("keepdim") or not given["dim"]:
        return None
    return given["self"], tuple(sorted(index % node.meta["val"].dim() for index in given["dim"]))


def _power(node: Any, exponent: float) -> Any:
    """The node that this one is a power of."""
    given = _arguments(node, "pow", {2: "square", 0.5: "sqrt", -0.5: "rsqrt"}[exponent])
    if given and given.get("exponent", exponent) == exponent:
        return given["self"]
    factors = _operands(node, "mul")
    return factors[0] if exponent == 2 and factors and factors[0] is factors[1] else None


def _centred(node: Any) -> tuple[fx.Node, tuple[int, ...]] | None:
    """The source and the axes of a difference from the mean."""
    terms = _operands(node, "sub")
    mean = _reduced(terms[1], "mean") if terms else None
    return mean if mean and mean[0] is terms[0] else None


def _mean_square(node: Any) -> Found:
    if variance := _reduced(node, "var"):
        given = _arguments(node, "var")
        correction = given.get("unbiased", given.get("correction"))
        is_usual = correction in (None, 0, 1)
        return (variance[0], Norm(variance[1], centred=True, unbiased=correction != 0)) if is_usual else None
    if (mean := _reduced(node, "mean")) and (values := _power(mean[0], 2)):
        centred = _centred(values)
        is_variance = centred is not None and centred[1] == mean[1]
        return centred[0] if centred and is_variance else values, Norm(mean[1], centred=is_variance)
    if (terms := _operands(node, "sub")) and (raw := _mean_square(terms[0])):
        is_variance = not raw[1].centred and _reduced(_power(terms[1], 2), "mean") == (raw[0], raw[1].indices)
        return (raw[0], replace(raw[1], centred=True)) if is_variance else None
    return None


def _with_epsilon(node: Any) -> Found:
    terms = _operands(node, "add")
    found = _mean_square(terms[0]) if terms and isinstance(terms[1], float) else None
    return found and (found[0], replace(found[1], epsilon=terms[1]))


def _inverse_size(node: Any) -> Found:
    return _with_epsilon(_power(node, -0.5))


def _size(node: Any) -> Found:
    # This is how `F.normalize` traces.
    floored = _arguments(_arguments(node, "expand_as").get("self", node), "clamp_min")
    length = _reduced(floored.get("self"), "linalg_vector_norm")
    if length and _arguments(floored["self"], "linalg_vector_norm")["ord"] == 2 and isinstance(floored["min"], float):
        return length[0], Norm(length[1], centred=False, floor=floored["min"], sums=True)
    return _with_epsilon(_power(node, 0.5))
