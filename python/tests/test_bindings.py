"""`atca.Engine`, against the command line."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from atca import Engine
from harness import waves

NU = {"nu": [0.002, 0.003, 0.004]}


def python(atca, *args, **env):
    done = subprocess.run([sys.executable, *args], env=atca.environment(**env), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("model", "effort"),
    [("burgers", {"budget": 0.5}), ("burgers", {"uniform": 2}), ("burgers-dr", {"seed": 3, "policy": "random"})],
)
def test_a_prediction_has_the_bits_of_the_command_line(atca, model, effort):
    expected = atca.run(model, {"input": waves(3)} | NU, *(f"--{name}={value}" for name, value in effort.items()))
    found = Engine(model, "cpu").predict(waves(3), parameters=NU, **effort)
    assert np.array_equal(found.prediction, expected["prediction"][:, 0])
    assert np.array_equal(found.steps, expected["steps"][:, 0])
    assert found.difficulty is None if "uniform" in effort else (found.difficulty == expected["difficulty"][:, 0]).all()


def test_any_real_array_gives_the_same_result():
    engine, x = Engine("burgers", "cpu"), waves(3)
    expected = engine.predict(x).prediction
    for same in (x.astype(">f8"), np.asfortranarray(x), x.repeat(2, 1)[:, ::2], x.tolist(), torch.from_numpy(x)):
        assert np.array_equal(engine.predict(same).prediction, expected)
    assert np.array_equal(engine.predict(np.ma.masked_greater(x, 9)).prediction, expected)


@pytest.mark.parametrize(
    ("error", "message", "x", "arguments"),
    [
        (ValueError, "only one of", waves(1), {"budget": 1, "uniform": 1}),
        (ValueError, "cannot be negative", waves(1), {"uniform": -1}),
        (ValueError, "no parameter `mu`", waves(1), {"parameters": {"mu": 1}}),
        (ValueError, "not a policy", waves(1), {"policy": "best"}),
        (ValueError, r"holds inf at index \[0\]", np.full(256, 1e300), {}),
        (ValueError, "`out` has the shape", waves(1), {"out": waves(1)}),
        (TypeError, "complex64", 1j * waves(1), {}),
        (ValueError, r"holds NaN at index \[0, 7\]", np.ma.masked_where(np.arange(256)[None] == 7, waves(1)), {}),
        (ValueError, r"holds NaN at index \[0, 7\]", [np.ma.masked_equal(np.arange(256), 7)], {}),
        (TypeError, "`x` is of the type dict", {"u": waves(1)}, {}),
        (TypeError, "`budget` must be a real number, not str", waves(1), {"budget": "1"}),
        (TypeError, "`uniform` must be an integer, not float", waves(1), {"uniform": 2.0}),
        (TypeError, "`policy` must be a string", waves(1), {"policy": None}),
        (TypeError, "`pooled` must be True or False, not int", waves(1), {"pooled": 1}),
        (TypeError, "`parameters` must be a mapping", waves(1), {"parameters": 0.003}),
        (TypeError, "`nu` is of the type str", waves(1), {"parameters": {"nu": "0.003"}}),
        (TypeError, "`position` must be a pair", waves(1), {"position": 3}),
        (ValueError, "`seed` is -1", waves(1), {"seed": -1}),
        (ValueError, "`u` runs from 3e38 to 3e38", np.full(256, 3e38), {}),
    ],
)
def test_bad_input_raises_a_builtin_exception(error, message, x, arguments):
    with pytest.raises(error, match=message):
        Engine("burgers", "cpu").predict(x, **arguments)


@pytest.mark.parametrize("arguments", [{"model": 3}, {"precision": torch.float32}, {"threads": 1.5}], ids=str)
def test_an_engines_argument_of_the_wrong_type_is_named(arguments):
    with pytest.raises(TypeError, match=f"`{next(iter(arguments))}` must be"):
        Engine(**{"model": "burgers", "device": "cpu"} | arguments)


def test_numpys_and_pytorchs_scalars_are_numbers():
    engine, x = Engine("burgers", "cpu", threads=np.int64(1)), waves(2)
    found = engine.predict(x, budget=torch.tensor(0.5), seed=np.uint8(3), pooled=np.True_, policy="random")
    assert np.array_equal(found.steps, engine.predict(x, budget=0.5, seed=3, pooled=True, policy="random").steps)


def test_an_array_that_looks_transposed_is_a_warning():
    engine = Engine("burgers", "cpu")
    with pytest.warns(UserWarning) as caught:
        engine.predict(waves(6).T)
    assert "[256, 6], which looks transposed" in str(caught[0].message) and caught[0].filename == __file__
    with pytest.warns(UserWarning, match="looks transposed"), pytest.raises(ValueError, match="4 channels"):
        Engine("shallow-water", "cpu").predict(np.ones((1, 64, 64, 4)))
    for fields in (waves(256, 64)[:, None], waves(6, 64)):
        with pytest.warns(UserWarning) as caught:
            engine.predict(fields, uniform=0)
        assert not any("transposed" in str(warning.message) for warning in caught)


def test_a_prediction_that_is_not_finite_raises_a_floating_point_error():
    with pytest.raises(FloatingPointError, match="not finite"):
        Engine("burgers", "cpu", regardless=True).predict(np.full(256, 3e38))


def test_a_parameter_out_of_range_is_a_warning():
    with pytest.warns(UserWarning, match="nu is outside"):
        Engine("burgers", "cpu").predict(waves(1), parameters={"nu": 1.0})


def test_python_runs_while_the_engine_computes():
    engine, x, seen = Engine("burgers", "cpu", threads=1), waves(512), []
    # With so long an interval, this thread runs again only once the other gives the GIL up by itself.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        native = engine._engine.predict
        engine._engine = type(
            "Noting", (), {"predict": lambda _, *a: (seen.append("in"), native(*a), seen.append("out"))[1]}
        )()
        worker = threading.Thread(target=engine.predict, args=[x])
        worker.start()
        while not seen:
            time.sleep(0)
        seen.append("main")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen == ["in", "main", "out"]


def test_threads_may_share_an_engine():
    engine, inputs = Engine("burgers", "cpu"), [waves(samples) for samples in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        for x, found in zip(inputs, pool.map(engine.predict, inputs), strict=True):
            assert np.array_equal(found.prediction, engine.predict(x).prediction)


def test_inference_imports_no_pytorch(atca):
    script = "import atca, sys; atca.Engine('burgers', 'cpu').predict([0.5] * 256); print('torch' in sys.modules)"
    assert python(atca, "-c", script) == "False\n"


def test_cuda_tensors_stay_on_the_device_and_in_stream_order(atca):
    log = atca.folder / "driver.log"
    python(atca, Path(__file__).with_name("cuda_tensors.py"), ATCA_STANDIN_LOG=log, ATCA_STANDIN_DEVICES=2)
    assert "kernel scan_finite" in log.read_text()


def test_cuda_tensors_cross_streams_threads_and_devices(atca):
    report = python(atca, "-m", "atca.gpu_check.tensors", "--rehearse", ATCA_STANDIN_DEVICES=2)
    assert report.endswith("6 passed, 0 failed\n")


def test_a_rollout_is_a_loop_of_predictions_with_the_noise_of_each_frame():
    engine = Engine("burgers-dr", "cpu")
    options = {"budget": 0.5, "seed": 3, "parameters": {"nu": [0.002, 0.004]}}
    whole = engine.rollout(waves(2), 3, position=(5, 1), **options)
    field = waves(2)
    for index in range(3):
        frame = engine.predict(field, position=(5, 1 + index), **options)
        field = frame.prediction
        for name in ("prediction", "steps", "difficulty"):
            assert np.array_equal(getattr(whole, name)[:, index], getattr(frame, name))


@pytest.mark.parametrize(("model", "frames", "message"), [("burgers", 0, "at least one frame"), ("darcy", 2, "steady")])
def test_a_rollout_that_cannot_be_is_refused(model, frames, message):
    engine = Engine(model, "cpu")
    with pytest.raises(ValueError, match=message):
        engine.rollout(np.ones(engine.grid), frames)


def test_given_depths_and_an_output_array_give_the_same_bits():
    engine, x = Engine("burgers", "cpu"), waves(3)
    expected, out = engine.predict(x, budget=0.5), np.full((3, 1, 256), np.nan, np.float32)
    found = engine.predict(x, depths=expected.steps, out=out)
    assert found.prediction is out and np.array_equal(out, expected.prediction) and found.difficulty is None


@pytest.mark.parametrize(
    ("message", "options"),
    [
        (r"has the shape \[2, 1, 256\], not \[3, 1, 256\]", lambda x: {"out": np.empty((2, 1, 256), np.float32)}),
        ("writable float32", lambda x: {"out": np.empty((3, 1, 256))}),
        ("writable float32", lambda x: {"out": np.empty((3, 1, 512), np.float32)[..., ::2]}),
        ("overlaps an input", lambda x: {"out": x[:, None]}),
        ("whole numbers", lambda x: {"depths": np.full((3, 32), -1)}),
        (r"not \[3, 32\]", lambda x: {"depths": np.ones((3, 31))}),
        ("only one of", lambda x: {"depths": np.ones((3, 32)), "budget": 1}),
    ],
)
def test_a_wrong_output_or_wrong_depths_are_refused(message, options):
    x = waves(3)
    with pytest.raises(ValueError, match=message):
        Engine("burgers", "cpu").predict(x, **options(x))
