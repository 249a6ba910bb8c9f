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


@pytest.mark.parametrize(
    ("error", "message", "x", "arguments"),
    [
        (ValueError, "only one of", waves(1), {"budget": 1, "uniform": 1}),
        (ValueError, "cannot be negative", waves(1), {"uniform": -1}),
        (ValueError, "no parameter `mu`", waves(1), {"parameters": {"mu": 1}}),
        (ValueError, "not a policy", waves(1), {"policy": "best"}),
        (ValueError, r"holds inf at index \[0\]", np.full(256, 1e300), {}),
        (ValueError, "CUDA tensors alone", waves(1), {"out": waves(1)}),
        (TypeError, "complex64", 1j * waves(1), {}),
        (FloatingPointError, "not finite", np.full(256, 3e38), {}),
    ],
)
def test_bad_input_raises_a_builtin_exception(error, message, x, arguments):
    with pytest.raises(error, match=message):
        Engine("burgers", "cpu").predict(x, **arguments)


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
