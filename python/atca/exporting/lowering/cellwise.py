"""Activations and arithmetic."""

from math import pi
from typing import Any

import torch
from torch import Tensor

from atca.exporting.lowering.builder import Builder, Call, Rules, Schedule
from atca.exporting.lowering.constants import with_constant
from atca.exporting.lowering.layout import Value, joint_dims, require
from atca.exporting.lowering.views import with_rank

RULES = Rules()

_FUNCTIONS: dict[str, list[Any]] = {
    **{name: [name] for name in ("tanh", "sin", "exp", "log", "silu", "sigmoid", "sqrt", "reciprocal")},
    "relu": [{"leaky_relu": 0.0}],
    "abs": [{"leaky_relu": -1.0}],
    "rsqrt": ["sqrt", "reciprocal"],
}


def unary(builder: Builder, x: Value, *functions: Any) -> Value:
    for function in functions:
        x = builder.apply({"unary": function}, x)
    return x


def _scaled(builder: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else with_constant(builder, "mul", x, factor)


def combined(builder: Builder, how: str, left: Value, right: Value) -> Value:
    """Emits a binary op on two values of one rank."""
    dims = joint_dims([left.dims, right.dims])
    return left.at(builder.emit({"binary": how}, builder.broadcast(left, dims), builder.broadcast(right, dims)), dims)


@RULES.add(*_FUNCTIONS, broadcasts=True)
def _function(builder: Builder, call: Call) -> Value:
    return unary(builder, call.x, *_FUNCTIONS[call.name])


@RULES.add("gelu", broadcasts=True)
def _gelu(builder: Builder, call: Call) -> Value:
    return unary(builder, call.x, "gelu_tanh" if call["approximate"] == "tanh" else "gelu")


@RULES.add("leaky_relu", broadcasts=True)
def _leaky_relu(builder: Builder, call: Call) -> Value:
    return unary(builder, call.x, {"leaky_relu": call["negative_slope"]})


@RULES.add("prelu")
def _prelu(builder: Builder, call: Call) -> Value:
    require(isinstance(call["weight"], Tensor), "weights that depend on the input")
    positive = unary(builder, call.x, {"leaky_relu": 0.0})
    slopes = call["weight"].reshape(-1, *[1] * (len(call.shape) - 2))
    negative = with_constant(builder, "mul", combined(builder, "sub", call.x, positive), slopes)
    return combined(builder, "add", positive, negative)


@RULES.add("elu", "celu", "selu", broadcasts=True)
def _elu(builder: Builder, call: Call) -> Value:
    if call.name == "selu":
        return _scaled(builder, unary(builder, call.x, {"elu": 1.6732632423543772}), 1.0507009873554805)
    if call.name == "celu":
        require(call["alpha"] > 0, "CELU with a negative alpha")
        return _scaled(builder, unary(builder, _scaled(builder, call.x, 1 / call["alpha"]), {"elu": 1}), call["alpha"])
    require(call["input_scale"] == 1, "ELU with an input scale")
    return _scaled(builder, unary(builder, call.x, {"elu": call["alpha"]}), call["scale"])


@RULES.add("softplus", broadcasts=True)
def _softplus(builder: Builder, call: Call) -> Value:
    require(call["threshold"] >= 15, "softplus with a low threshold")
    return _scaled(builder, unary(builder, _scaled(builder, call.x, call["beta"]), "softplus"), 1 / call["beta"])


@RULES.add("mish", broadcasts=True)
def _mish(builder: Builder, call: Call) -> Value:
    return combined(builder, "mul", call.x, unary(builder, call.x, "softplus", "tanh"))


@RULES.add("cos", broadcasts=True)
def _cos(builder: Builder, call: Call) -> Value:
    return unary(builder, with_constant(builder, "add", call.x, pi / 2), "sin")


@RULES.add("neg", broadcasts=True)
def _neg(builder: Builder, call: Call) -> Value:
    return _scaled(builder, call.x, -1)


@RULES.add("pow", "square", broadcasts=True)
def _power(builder: Builder, call: Call) -> Value:
    result = call.x
    exponent = call.get("exponent", 2)
    require(isinstance(exponent, int | float) and abs(exponent) in (0.5, 1, 2, 3, 4), f"the power {exponent}")
    for _ in range(1, int(abs(exponent))):
        result = combined(builder, "mul", result, call.x)
    return unary(builder, result, *["sqrt"] * (abs(exponent) == 0.5), *["reciprocal"] * (exponent < 0))


@RULES.add("clamp", "clamp_min", "clamp_max", "hardtanh", "relu6", broadcasts=True)
def _clamp(builder: Builder, call: Call) -> Value:
    given = [call.get(end, call.get(f"{end}_val")) for end in ("min", "max")]
    x = call.x
    for how, bound in zip(("max", "min"), (0, 6) if call.name == "relu6" else given, strict=True):
        if bound is not None:
            x = _extreme(builder, how, x, bound, len(call.shape))
    return x


@RULES.add("minimum", "maximum", broadcasts=True)
def _minimum_or_maximum(builder: Builder, call: Call) -> Value:
    x = call["self"]
    other = call["other"]
    if not isinstance(x, Value):
        x, other = other, x
    return _extreme(builder, call.name[:3], x, other, len(call.shape))


def _extreme(builder: Builder, how: str, x: Value, other: Value | Tensor | float, rank: int) -> Value:
    """The `min` or the `max` of two operands."""
    if isinstance(other, Value):
        return combined(builder, how, with_rank(x, rank), with_rank(other, rank))
    return with_constant(builder, how, with_rank(x, rank), _tensor(other))


@RULES.add("softshrink", broadcasts=True)
def _softshrink(builder: Builder, call: Call) -> Value:
    above, below = (
        unary(
            builder, with_constant(builder, "add", _scaled(builder, call.x, sign), -call["lambd"]), {"leaky_relu": 0.0}
        )
        for sign in (1, -1)
    )
    return combined(builder, "sub", above, below)


@RULES.add("add", "sub", "rsub", "mul", "div", broadcasts=True)
def _binary(builder: Builder, call: Call) -> Value:
    require(call.get("alpha", 1) == 1 and call.get("rounding_mode") is None, f"{call.name} with an option")
    name = call.name
    operands = [call["self"], call["other"]]
    if name == "rsub":
        name = "sub"
        operands = operands[::-1]
    left, right = (with_rank(x, len(call.shape)) if isinstance(x, Value) else x for x in operands)
    if isinstance(left, Schedule) or isinstance(right, Schedule):
        schedule, x = (left, right) if isinstance(left, Schedule) else (right, left)
        masks = name == "mul" and schedule == Schedule("mask") and isinstance(x, Value)
        require(masks, f"the schedule as an operand of {name}")
        return builder.apply("mask", x)
    if name == "div":
        name = "mul"
        right = unary(builder, right, "reciprocal") if isinstance(right, Value) else 1 / _tensor(right)
    if isinstance(left, Value) and isinstance(right, Value):
        return combined(builder, name, left, right)
    if name == "sub":
        name = "add"
        right = _scaled(builder, right, -1) if isinstance(right, Value) else -_tensor(right)
    operands = [left, right] if isinstance(left, Value) else [right, left]
    return with_constant(builder, name, *operands)


@RULES.add("addcmul", broadcasts=True)
def _addcmul(builder: Builder, call: Call) -> Value:
    def applied(name: str, left: Any, right: Any) -> Any:
        if not isinstance(left, Value) and not isinstance(right, Value):
            return getattr(torch, name)(left, right)
        return _binary(builder, Call(name, {"self": left, "other": right}, call.node))

    product = applied("mul", call["tensor1"], call["tensor2"])
    return applied("add", call["self"], product if call["value"] == 1 else applied("mul", product, call["value"]))


@RULES.add("outer", "ger")
def _outer(builder: Builder, call: Call) -> Value:
    column = call["self"].reshape(-1, 1) if isinstance(call["self"], Tensor) else call.x.reshaped([call.shape[0], 1])
    return _binary(builder, Call("mul", {"self": column, "other": call["vec2"]}, call.node))


def _tensor(constant: Tensor | float) -> Tensor:
    tensor = torch.as_tensor(constant)
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.float()
