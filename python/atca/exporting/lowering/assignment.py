"""Writes into part of a tensor, as in `out[:, :modes] = x`. The tensor becomes a new value that has that part."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from atca.exporting.lowering.aliases import Aliases
from atca.exporting.lowering.builder import Builder, Call, Rules, arguments_of, name_of
from atca.exporting.lowering.cellwise import combined
from atca.exporting.lowering.complexes import Complex, joined, parts_of
from atca.exporting.lowering.constants import with_constant
from atca.exporting.lowering.layout import Value, require
from atca.exporting.lowering.views import concatenated, padded, sliced, with_rank, zeros_like

RULES = Rules()


@RULES.add("copy", "fill", "zero")
def _overwrite(builder: Builder, call: Call) -> Value:
    old = call["self"]
    new = call.get("src", call.get("value", 0.0))
    if not isinstance(new, Value):
        return with_constant(builder, "add", zeros_like(builder, old), new)
    new = with_rank(new, len(call.shape))
    if new.shape != call.shape and isinstance(old, Value):
        return combined(builder, "add", zeros_like(builder, old), new)
    return builder.spread(new, call.shape)


def write_back(builder: Builder, writer: fx.Node, values: dict[fx.Node, Any], aliases: Aliases) -> None:
    """Carries what `writer` has computed to the tensors that its target is a part of."""
    views = [writer.all_input_nodes[0]]
    while name_of(views[-1]) in ("slice", "select", "real", "imag", "alias"):
        views.append(views[-1].all_input_nodes[0])
    seen = aliases.read_after(writer)
    require(seen <= set(views), f"{writer.target} to change a tensor in place that is later read through another view")
    new = values[writer]
    for view in views[: max(map(views.index, seen), default=0)]:
        values[view] = new
        new = _with_part(builder, view, values[view.all_input_nodes[0]], new)
    values[views[max(map(views.index, seen), default=0)]] = new


def _with_part(builder: Builder, view: fx.Node, whole: Any, part: Any) -> Any:
    """`whole`, with `part` where the view of it lies."""
    name = name_of(view)
    if name == "alias":
        return part
    if name in ("real", "imag"):
        return joined(builder, part, whole.imag) if name == "real" else joined(builder, whole.real, part)
    if isinstance(part, Complex):
        pairs = zip(parts_of(builder, whole), (part.real, part.imag), strict=True)
        return Complex(*(_with_part(builder, view, *pair) for pair in pairs))
    named = arguments_of(view, view.args, view.kwargs)
    shape = tuple(named["self"].meta["val"].shape)
    index = named["dim"] % len(shape)
    part = builder.spread(part, part.expanded)
    if name == "select":
        places = range(named["index"] % shape[index], shape[index])[:1]
        part = part.at(part.node, [*part.dims[:index], (), *part.dims[index:]])
    else:
        places = range(shape[index])[named["start"] : named["end"] : named["step"]]
    require(places.step == 1, "an assignment to a strided slice")
    if len(places) == shape[index]:
        return part
    return _spliced(builder, builder.spread(whole, shape) if isinstance(whole, Value) else whole, part, index, places)


def _spliced(builder: Builder, whole: Value | Tensor, part: Value, index: int, places: range) -> Value:
    shape: Sequence[int] = whole.shape
    pieces: dict[range, Value | Tensor] = {}
    for span in filter(None, (range(places.start), places, range(places.stop, shape[index]))):
        if span == places:
            pieces[span] = part
        elif isinstance(whole, Value):
            pieces[span] = sliced(builder, whole, index, slice(span.start, span.stop))
        else:
            pieces[span] = whole.narrow(index, span.start, len(span))
    if (whole if isinstance(whole, Value) else part).axis(index) is None:
        return concatenated(builder, [(piece, len(span)) for span, piece in pieces.items()], index, shape)

    result, *others = (
        padded(builder, piece, {index: (span.start, shape[index] - span.stop)}, "zeros")
        for span, piece in pieces.items()
        if isinstance(piece, Value)
    )
    for other in others:
        result = combined(builder, "add", result, other)
    if isinstance(whole, Tensor) and (rest := whole.index_fill(index, torch.tensor(places), 0)).any():
        return with_constant(builder, "add", result, rest)
    return result
