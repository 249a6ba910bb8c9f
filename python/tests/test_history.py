"""Models that take past frames and static channels, on data whose channels differ in size by 1e5."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from the_well.benchmark.metrics import VRMSE
from the_well.data.datasets import WellMetadata
from torch import nn

import atca as package
from atca import Engine, export
from harness import CPU, CUDA_F16, CUDA_F32, REFERENCE, assert_agrees
from surrogates import DT, NAMES, TwoFrames, by_hand, drifting_discs, scaled, write_well

FIELDS, MASK = drifting_discs(3, 7, (12, 10))
EXAMPLE = (torch.from_numpy(FIELDS[:, :2]), torch.from_numpy(MASK))
STACKED = np.concatenate([FIELDS[:, 0], FIELDS[:, 1], MASK], 1)


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return TwoFrames()


@pytest.fixture(scope="module")
def model(module, tmp_path_factory):
    path = tmp_path_factory.mktemp("history") / "theirs.safetensors"
    export(module, EXAMPLE, path, dt=DT, history=2, static=1, periodic=True)
    return path


@pytest.fixture
def well(atca):
    return write_well(atca.folder / "gas.hdf5", FIELDS, MASK)


@pytest.mark.parametrize("backend", [REFERENCE, CPU, CUDA_F32, CUDA_F16], ids=str)
def test_a_rollout_from_the_command_line_is_the_loop_in_pytorch(atca, module, model, well, backend):
    found = atca.run(model, well, "--rollout=4", *backend.flags)["prediction"]
    assert_agrees(scaled(found), scaled(by_hand(module, FIELDS[:, :2], MASK, 4)), backend.tolerance)


@pytest.mark.parametrize("backend", [CPU, CUDA_F32], ids=str)
def test_a_rollout_from_python_is_the_loop_in_pytorch(atca, module, model, backend):
    script = (
        "import sys, atca, numpy as np; engine = atca.Engine(sys.argv[1], sys.argv[2], precision='f32');"
        "np.save('out.npy', engine.rollout(np.load('x.npy'), 4).prediction)"
    )
    atca.save("x.npy", STACKED)
    command = [sys.executable, "-c", script, model, backend.device]
    subprocess.run(command, cwd=atca.folder, env=atca.environment(), check=True)
    expected = by_hand(module, FIELDS[:, :2], MASK, 4)
    assert_agrees(scaled(np.load(atca.folder / "out.npy")), scaled(expected), backend.tolerance)


def test_the_frames_move_along_without_leaving_the_device(atca, model, well):
    log, _ = atca.driver_log("run", model, well, "-o", "out.npz", "--rollout=4")
    assert sum(line.startswith("kernel feed_back") for line in log) == 3


def test_every_way_to_hand_over_the_input_gives_the_same_bits(atca, model, well):
    engine = Engine(model, "cpu")
    expected = engine.rollout(STACKED, 2).prediction
    as_channels = np.concatenate([FIELDS, np.repeat(MASK[:, None], 7, 1)], 2)
    assert np.array_equal(engine.rollout(EXAMPLE, 2).prediction, expected)
    assert np.array_equal(engine.predict(EXAMPLE).prediction, expected[:, 0])
    assert np.array_equal(engine.predict(tuple(STACKED[:2])).prediction, expected[:2, 0])
    for file, flags in [
        (well, []),
        (atca.save("stacked.npy", STACKED), []),
        (atca.save("trajectories.npy", as_channels), []),
        ({"u": FIELDS, "mask": MASK[:, 0]}, ["--variable=u,mask"]),
    ]:
        assert np.array_equal(atca.run(model, file, "--rollout=2", *flags)["prediction"], expected)


@pytest.mark.full
def test_eval_names_each_channel_and_has_the_wells_vrmse(atca, module, model, well):
    (row,) = atca.json("eval", model, "--data", well)["rows"]
    found, truth = (
        torch.from_numpy(u).movedim(2, -1) for u in (by_hand(module, FIELDS[:, :2], MASK, 5), FIELDS[:, 2:])
    )
    metadata = WellMetadata("gas", 2, (12, 10), [], [], {}, {}, [], 1, [3], [7])
    expected = VRMSE()(found.double(), truth.double(), metadata).mean([0, 1])
    assert [channel["name"] for channel in row["scores"]["channels"]] == NAMES
    assert [channel["vrmse"] for channel in row["scores"]["channels"]] == pytest.approx(expected.tolist(), rel=1e-5)
    assert row["scores"]["vrmse"] == pytest.approx(expected.mean().item(), rel=1e-5)
    assert "velocity_y" in atca("eval", model, "--data", well).stdout

    command = [sys.executable, "-m", "atca.evaluate", model, "--data", well, "--rollout=5", "--json", "--device=cpu"]
    (sharded,) = json.loads(subprocess.check_output(command))["rows"]
    assert sharded["scores"]["vrmse"] == pytest.approx(row["scores"]["vrmse"], rel=1e-6)


class Shifting(nn.Module):
    """It reads one frame and no mask, and is nearly exact."""

    def forward(self, x):
        return 0.999 * x.roll((1, 1), (2, 3))


@pytest.mark.parametrize("swapped", [False, True])
def test_a_rival_with_another_history_is_scored_on_the_same_frames(atca, module, model, well, swapped):
    rival = atca.folder / "shifting.safetensors"
    export(Shifting(), EXAMPLE[0][:, 0], rival, dt=DT, periodic=True)
    first, second = (rival, model) if swapped else (model, rival)
    record = package.bench(first, against=second, data=well, batch=2, rounds=1, device="cpu")
    assert record["test_samples"] == 3 * 5

    steps = [by_hand(module, FIELDS[:, time : time + 2], MASK, 1)[:, 0] for time in range(5)]
    errors, truth = np.stack(steps, 1) - FIELDS[:, 2:], FIELDS[:, 2:]
    expected = np.mean(np.sqrt(np.square(errors).sum((2, 3, 4)) / np.square(truth).sum((2, 3, 4))))
    found = {row["model"]: row["error"] for row in record["rows"]}
    assert found == pytest.approx({"theirs": expected, "shifting": 1e-3}, rel=1e-3)

    over_time = package.eval(first, against=second, data=well, rollout=3, rounds=1, device="cpu")
    for (answer,) in (record["answers"], over_time["answers"]):
        assert (answer["matched"], answer["measure"]) == (swapped, "pooled_error")


@pytest.mark.parametrize(
    ("arrays", "flags", "message"),
    [
        ({"u": FIELDS}, ["--axes=stcxy"], "takes 5, the last 1 of them static"),
        ({"u": FIELDS[:, :, [0, 1, 2, 3, 0]]}, [], "should be static, but changed"),
        ({"u": FIELDS, "v": MASK[:, 0]}, ["--variable=u,v", "--history=3"], "takes 2 frames and 1 static channel"),
        ({"u": FIELDS[:, :2], "v": MASK[:, 0]}, ["--variable=u,v"], "an input and its truth need 3"),
    ],
)
def test_data_that_does_not_fit_is_refused(atca, model, arrays, flags, message):
    np.savez(atca.folder / "data.npz", **arrays)
    assert message in atca.refuses("eval", model, "--data=data.npz", *flags)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dt": DT}, r"`history` such frames \(now 1\)"),
        ({"dt": DT, "history": 2}, r"`static` further channels \(now 0\)"),
        ({"history": 2, "static": 1}, "need `dt`"),
        ({"dt": DT, "history": 0, "static": 9}, "at least 1"),
    ],
)
def test_export_refuses_a_layout_that_the_module_does_not_have(module, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        export(module, EXAMPLE, tmp_path / "model.safetensors", **options)
