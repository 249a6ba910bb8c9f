"""What makes one frame's input from the last, where Python drives a rollout. Arrays are NumPy's or PyTorch's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from atca import _arguments, _native


def kept_frames(frames: int, every: int) -> range:
    """The frames that a rollout keeps, counted from 0."""
    frames = _arguments.whole("frames", frames, bits=32)
    every = _arguments.whole("every", every, bits=32)
    if frames == 0:
        raise ValueError("a rollout needs at least one frame")
    if every == 0 or frames % every:
        raise ValueError(f"`every` is {every}, which does not divide the {frames} frames")
    return range(every - 1, frames, every)


def advanced(engine: _native.Engine, x: Any, prediction: Any) -> Any:
    """The next input: `x` without its oldest frame, and with the prediction as its newest."""
    history = engine.facts["history"]
    frame = (x.shape[1] - engine.facts["statics"]) // history
    parts = [x[:, frame : history * frame], prediction[:, :frame], x[:, history * frame :]]
    return _arguments.library_of(x).concatenate(parts, 1)


class Forcing:
    """What a rollout gives anew for each frame: parameters, and channels of an input of `[sample, channel, *space]`."""

    def __init__(
        self, engine: _native.Engine, forcing: Mapping[str, Any] | None, shape: Sequence[int], frames: int
    ) -> None:
        _arguments.check_type("forcing", forcing, Mapping | None, "a mapping from names to values")
        self._channels: dict[int, Any] = {}
        self._parameters: dict[str, Any] = {}
        for name, given in (forcing or {}).items():
            values = _arguments.as_field(name, given)
            channel, (samples, steps, cells) = engine.forcing(name, values.shape, shape)
            if steps < frames:
                raise ValueError(f"the forcing `{name}` has {steps} frame(s), and the rollout has {frames}")
            if channel is None:
                self._parameters[name] = _arguments.real_array(name, values).reshape(samples, steps)
            else:
                self._channels[channel] = values.reshape(
                    samples, steps, *(shape[2:] if cells > 1 else [1] * len(shape[2:]))
                )
        for channel in json.loads(engine.facts["field"])["channels"]:
            if channel["role"] == "forcing" and frames > 1 and channel.get("name") not in (forcing or {}):
                name = engine.facts["name"]
                raise ValueError(
                    f"{name} needs the forcing `{channel.get('name')}` for each frame; give it as `forcing`"
                )

    def channels(self, time: int, like: Any) -> dict[int, Any]:
        """Each forced channel of a frame by its index, in the library and on the device of `like`."""
        library = _arguments.library_of(like)
        frames = {channel: values[:, time] for channel, values in self._channels.items()}
        if not _arguments.on_cuda(like):
            frames = {channel: _arguments.real_array("forcing", values) for channel, values in frames.items()}
        return {channel: library.asarray(values, device=like.device) for channel, values in frames.items()}

    def parameters(self, time: int) -> dict[str, Any]:
        return {name: values[:, time] for name, values in self._parameters.items()}
