"""The verdict of `bench` and `eval`. Sound times come from the stand-in, whose clock counts work."""

import json
import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import atca as package
from atca.exporting import modelfile
from harness import BINARY, FIXTURES, ROOT, waves
from layouts import noise, save_model

TINY = FIXTURES / "format-1/model.safetensors"
ON_STANDIN = ["--device=cuda", "--rounds=5"]


def pooled(found, truth, before=None):
    """From its definition, for `[sample, channel, *space]`."""
    found, truth = (np.reshape(array, (*truth.shape[:2], -1)).astype(float) for array in (found, truth))
    spread = truth - truth.mean(2, keepdims=True)
    divisor = spread if before is None else truth - np.reshape(before, truth.shape)
    sizes = np.sqrt(np.square(spread).sum((0, 2)))[:, None]
    return np.linalg.norm((found - truth) / sizes) / np.linalg.norm(divisor / sizes)


def altered(atca, source, name, **changes):
    modelfile.write(modelfile.manifest_of(source) | changes, safetensors.torch.load_file(source), atca.folder / name)
    return name


def test_the_pooled_error_is_over_the_change_for_one_frame_and_over_the_spread_for_rollouts(atca):
    u = noise(3, 4, 2, 16) * np.float32([[1e4], [1]]) * (1 + noise(3, 4, 1, 1, seed=1) ** 2) + 3
    flags = [save_model(atca, [16], 2), "--data", atca.save("in.npy", u)]
    before, truth = (part.reshape(9, 2, 16) for part in (u[:, :-1], u[:, 1:]))
    (row,) = atca.json("bench", *flags, "--batch=1", "--rounds=1")["rows"]
    assert row["pooled_error"] == pytest.approx(pooled(before, truth, before), rel=1e-6)
    (row,) = atca.json("eval", *flags)["rows"]
    assert row["pooled_error"] == pytest.approx(pooled(u[:, [0, 0, 0]], truth), rel=1e-6)
    assert row["pooled_error_interval"][0] < row["pooled_error"] < row["pooled_error_interval"][1]


@pytest.mark.full
def test_a_faint_wave_among_blasts_changes_no_match_and_gets_no_absurd_score(atca):
    atca("solve", "euler", "-o", "blasts.npz", "--grid=64", "--samples=2", "--rollout=4")
    still, wave = np.zeros((1, 4, 64, 64), np.float32), 1e-3 * np.sin(np.arange(64) * np.pi / 32)[:, None]
    still[:, 0], still[:, 3] = 1 + wave, 2.5 + 3.5 * wave
    atca("solve", "euler", atca.save("still.npy", still), "-o", "faint.npz", "--rollout=4")
    blasts, faint = (atca.load(name)["solution"] for name in ("blasts.npz", "faint.npz"))
    faint[:, :, 2] += 1e-12 * noise(*faint[:, :, 2].shape)
    np.savez(atca.folder / "mixed.npz", solution=np.concatenate([faint, blasts]), dt=2.0)
    flags = ["euler", "--against=euler-dense-fine", "--budget=1", "--uniform=0", "--policy=learned", "--rounds=1"]
    clean, mixed = (atca.json("eval", *flags, f"--data={name}.npz") for name in ("blasts", "mixed"))
    assert mixed["answers"][0]["row"] == clean["answers"][0]["row"] == "learned b=1"
    expected = pytest.approx([row["pooled_error"] for row in clean["rows"]], rel=0.01)
    assert [row["pooled_error"] for row in mixed["rows"]] == expected
    scores = mixed["rows"][0]["scores"]
    assert scores["nrmse"] is scores["channels"][2]["nrmse"] is None and scores["channels"][0]["nrmse"] < 1


def test_a_channel_of_rounding_noise_is_left_out_of_the_pooled_error(atca):
    class Offset(nn.Module):
        def forward(self, x):
            return x + 0.01

    u = noise(2, 3, 2, 16) * np.float32([[1], [1e-12]])
    package.export(Offset(), torch.from_numpy(u[:, 0]), atca.folder / "offset.safetensors", dt=1.0)
    record = atca.json("eval", "offset.safetensors", "--data", atca.save("in.npy", u), "--rollout=1")
    assert record["rows"][0]["pooled_error"] == pytest.approx(pooled(u[:, 0, :1] + 0.01, u[:, 1, :1]), rel=1e-5)
    assert len(record["split"]["constant_channels"]) == 1


@pytest.mark.full
@pytest.mark.parametrize("metric", ["pooled_error", "error", "increment_error", "mse", "nrmse"])
def test_a_built_in_set_chooses_on_other_seeds_and_reports_the_rows_own_errors(atca, metric):
    flags = ["--pairs=40", "--uniform=1", "--budget=0.25,2", "--batch=40", "--rounds=1", f"--metric={metric}"]
    record = atca.json("bench", "burgers", *flags)
    (answer,), rows = record["answers"], {row["label"]: row for row in record["rows"]}
    assert (answer["measure"], answer["baseline"]) == (metric, "uniform K=1")
    assert [answer["error"], answer["baseline_error"]] == [rows[answer[key]][metric] for key in ("row", "baseline")]
    assert record["split"]["validation_errors"]["uniform K=1"] != pytest.approx(answer["baseline_error"], rel=0.01)
    assert answer["verdict"] != "faster" and answer["doubt"] == "too_few_rounds"


@pytest.mark.parametrize(("shape", "draws"), [((10, 2), 5), ((1, 33), 8), ((2, 3), 2)])
def test_a_file_is_split_by_trajectory_or_else_by_time_whatever_its_order(atca, shape, draws):
    u = noise(*shape, 1, 32)
    flags = [TINY, "--against", TINY, "--uniform=1", "--budget=1", "--policy=learned", "--rounds=1", "--axes=stcx"]
    forwards, backwards = (atca.json("eval", *flags, "--data", atca.save("in.npy", x))["split"] for x in (u, u[::-1]))
    assert (forwards["validation_draws"], forwards["held_out_draws"]) == (draws, draws)
    assert forwards["in_blocks"] == (shape[0] < 8)
    assert forwards["validation_errors"] == pytest.approx(backwards["validation_errors"], rel=1e-9)


def test_a_validation_file_chooses_and_all_of_the_data_reports(atca):
    for name, seed in (("test", 1), ("validation", 2)):
        atca("solve", "burgers", "-o", f"{name}.npz", "--samples=8", "--rollout=2", f"--seed={seed}")
    flags = ["eval", "burgers", "--uniform=1", "--budget=2", "--policy=learned", "--metric=mse"]
    record = atca.json(*flags, "--data=test.npz", "--validation=validation.npz")
    alone = {row["label"]: row["mse"] for row in atca.json(*flags, "--data=validation.npz")["rows"]}
    assert record["split"]["validation_errors"] == pytest.approx(alone)
    assert record["savings"][0]["error"] == record["rows"][-1]["mse"]


def test_a_models_thresholds_are_swept_and_counted_over_every_pair(atca):
    suggested = {"threshold": 0.01, "thresholds": [0.1], "budgets": [1], "batches": [1, 4]}
    model = altered(atca, ROOT / "models/burgers.safetensors", "own.safetensors", suggested=suggested)
    u = np.stack([waves(4), np.roll(waves(4), 1, 1)], 1) * np.float32([1e-3, 1e-3, 1, 1])[:, None, None]
    u[2:, :, 100:140] += 0.5
    flags = [model, "--data", atca.save("in.npy", u), "--axes=stx", "--uniform=1"]
    rows = atca.json("bench", *flags, "--rounds=1")["rows"]
    assert [row["label"] for row in rows[:4]] == ["uniform K=1", "adaptive b=1", "threshold 0.1", "threshold 0.01"]
    steps = atca.run(model, u[:, 0])["steps"].mean((1, 2))
    assert steps.min() < 0.5 * steps.max()
    one, four = (row for row in rows if row["threshold"] == 0.01)
    assert one["budget"] == four["budget"] == pytest.approx(steps.mean())
    assert 4 * one["total_flops"] == pytest.approx(four["total_flops"], abs=4)
    assert (one["timed_batches"], four["timed_batches"]) == (4, 1)
    labels = [row["label"] for row in package.eval(atca.folder / model, pairs=2, threshold=0.5, device="cpu")["rows"]]
    assert labels[-2:] == ["uniform K=4", "threshold 0.5"]
    assert "must be 0 or more" in atca.refuses("bench", *flags, "--threshold=-1")


@pytest.mark.parametrize("rollout", [False, True])
def test_a_row_whose_work_depends_on_the_data_is_timed_over_the_frames_that_were_scored(atca, rollout):
    flags = ["--threshold=0.03", "--uniform=0", "--device=cuda", "--rounds=1", "--axes=stx"]

    def ms(*inputs, frames=1):
        data = atca.save("in.npy", np.repeat(np.stack(inputs)[:, None], frames + 1, 1))
        more = ["eval", "--rollout=2", "--report=page.html"] if frames > 1 else ["bench", "--batch=1"]
        return atca.json(*more, "burgers", "--data", data, *flags)["rows"][-1]["total_ms"]

    # Viscosity soon damps the ripples, and the work falls with them.
    x = np.linspace(-np.pi, np.pi, 256, endpoint=False)
    rough = np.sin(x) + 0.05 * np.sin(40 * x)
    other = atca.run("burgers", rough, "--threshold=0.03")["prediction"].ravel() if rollout else waves(1)[0]
    each = [ms(rough), ms(other)]
    assert each[0] != pytest.approx(each[1], rel=0.02)
    assert (ms(rough, frames=2) if rollout else ms(rough, other)) == pytest.approx(np.mean(each), rel=0.005)


@pytest.mark.full
@pytest.mark.parametrize("command", [["bench", "--batch=1"], ["eval", "--policy=learned"]], ids=lambda words: words[0])
def test_a_copy_of_an_adaptive_model_is_as_fast_as_the_model(atca, command):
    shutil.copy(TINY, atca.folder / "copy.safetensors")
    flags = [TINY, "--against=copy.safetensors", "--data", atca.save("in.npy", noise(1, 7, 1, 32)), "--axes=stcx"]
    (answer,) = atca.json(*command, *flags, "--budget=0.5", "--uniform=1,3", *ON_STANDIN)["answers"]
    assert (answer["verdict"], answer["speed_up"]) == ("no_faster", pytest.approx(1, rel=1e-3))


@pytest.mark.full
def test_a_speed_up_that_holds_is_claimed_with_its_interval(atca):
    class Scaled(nn.Module):
        def __init__(self, factor, layers):
            super().__init__()
            self.factor, self.idle = factor, nn.Sequential(*(nn.Conv1d(1, 1, 3, padding=1) for _ in range(layers)))

        def forward(self, x):
            return self.factor * x + 1e-6 * self.idle(x)

    for name, module in {"ours": Scaled(0.51, 1), "theirs": Scaled(0.6, 8)}.items():
        package.export(module, torch.rand(1, 1, 32), atca.folder / f"{name}.safetensors", dt=1.0)
    data = atca.save("in.npy", noise(8, 1, 1, 32) * np.float32([1, 0.5])[:, None, None])
    command = ["bench", "ours.safetensors", "--data", data, "--batch=1", *ON_STANDIN]
    record = atca.json(*command, "--against=theirs.safetensors")
    (answer,), (theirs, ours) = record["answers"], record["rows"]
    assert (answer["verdict"], answer["speed_up"]) == ("faster", pytest.approx(theirs["total_ms"] / ours["total_ms"]))
    assert answer["error_ratio"]["interval"] == pytest.approx([0.1, 0.1], rel=1e-3)
    said = atca(*command, "--against=theirs.safetensors").stdout.splitlines()[-1]
    assert said.startswith(f"At batch 1, the base alone is {answer['speed_up']:.2f}x (")

    # An export that found the engine ten times as slow as PyTorch takes the claim away, or at least qualifies it.
    slow = {"export": {"engine_ms": 20.0, "module_ms": 2.0}}
    rival = altered(atca, atca.folder / "theirs.safetensors", "slow.safetensors", recipe=slow)
    on_cpu = [*command[:-2], "--rounds=1", "--against", rival]
    assert atca.json(*on_cpu)["answers"][0]["rival_slowdown"] == 10
    assert "PyTorch ran it 10.0x" in atca(*on_cpu).stdout


@pytest.mark.full
@pytest.mark.parametrize("command", ["bench", "eval"])
def test_a_busy_core_withholds_the_verdict(atca, command):
    def on_one_core():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    data = atca.save("in.npy", noise(2, 2, 1, 32))
    words = [BINARY, command, TINY, "--against", TINY, "--data", data, "--rounds=5", "--device=cpu", "--json"]
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"], preexec_fn=on_one_core) as busy:
        try:
            done = subprocess.run(words, cwd=atca.folder, capture_output=True, text=True, preexec_fn=on_one_core)
        finally:
            busy.kill()
    assert "the machine is busy" in done.stderr
    for answer in json.loads(done.stdout)["answers"]:
        assert answer["doubt"] == "busy_machine" and answer["verdict"] not in ("faster", "no_faster")


def test_a_rollout_gives_the_drift_of_a_declared_sum_and_the_values_at_a_bound(atca):
    u = noise(2, 4, 2, 16)
    field = {"channels": [{"bounds": [-0.125, None]}, {}], "sums": [{"name": "charge", "weights": [0, -2]}]}
    model = altered(atca, atca.folder / save_model(atca, [16], 2), "own.safetensors", field=field, periodic=[True])
    command = ["eval", model, "--data", atca.save("in.npy", u)]
    (row,) = atca.json(*command)["rows"]
    charges = u[:, :, 1].astype(float)
    drift = np.abs(charges[:, 1:].sum(2) - charges[:, :1].sum(2)) / np.abs(charges[:, 1:]).sum(2)
    assert row["drifts"] == {"charge": pytest.approx(drift.max(), rel=1e-4)}
    assert row["at_bounds"] == 3 * (u[:, 0, 0] <= -0.125).sum() > 0
    assert "charge drift" in atca(*command).stdout


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv1d(1, 1, 3, padding=1)

    def forward(self, frame, mask):
        return frame + 0.1 * self.layer(frame) * mask


@pytest.mark.full
def test_a_module_is_also_timed_in_pytorch_and_the_faster_time_counts(atca, monkeypatch):
    monkeypatch.chdir(atca.folder)
    module, dt = nn.Conv1d(1, 1, 3, padding=1), modelfile.manifest_of(TINY)["dt"]
    flags = {"data": atca.save("in.npy", noise(2, 2, 1, 32)), "batch": 2, "rounds": 1, "device": "cpu"}
    for peer_ms, fastest in [(1e-6, "Conv1d, in PyTorch"), (1e6, "Conv1d")]:
        monkeypatch.setattr("atca.measuring.runtimes.Runtime.time", lambda _, call, ms=peer_ms: call().shape[0] * ms)
        record = package.bench(TINY, against=module, **flags)
        in_engine, in_pytorch = (row for row in record["rows"] if row["rival"])
        assert (in_pytorch["total_ms"], in_pytorch["pooled_error"]) == (2 * peer_ms, in_engine["pooled_error"])
        assert record["answers"][0]["baseline"] == fastest
    monkeypatch.undo()

    monkeypatch.chdir(atca.folder)
    masked, u = Masked(), noise(2, 2, 2, 32)
    u[:, :, 1] = u[:, :1, 1]
    with pytest.raises(ValueError, match="first give it to atca"):
        package.bench(TINY, against=masked, **flags)
    package.export(masked, (torch.rand(1, 1, 32), torch.rand(1, 1, 32)), "masked.safetensors", dt=dt, static=1)
    rows = package.eval(TINY, against=masked, data=atca.save("in.npy", u), rounds=1, device="cpu")["rows"]
    assert rows[-1]["label"] == "masked, base, in PyTorch" and rows[-1]["total_ms"] > 0
    nn.init.zeros_(masked.layer.weight)
    with pytest.raises(ValueError, match="again after it has changed"):
        package.bench(TINY, against=masked, **flags)


def test_an_export_records_both_times_and_warns_if_the_engine_is_the_slower(tmp_path, monkeypatch):
    times = iter([30.0, 10.0])
    monkeypatch.setattr("atca.exporting.rivalry._cpu_ms", lambda call, _: (call(), next(times))[1])
    with pytest.warns(UserWarning, match="30 ms in the engine and 10 ms in PyTorch"):
        package.export(nn.Conv1d(1, 1, 3), torch.rand(1, 1, 32), tmp_path / "slow.safetensors")
    recorded = modelfile.manifest_of(tmp_path / "slow.safetensors")["recipe"]
    assert recorded == {"export": {"engine_ms": 30.0, "module_ms": 10.0}}


@pytest.mark.parametrize("command", [["bench"], ["eval"], ["eval", "--rollout=2"]], ids=str)
def test_a_grid_past_the_limit_is_refused_before_its_frames_are_read(atca, command):
    # Every value is missing, so reading a frame would give another error.
    with h5py.File(atca.folder / "big.h5", "w") as file:
        file.create_dataset("solution", (2, 3, 4, 8200, 8200), "f4", chunks=(1, 1, 1, 256, 256), fillvalue=np.nan)
        file["dt"] = 2.0
    assert "to 67108864 cells" in atca.refuses(*command, "euler", "--data=big.h5")
