"""A local model takes its boundaries at run time, and keeps its bounds and its conserved sums."""

import numpy as np
import pytest
import torch

import atca as package
from atca.exporting import modelfile
from harness import CPU, CUDA_F16, CUDA_F32, REFERENCE, assert_agrees
from stage_models import (
    CHANNELS,
    conserving_model,
    dense_results,
    drift,
    on_patches,
    random_model,
    step_profile,
)


def mirrored(field, components):
    """The field and its mirror images along every axis. `components` has the channel that points along each."""
    for axis, channel in enumerate(components, 2):
        image = np.flip(field, axis).copy()
        if channel is not None:
            image[:, channel] *= -1
        field = np.concatenate([field, image], axis)
    return field


def first_copy(field, grid):
    return field[(..., *map(slice, grid))]


@pytest.mark.parametrize("backend", [CPU, CUDA_F32], ids=str)
@pytest.mark.parametrize(("model", "grid"), [("euler", [24, 32]), ("euler-3d", [8, 8, 8])])
def test_a_walled_gas_is_the_periodic_one_on_its_mirror_images(atca, backend, model, grid):
    if backend == CUDA_F32 and len(grid) == 3:
        pytest.skip("the stand-in would take minutes, and the random graphs cover three axes")
    # The sums are restored over the whole field, and the mirror images of a network do not err alike.
    manifest = modelfile.manifest_of(model) | {"field": None}
    path = atca.folder / "no-sums.safetensors"
    modelfile.write(manifest, modelfile.weights_of(model), path)
    engine = package.Engine(path, "cpu")
    random = np.random.default_rng(0)
    gas = random.normal(0, 0.03, [1, len(grid) + 2, *grid]).astype(np.float32)
    gas[:, 0] += 1
    gas[:, -1] += 2.5
    shape = engine.predict(gas).steps.shape
    depths = random.integers(0, engine.max_depth + 1, shape)
    all_depths = mirrored(depths[:, None], [None] * len(grid))[:, 0]
    expected = engine.predict(mirrored(gas, range(1, len(grid) + 1)), depths=all_depths).prediction
    flags = ["--boundaries=wall", "--depths", atca.save("depths.npy", depths), *backend.flags]
    found = atca.run(path, gas, *flags)["prediction"][:, 0]
    assert_agrees(found - gas, first_copy(expected, grid) - gas, 10 * backend.tolerance)
    assert_agrees(found, first_copy(expected, grid), backend.tolerance)


@pytest.mark.parametrize(
    ("grid", "patch"), [([21], [4]), ([12, 15], [4, 4]), pytest.param([4, 3, 6], [2, 4, 2], marks=pytest.mark.full)]
)
def test_exact_stages_see_the_ghost_cells_of_each_rule(atca, grid, patch):
    axes = len(grid)
    channels = [{"axis": axes - 1}, {}]
    trained = [2 * side for side in patch]
    networks = random_model(atca.folder / "m.safetensors", axes, trained, patch, 2, field={"channels": channels})
    a = torch.randn(1, CHANNELS, *grid)
    depths = torch.randint(0, 3, [1, *(-(-cells // side) for cells, side in zip(grid, patch, strict=True))])
    rules = [["periodic", "periodic"], ["open", "0.5:-2"], ["wall", "wall"]][-axes:]

    width = 24
    larger = a.numpy()
    for axis, sides in enumerate(rules, 2):

        def padded(field, rule, axis=axis):
            widths = [(width, width) if own == axis else (0, 0) for own in range(field.ndim)]
            result = np.pad(field, widths, {"periodic": "wrap", "wall": "symmetric"}.get(rule, "edge"))
            if rule == "wall":
                result[:, 0] *= 1 - 2 * ((np.arange(result.shape[-1]) - width) // field.shape[-1] % 2)
            if ":" in rule:
                result[:, 0], result[:, 1] = 0.5, -2
            return result

        cells = larger.shape[axis]
        low, high = (padded(larger, rule) for rule in sides)
        # The far side also makes the axis even.
        ends = [
            low.take(range(width), axis),
            larger,
            high.take(range(width + cells, 2 * width + cells - cells % 2), axis),
        ]
        larger = np.concatenate(ends, axis)
    own = (..., *(slice(width, width + cells) for cells in grid))
    expected = on_patches([result[own] for result in dense_results(networks, torch.tensor(larger))], depths, patch)
    flags = ["--boundaries", ",".join("/".join(sides) for sides in rules), "--depths", atca.save("depths.npy", depths)]
    for backend in CPU, CUDA_F32, CUDA_F16:
        found = atca.run("m.safetensors", a, *flags, *backend.flags)["prediction"][:, 0]
        assert_agrees(found, expected, backend.tolerance)


def test_a_gas_at_rest_changes_at_a_wall_as_it_does_inside():
    rest = np.broadcast_to(np.float32([1, 0, 0, 2.5])[:, None, None], [1, 4, 32, 40])
    engine = package.Engine("euler", "cpu")
    for depth in range(3):
        walled, periodic = (engine.predict(rest, uniform=depth, boundaries=rule) for rule in ["wall", None])
        assert_agrees(walled.prediction, periodic.prediction, CPU.tolerance)


def test_a_budget_is_spent_on_the_fields_own_patches_of_any_grid():
    gas = np.random.default_rng(0).normal(np.float32([1, 0, 0, 2.5])[:, None, None], 0.03, [2, 4, 35, 48])
    inflow = {"values": [1, 0.1, 0, 2.5]}
    result = package.Engine("euler", "cpu").rollout(gas, 2, budget=0.5, boundaries=[(inflow, "open"), "wall"])
    assert result.prediction.shape == (2, 2, 4, 35, 48)
    assert (result.steps.sum((2, 3)) == 15).all()


@pytest.mark.parametrize(
    ("model", "rules", "cause"),
    [
        ("euler", "slippery", "`slippery` is no boundary rule"),
        ("euler", "1:0", "or 4 value(s)"),
        ("euler", "wall/periodic", "must be on both"),
        ("euler", "wall,wall,wall", "one for each of 2 axes"),
        ("burgers", "wall", "keeps its own padding"),
    ],
)
def test_rules_that_cannot_apply_are_refused(atca, model, rules, cause):
    assert cause in atca.refuses("inspect", model, "--boundaries", rules)


@pytest.mark.parametrize("effort", [{"uniform": 0}, {"uniform": 1}, {"budget": 0.2}, {"threshold": 1e-3}], ids=str)
def test_declared_sums_and_bounds_hold_over_200_frames(atca, effort):
    sums = [[1, 0], [2, 3]]
    engine = package.Engine(conserving_model(atca, sums), "cpu", regardless=True)
    x = step_profile()
    frames = engine.rollout(x, 200, boundaries="periodic", **effort).prediction
    assert frames[:, :, 0].min() == 0 and frames[:, :, 0].max() <= 1
    assert max(drift(frames, x, weights) for weights in sums) < 1e-5


def test_a_sum_is_kept_only_where_the_boundaries_conserve_it(atca):
    engine = package.Engine(conserving_model(atca, [[1, 0], [0, 1]]), "cpu")
    x = step_profile()

    def kept(boundaries):
        frames = engine.rollout(x, 3, uniform=1, boundaries=boundaries).prediction
        return [drift(frames, x, weights) < 1e-6 for weights in np.eye(2)]

    # The second channel points along the first axis.
    assert kept(None) == [True, False]
    assert kept(["periodic", "wall"]) == [True, True]
    assert kept(["periodic", ("wall", "open")]) == [False, False]


@pytest.mark.parametrize("backend", [REFERENCE, CPU, CUDA_F32], ids=str)
def test_a_defect_goes_to_the_refined_cells_in_proportion_to_their_room(atca, backend):
    x = np.random.default_rng(0).uniform(0.2, 0.8, [1, CHANNELS, 32, 40]).astype(np.float32)
    depths = np.zeros([1, 4, 5])
    depths[0, 1:3, 2] = 1
    flags = ["--depths", atca.save("depths.npy", depths)]
    torch.manual_seed(0)
    free = atca.run(conserving_model(atca, []), x, *flags)["prediction"][0, 0, 0].astype(np.float64)
    torch.manual_seed(0)
    kept = atca.run(conserving_model(atca, [[1, 0]]), x, *flags, *backend.flags)["prediction"][0, 0, 0]
    defect = x[0, 0].sum(dtype=np.float64) - free.sum()
    room = np.kron(depths[0], np.ones([8, 8])) * (1 - free if defect > 0 else free)
    assert abs(defect) > 0.05
    assert_agrees(kept - free, defect * room / room.sum(), 1e-3)
