"""Lowers a module, through `torch.export`, to a graph of the engine's ops (docs/model-format.md)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

Graph = list[dict[str, Any]]
Arguments = dict[str, Any]


class UnsupportedError(ValueError):
    """The module does something that the engine has no op for."""


@dataclass(frozen=True)
class _Value:
    """A node of the graph. A circular pad is no node: it waits in `wrapped` for its convolution."""

    index: int
    wrapped: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Schedule:
    """One of the inputs that the engine supplies itself: `mask`, `step` or `depth`."""

    name: str


def lower(module: nn.Module, example: dict[str, Tensor], prefix: str, weights: dict[str, Tensor]) -> Graph:
    """The graph of `module(**example)`. Its constants are added to `weights` under names that begin with `prefix`."""
    # Export would take one tensor passed twice for one input.
    program = torch.export.export(module, (), {name: value.clone() for name, value in example.items()})
    with torch.no_grad():
        return _Lowering(prefix, weights).run(program, list(example))


class _Lowering:
    def __init__(self, prefix: str, weights: dict[str, Tensor]) -> None:
        self.prefix, self.weights = prefix, weights
        self.graph: Graph = []
        self.names: dict[Tensor, str] = {}
        self.place = prefix
        self.shape: tuple[int, ...] = ()

    def run(self, program: torch.export.ExportedProgram, inputs: list[str]) -> Graph:
        stored = {**program.state_dict, **program.constants}
        targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
        sources = iter(inputs)
        values: dict[fx.Node, Any] = {}
        for node in program.graph.nodes:
            if node.op == "placeholder" and (target := targets[node.name]) is not None:
                values[node] = stored[target]
                self.names[values[node]] = f"{self.prefix}.{target}"
            elif node.op == "placeholder":
                source = next(sources)
                self.place = f"{self.prefix}.{source}"
                scheduled = source in ("mask", "step", "depth")
                values[node] = _Schedule(source) if scheduled else self.emit({"input": source})
            elif node.op == "call_function":
                values[node] = self.call(node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))

        outputs = [values.get(node) for node in program.graph.output_node().args[0]]
        if len(outputs) != 1 or not isinstance(outputs[0], _Value) or outputs[0].wrapped:
            raise UnsupportedError(f"{self.prefix} must return one tensor that is computed from its inputs")
        return self.graph[: outputs[0].index + 1]

    def call(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target: Any = node.target
        holders = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        self.place = ".".join(filter(None, [self.prefix, *holders[-1:]]))
        operands = [item for arg in (*args, *kwargs.values()) for item in (arg if isinstance(arg, list) else [arg])]
        if not any(isinstance(operand, _Value | _Schedule) for operand in operands):
            return target(*args, **kwargs)

        name = getattr(target, "_opname", str(target))
        if name not in _RULES:
            raise UnsupportedError(f"{self.place} uses {target}, which the engine does not support")
        schema = target._schema.arguments
        named = {argument.name: argument.default_value for argument in schema}
        named |= dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        self.shape = tuple(node.meta["val"].shape)
        return _RULES[name](self, name, named)

    def require(self, condition: bool, what: str) -> None:
        if not condition:
            raise UnsupportedError(f"{self.place} uses {what}, which the engine does not support")

    def emit(self, op: str | dict[str, Any], *inputs: Any) -> _Value:
        self.require(all(isinstance(value, _Value) for value in inputs), f"a constant or a mask as the input of {op}")
        self.require(not any(value.wrapped for value in inputs), "a pad that no convolution follows")
        self.graph.append({"name": self.place, "op": op, "inputs": [value.index for value in inputs]})
        return _Value(len(self.graph) - 1)

    def store(self, tensor: Any) -> str:
        self.require(isinstance(tensor, Tensor), "weights that depend on the input")
        name = self.names.setdefault(tensor, f"{self.place}.constant_{len(self.names)}")
        self.weights[name] = tensor.detach().to("cpu", torch.float32, copy=True).contiguous()
        return name

    def per_axis(self, values: list[int]) -> list[int]:
        return list(values) * (len(self.shape) - 2) if len(values) == 1 else list(values)

    def pad(self, _name: str, a: Arguments) -> _Value:
        self.require(a["mode"] == "circular", f"a separate {a['mode']} pad")
        amounts = [*a["pad"], *[0] * (2 * (len(self.shape) - 2) - len(a["pad"]))]
        self.require(amounts[::2] == amounts[1::2] and not a["self"].wrapped, "an uneven or repeated pad")
        return _Value(a["self"].index, tuple(reversed(amounts[::2])))

    def conv(self, name: str, a: Arguments) -> _Value:
        self.require(a["groups"] == 1 and set(a["dilation"]) == {1}, "a grouped or dilated convolution")
        self.require(not any(a.get("output_padding", [])), "output padding")
        self.require(not isinstance(a["padding"], str), f"padding={a['padding']!r}")
        weight, transposed = self.store(a["weight"]), "transpose" in name
        stride, padding = self.per_axis(a["stride"]), self.per_axis(a["padding"])
        wrapped = a["input"].wrapped or (0,) * len(stride)
        for axis, cells in enumerate(wrapped):
            if cells and transposed:
                padding[axis] -= cells * stride[axis]
                reach = a["weight"].shape[2 + axis] - 1 - padding[axis]
                self.require(padding[axis] >= 0 and reach // stride[axis] <= cells, "too narrow a circular pad")
            elif cells:
                self.require(padding[axis] == 0, "circular and zero padding on one axis")
                padding[axis] = cells
        attributes = {
            "weight": weight,
            "bias": None if a["bias"] is None else self.store(a["bias"]),
            "stride": stride,
            "padding": padding,
            "periodic": [cells > 0 for cells in wrapped],
            "transposed": transposed,
        }
        return self.emit({"conv": attributes}, _Value(a["input"].index))

    def group_norm(self, _name: str, a: Arguments) -> _Value:
        weight = self.store(torch.ones(self.shape[1]) if a["weight"] is None else a["weight"])
        bias = self.store(torch.zeros(self.shape[1]) if a["bias"] is None else a["bias"])
        attributes = {"groups": a["num_groups"], "epsilon": a["eps"], "weight": weight, "bias": bias}
        return self.emit({"group_norm": attributes}, a["input"])

    def pool(self, name: str, a: Arguments) -> _Value:
        size = self.per_axis(a["kernel_size"])
        plain = not any(a["padding"]) and set(a.get("dilation", [1])) == {1} and not a.get("divisor_override")
        self.require(plain and self.per_axis(a["stride"] or size) == size, "overlapping, padded or dilated pooling")
        kind = "max" if name.startswith("max") else "mean"
        return self.emit({"pool": {"kind": kind, "size": size, "ceil": a["ceil_mode"]}}, a["self"])

    def cat(self, _name: str, a: Arguments) -> _Value:
        self.require(a["dim"] % len(self.shape) == 1, "concatenation along another axis than the channels")
        return self.emit("concat", *a["tensors"])

    def unchanged(self, _name: str, a: Arguments) -> Any:
        """The engine broadcasts a value of one cell wherever it is used, so expanding one needs no node."""
        return a["self"]

    def unary(self, name: str, a: Arguments) -> _Value:
        self.require(a.get("approximate", "none") == "none", "the tanh approximation of GELU")
        return self.emit({"unary": name}, a["self"])

    def binary(self, name: str, a: Arguments) -> _Value:
        self.require(a.get("alpha", 1) == 1, "the alpha argument")
        left, right = a["self"], a["other"]
        if name == "mul" and any(isinstance(side, _Schedule) and side.name == "mask" for side in (left, right)):
            return self.emit("mask", right if isinstance(left, _Schedule) else left)
        if isinstance(left, _Value) and isinstance(right, _Value):
            self.require(name != "div", "division by a computed value")
            return self.emit({"binary": name}, left, right)
        if not isinstance(left, _Value):
            self.require(name in ("add", "mul"), f"a constant as the first operand of {name}")
            left, right = right, left
        self.require(not isinstance(right, _Schedule), f"the schedule as an operand of {name}")
        constant = torch.as_tensor(right)
        per_channel = (1, self.shape[1], *[1] * (len(self.shape) - 2))
        if torch.broadcast_shapes(constant.shape, per_channel) != per_channel:
            one_sample = (1, *self.shape[1:])
            fits = torch.broadcast_shapes(constant.shape, one_sample) == one_sample
            self.require(name == "add" and fits, "a constant field, other than one that is added to every sample")
            return self.emit({"cell_shift": self.store(constant.broadcast_to(one_sample)[0])}, left)
        values = constant.broadcast_to(per_channel).flatten()
        values = -values if name == "sub" else 1 / values if name == "div" else values
        return self.emit({"shift" if name in ("add", "sub") else "scale": self.store(values)}, left)

    def spectral(self, _name: str, a: Arguments) -> _Value:
        bypass = None if a["bypass"] is None else self.store(a["bypass"])
        return self.emit({"spectral": {"weight": self.store(a["weight"]), "bypass": bypass}}, a["x"])

    def channel_norm(self, _name: str, a: Arguments) -> _Value:
        return self.emit({"layer_norm": {"epsilon": a["epsilon"]}}, a["x"])

    def attention(self, _name: str, a: Arguments) -> _Value:
        return self.emit({"attention": {"heads": a["heads"]}}, a["x"])

    def step_bias(self, _name: str, a: Arguments) -> _Value:
        return self.emit({"step_bias": self.store(a["table"])}, a["x"])

    def depth_conv(self, _name: str, a: Arguments) -> _Value:
        return self.emit({"depth_conv": {"weight": self.store(a["weight"]), "bias": self.store(a["bias"])}}, a["x"])


_RULES: dict[str, Callable[[_Lowering, str, Arguments], Any]] = {
    **dict.fromkeys(["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d"], _Lowering.conv),
    **dict.fromkeys(["avg_pool1d", "avg_pool2d", "max_pool1d", "max_pool2d"], _Lowering.pool),
    **dict.fromkeys(["gelu", "tanh", "sin", "exp", "log"], _Lowering.unary),
    **dict.fromkeys(["add", "sub", "mul", "div"], _Lowering.binary),
    **dict.fromkeys(["expand", "contiguous", "clone"], _Lowering.unchanged),
    "pad": _Lowering.pad,
    "cat": _Lowering.cat,
    "group_norm": _Lowering.group_norm,
    "spectral": _Lowering.spectral,
    "channel_norm": _Lowering.channel_norm,
    "attention": _Lowering.attention,
    "step_bias": _Lowering.step_bias,
    "depth_conv": _Lowering.depth_conv,
}
