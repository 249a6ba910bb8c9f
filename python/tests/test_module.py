"""The engine inside PyTorch's own loops, and rollouts that are taken frame by frame."""

import copy
import pickle

import numpy as np
import pytest
import torch

import atca as package
from harness import assert_agrees, waves
from oceans import export_ocean, ocean

X = torch.from_numpy(waves(2))[:, None]


def test_a_module_gives_the_engines_bits_as_a_tensor():
    module = package.Module("burgers", budget=0.5)
    expected = package.Engine("burgers", "cpu").predict(X, budget=0.5, parameters={"nu": [0.002, 0.004]}).prediction
    for own in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert torch.equal(own(X, {"nu": torch.tensor([0.002, 0.004])}), torch.from_numpy(expected))
    strided = X.repeat_interleave(2, -1)[..., ::2]
    assert torch.equal(module(strided.double()), module(X))


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_compiled_loop_has_no_graph_break(backend):
    module = package.Module("burgers-dr", seed=2)

    def loop(u):
        for frame in range(3):
            u = module(0.5 * u, {"nu": 0.004}, frame)
        return u

    compiled = torch.compile(loop, fullgraph=True, backend=backend)
    for x in X, X[:1]:
        assert_agrees(compiled(x), loop(x), 1e-6)


def test_predict_runs_between_the_graphs_of_a_compiled_function():
    engine = package.Engine("burgers", "cpu")

    def step(u):
        return torch.as_tensor(engine.predict(u + 0.01).prediction)

    assert torch.equal(torch.compile(step, backend="eager")(X), step(X))


def test_a_module_refuses_what_the_engine_does():
    module = package.Module("burgers")
    with pytest.raises(ValueError, match="channel"):
        module(X.expand(2, 3, 256))
    with pytest.raises(ValueError, match="must be finite"):
        module(X / 0)


def test_frames_come_one_by_one_and_a_rollout_keeps_every_nth():
    engine = package.Engine("burgers-dr", "cpu")
    whole = engine.rollout(X, 6, seed=1)
    kept = engine.rollout(X, 6, every=3, seed=1)
    assert np.array_equal(kept.prediction, whole.prediction[:, 2::3])
    assert np.array_equal(kept.steps, whole.steps[:, 2::3])
    for time, frame in zip([1, 3, 5], engine.frames(X, 6, every=2, seed=1), strict=True):
        assert np.array_equal(frame.prediction, whole.prediction[:, time])
        frame.prediction[:] = np.nan
    with pytest.raises(ValueError, match="does not divide"):
        engine.rollout(X, 6, every=4)


def test_frames_take_a_history_and_a_forcing(tmp_path):
    export_ocean(tmp_path / "m.safetensors")
    engine = package.Engine(tmp_path / "m.safetensors", "cpu")
    data = ocean().fillna(0)
    frames = [data[name][:, frame] for frame in (0, 1) for name in ("heat", "flow")]
    x = np.stack([*frames, data.depth, data.wind[:, 1]], 1)
    forcing = {"wind": data.wind[:, 1:].values, "drag": np.linspace(0.5, 1.5, 4)}
    found = [frame.prediction for frame in engine.frames(x, 4, forcing=forcing)]
    assert_agrees(np.stack(found, 1), engine.rollout(x, 4, forcing=forcing).prediction, 1e-6)
