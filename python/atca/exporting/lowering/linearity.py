"""Proves from its ops that what follows a Fourier transform is affine, up to the real fields that it ends in."""

from dataclasses import dataclass
from typing import Any

from torch import fx

from atca.exporting.lowering.aliases import Aliases
from atca.exporting.lowering.builder import name_of
from atca.exporting.lowering.transforms import TRANSFORMS, Transform
from atca.exporting.lowering.views import FILLS

# These are affine in all of their floating-point operands together.
_SUMS = {
    *TRANSFORMS,
    *("add", "sub", "rsub", "neg", "sum", "mean", "cat", "concat", "concatenate", "stack", "where"),
    *("copy", "fill", "zero", "masked_fill", "index_put", "pad", "constant_pad_nd"),
    *("complex", "real", "imag", "view_as_real", "view_as_complex", "conj", "_conj", "resolve_conj", "conj_physical"),
    *("contiguous", "clone", "alias", "detach", "to", "_to_copy", "type_as"),
    *("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "repeat"),
    *("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "mT", "t"),
    *("slice", "narrow", "select", "index", "index_select", "unbind", "chunk", "split", "split_with_sizes", "getitem"),
    *("flip", "roll", "fft_fftshift", "fft_ifftshift"),
}
# These are affine in any one operand, and can sum over the channels.
_CONTRACTIONS = {"einsum", "matmul", "bmm", "tensordot", "linear"}


@dataclass(frozen=True)
class Region:
    inner: set[fx.Node]
    """The transform, and all that is computed from it before a real field."""
    ends: list[fx.Node]

    @property
    def contracts(self) -> bool:
        return any(name_of(node) in {*_CONTRACTIONS, "sum"} for node in self.inner)


def affine_region(start: fx.Node, inputs: set[fx.Node], aliases: Aliases) -> Region | None:
    """None if an op on the spectrum is not affine, or takes something else that depends on the module's `inputs`."""
    region = Region({start}, [])
    # An op may write in place, so what holds of a tensor is recorded for all that share its memory.
    spectral = {aliases.root(start)}
    foreign = set(inputs)
    for node in start.graph.nodes:
        if node is start or name_of(node) in FILLS:
            continue
        operands: list[fx.Node] = []
        fx.node.map_arg((node.args, node.kwargs), operands.append)
        varying = [operand for operand in operands if aliases.root(operand) in spectral]
        if any(aliases.root(operand) in foreign for operand in operands):
            if varying:
                return None
            foreign.add(aliases.root(node))
        if not varying:
            continue
        if not _is_affine(node, varying):
            return None
        if _ends(node):
            region.ends.append(node)
            spectral.discard(aliases.root(node))
            foreign.add(aliases.root(node))
        else:
            region.inner.add(node)
            spectral.add(aliases.root(node))
    return region


def _is_affine(node: fx.Node, varying: list[fx.Node]) -> bool:
    name = name_of(node)
    if name == "_assert_tensor_metadata":
        return True
    traced: Any = node.meta.get("val")
    if hasattr(traced, "dtype") and not (traced.is_floating_point() or traced.is_complex()):
        return False
    if name == "div":
        return varying == [node.args[0]] and node.kwargs.get("rounding_mode") is None
    return name in _SUMS or (name in {*_CONTRACTIONS, "mul"} and len(varying) == 1)


def is_inverse(node: Any) -> bool:
    return name_of(node) in TRANSFORMS and Transform.of(node).inverse


def _ends(node: fx.Node) -> bool:
    """Whether a node is a real inverse transform, or the real part that is all that is used of a complex one."""
    if name_of(node) == "real":
        source = node.all_input_nodes[0]
        return is_inverse(source) and len(source.users) == 1
    return is_inverse(node) and Transform.of(node).halved is not None
