"""The losses of a local model. Each network trains dense, on crops that are drawn where it will run.

Exact stages give a patch the same result whatever its neighbours take, so no allocation is in the loop. Squared errors
are summed over all crops before they are set against the change, which keeps a faint trajectory from counting for more
than its size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor, nn

from atca.distributed import ranks
from atca.exporting.modelfile import StoredNetwork
from atca.nn import FeatureEstimator, Network
from atca.nn.coarse import CoarseBase, Corrector
from atca.nn.layers import on_windows, wrapping
from atca.nn.ops import per_channel
from atca.nn.patches import PatchGrid
from atca.nn.pipeline import Refinement
from atca.train import calibration, losses, stability
from atca.train.batches import Batches, Symmetries
from atca.train.crop_bank import Crops
from atca.train.ghosts import Ghosts
from atca.train.optimiser import Loss
from atca.train.pairs import Pairs, ranges
from atca.train.recipe import Recipe, Schedule, Source

# A base that has stages after it minimises this power of each patch's squared error, so it ignores the fronts.
_ROBUST_POWER = 0.25
# It gains nothing from a patch's error below this share of the typical change.
_GOOD_ENOUGH = 1e-3
# It also learns to show its own error in its features, which counts so much, down to this share of the typical change.
_SELF_KNOWLEDGE = 0.2
_UNNOTICED = 5e-3
# In a rollout, later stages will mend any error of the base that passes this share of the increment's size.
_MENDED = 0.05
# A stage gives a crop its full weight once the error before it passes this share of that on a typical drawn crop.
_WORTH_A_STEP = 0.25
# Errors far under this share of what the best network leaves are never refined, so a forecast need not tell them apart.
_NEGLIGIBLE = 0.1
# A rollout's error builds up, and little of it can be taken back, so its square is divided by this power of its age.
_AGE_POWER = 1.0
_MAX_LOGARITHM = 40
_CHUNK_CELLS = {"cpu": 1 << 16, "cuda": 1 << 22}


class CropSplit(Protocol):
    @property
    def crops(self) -> Crops: ...

    @property
    def held_out_pieces(self) -> Sequence[Pairs]:
        """A few whole fields, from data that no crop was cut from."""

    @property
    def ghosts(self) -> Ghosts | None: ...


@dataclass(frozen=True)
class _Draw:
    """How one network meets the bank. Each tensor has a value for each crop."""

    chances: Tensor
    weights: Tensor
    """The mean over a batch of these times the squared errors estimates the squared pooled error."""


class OnCrops:
    """Part of each batch is a rollout: it walks through its crops' frames, and starts from the last prediction."""

    def __init__(self, recipe: Recipe, data: CropSplit, kept: StoredNetwork | None = None) -> None:
        assert recipe.crop_bank is not None
        self.recipe = recipe
        self.data = data
        self.pipeline = recipe.pipeline(kept)
        self._suggested: Source = {}
        self._vector = recipe.crop_bank.vector
        self._patch_errors_by_depth: dict[int, Tensor] = {}

    @property
    def learned_stages(self) -> list[Network]:
        stages = self.pipeline.refinement.stages if self.pipeline.refinement else []
        return [stage for stage in stages if isinstance(stage, Network) and isinstance(stage.body, nn.Module)]

    @property
    def networks(self) -> list[CoarseBase | Corrector]:
        """The base, and then the body of each learned stage."""
        bodies = [self.pipeline.base, *(stage.body for stage in self.learned_stages)]
        return [body for body in bodies if isinstance(body, CoarseBase | Corrector)]

    def network_loss(self, depth: int, schedule: Schedule) -> Loss:
        """The loss of the network that gives the result after `depth` steps."""
        problem = self.recipe.problem
        draw = self._draw(depth)
        batches = Batches(self._bank, draw.chances, schedule, problem.history, self.recipe.rollouts)
        symmetries = Symmetries(self._bank, self._vector)
        sides = self._bank.frames.shape[3:]
        # How far each rollout's input lies from the truth. A margin has no error, as if the rest of the field had none.
        errors = self._bank.frames.new_zeros(
            int(batches.is_rolled.sum()), problem.history, problem.frame_channels, *sides
        )
        mended = _MENDED * per_channel(errors.new_tensor(self.recipe.scaling.increment), errors[:, 0])
        mean_change = (self._bank.areas * self._changes).sum() / self._bank.areas.sum() / math.prod(sides)
        unnoticed = _UNNOTICED**2 * mean_change * math.prod(self.recipe.patching.patch if self.recipe.patching else [])

        def loss(step: Tensor) -> Tensor:
            rows, times, turns = batches.at(step)
            crops = symmetries.applied(batches.crops(rows, times), (turns * len(symmetries)).long())
            errors.mul_(step % batches.pairs > 0)
            crops.frames[: len(errors), :-1, : problem.frame_channels] += errors
            inputs = self._predicted(crops, depth)
            prediction = inputs["u0"]

            newest = ((prediction.detach() - problem.pair_of(crops.frames)[1]) * crops.inside)[: len(errors)]
            newest = newest.clamp(-mended, mended) if self._is_robust(depth) else newest
            errors.copy_(torch.cat([errors[:, 1:], newest.unsqueeze(1)], 1))

            weights = draw.weights[rows] / (1 + batches.ages(step)) ** _AGE_POWER
            squares = self._squares(crops, prediction)
            weighted = squares * per_channel(weights.unsqueeze(1), prediction)
            if not self._is_robust(depth):
                return 100 * weighted.flatten(1).sum(1).mean().sqrt()
            error = self._robust_error(crops, weighted)
            forecast = self._forecast(crops, inputs)[:, 0] + unnoticed
            surprise = (forecast / (self._on_patches(squares.detach()) + unnoticed)).log().square().mean()
            return error + _SELF_KNOWLEDGE * error.detach() * surprise

        return loss

    def forecast_loss(self, schedule: Schedule) -> Loss:
        batches = Batches(self._bank, torch.ones_like(self._bank.areas), schedule, self.recipe.problem.history)
        targets = self._forecast_targets()
        negligible = self._negligible()

        def loss(step: Tensor) -> Tensor:
            rows, times, _ = batches.at(step)
            crops = batches.crops(rows, times)
            with torch.no_grad():
                inputs = self._predicted(crops, 0)
            return losses.deviance(self._forecast(crops, inputs) + negligible, targets[rows, times] + negligible)

        return loss

    def disturbances(self, depth: int) -> list[stability.Disturbance]:
        """They evolve by the network that gives the result after `depth` steps.

        One lies between the data's own sides. A model that knows its vector may be given walls and open sides too.
        """
        problem = self.recipe.problem
        states = stability.States.of_still_crops(self._bank, self._changes_by_pair)
        cases = [(self.data.ghosts, states)]
        if self._vector:
            axes = {channel: axis for axis, channel in enumerate(self._vector)}
            vector_axes = [axes.get(channel) for channel in range(self._bank.frames.shape[2])]
            for rule, own in [("wall", states.at_rest(self._vector)), ("open", states)]:
                cases.append((Ghosts([[rule, rule]] * len(problem.grid), problem, vector_axes), own))
        sizes = torch.tensor(self.recipe.scaling.error_sizes, device=ranks.device())
        level = self.networks[depth].level
        return [
            stability.Disturbance(partial(self._on_a_whole_field, depth, ghosts), level, problem, own, sizes)
            for ghosts, own in cases
        ]

    def stability_loss(self, depth: int, schedule: Schedule) -> Loss:
        error = self.network_loss(depth, schedule)
        penalty = stability.penalty(self.disturbances(depth))
        return lambda step: error(step) + penalty(step)

    def calibrate(self) -> None:
        """Finds the forecast's margin and the efforts to suggest, on the held-out fields."""
        found = calibration.measure(self.pipeline, self.data.held_out_pieces, self._channel_weights, self.data.ghosts)
        self._refinement.margin = found.margin()
        self._suggested = found.suggested()

    def manifest_keys(self) -> Source:
        """What a model file says of its training, besides the recipe."""
        keys = {"local": True, "input_ranges": self.recipe.problem.for_input(ranges(self._bank.frames.flatten(0, 1)))}
        channels = range(self.recipe.problem.frame_channels)
        sums = [
            {"name": name, "weights": [float(channel == summed) for channel in channels]}
            for name, summed in self.recipe.sums.items()
        ]
        keys |= {"field": {"sums": sums}} if sums else {}
        given = self.recipe.suggested or {}
        # A threshold would take the place of a budget that the recipe names as the default.
        chosen = {key: value for key, value in self._suggested.items() if key != "threshold" or "budget" not in given}
        return keys | ({"suggested": chosen | given} if chosen or given else {})

    @property
    def _refinement(self) -> Refinement:
        assert self.pipeline.refinement is not None
        return self.pipeline.refinement

    @cached_property
    def _bank(self) -> Crops:
        return self.data.crops.to(ranks.device())

    @property
    def _pairs(self) -> int:
        return self._bank.frames.shape[1] - self.recipe.problem.history

    @cached_property
    def _channel_weights(self) -> Tensor:
        return torch.tensor(self.recipe.scaling.error_weights, device=ranks.device())

    def _predicted(self, crops: Crops, depth: int) -> dict[str, Tensor]:
        """The inputs of the refinement, with the dense result after `depth` steps as `u0`.

        Only the network of that depth is tracked, and only those that it reads run.
        """
        before, _ = self.recipe.problem.pair_of(crops.frames)
        params = crops.params if self.recipe.problem.parameters else None
        with on_windows(self.pipeline), torch.autocast(ranks.device().type, torch.bfloat16, self.recipe.bf16):
            if depth == 0:
                return self.pipeline(before, params)
            stage = self.learned_stages[depth - 1]
            with torch.no_grad():
                reads_earlier = "u0" in stage.reads
                inputs = self._predicted(crops, depth - 1) if reads_earlier else {}
            inputs |= self.pipeline.base_inputs(before, params)
            return inputs | {"u0": stage(inputs)}

    def _on_a_whole_field(self, depth: int, ghosts: Ghosts | None, before: Tensor, params: Tensor) -> Tensor:
        """The dense result after `depth` steps, with every network tracked. Without `ghosts`, all axes wrap."""
        assert self.recipe.crop_bank is not None
        level = self.networks[0].level
        cells = level * math.ceil(self.recipe.crop_bank.margin / level)
        extended = before if ghosts is None else ghosts.around_input(before, cells)
        inputs = self.pipeline.base_inputs(extended, params if self.recipe.problem.parameters else None)
        with wrapping(self.pipeline, True):
            result = self._tracked(inputs, depth)
        for axis, side in enumerate(before.shape[2:], start=2):
            result = result.narrow(axis, (result.shape[axis] - side) // 2, side)
        return result

    def _tracked(self, inputs: dict[str, Tensor], depth: int) -> Tensor:
        if depth == 0:
            return self.pipeline.base(**inputs)
        stage = self.learned_stages[depth - 1]
        return stage(inputs | {"u0": self._tracked(inputs, depth - 1)} if "u0" in stage.reads else inputs)

    def _forecast(self, crops: Crops, inputs: dict[str, Tensor]) -> Tensor:
        """The squared errors that the estimator expects, as `[crop, depth, *patches]`."""
        estimator = self._refinement.estimator
        assert isinstance(estimator, FeatureEstimator)
        cells = PatchGrid(crops.inside.shape[2:], estimator.coarse_cell, self.recipe.problem.periodic)
        patches = PatchGrid(cells.counts, estimator.coarse_patch, cells.periodic)
        # A cut looks like a front, so only the scored cells speak for a patch.
        scored = cells.sums(crops.inside * 1.0) / math.prod(estimator.coarse_cell)
        with on_windows(estimator):
            logarithms = estimator.cell_logarithms(inputs["a"], inputs["features"], inputs.get("params"))
        # Nothing holds the other cells' values down, and an infinite one would spoil the sum even with no weight.
        squares = (logarithms * (scored > 0)).clamp(max=_MAX_LOGARITHM).exp()
        return patches.sums(squares * scored) * estimator.typical_error**2

    def _squares(self, crops: Crops, field: Tensor) -> Tensor:
        """The squared error of a field on each scored cell."""
        _, truth = self.recipe.problem.pair_of(crops.frames)
        return ((field - truth) * per_channel(self._channel_weights, truth)).square().sum(1, True) * crops.inside

    @torch.no_grad()
    def _over_bank(self, function: Callable[[Crops], Tensor]) -> Tensor:
        """Applies a function to every pair, and returns `[crop, pair, ...]`."""
        crops_at_once = max(1, _CHUNK_CELLS[ranks.device().type] // self._bank.inside[0].numel())
        pairs = torch.arange(len(self._bank) * self._pairs, device=ranks.device())
        results = [
            function(self._bank.pairs(chunk // self._pairs, chunk % self._pairs, self.recipe.problem.history))
            for chunk in pairs.split(crops_at_once)
        ]
        return torch.cat(results).unflatten(0, (-1, self._pairs))

    @property
    def _changes(self) -> Tensor:
        """The mean squared change on each crop."""
        return self._changes_by_pair.mean(1)

    @cached_property
    def _changes_by_pair(self) -> Tensor:
        def change(crops: Crops) -> Tensor:
            before, _ = self.recipe.problem.pair_of(crops.frames)
            return self._squares(crops, before[:, self.recipe.problem.newest]).flatten(1).sum(1)

        return self._over_bank(change)

    def _patch_errors(self, depth: int) -> Tensor:
        """The squared errors that a trained network leaves, as `[crop, pair, *patches]`."""

        def errors(crops: Crops) -> Tensor:
            return self._on_patches(self._squares(crops, self._predicted(crops, depth)["u0"]))

        if depth not in self._patch_errors_by_depth:
            self._patch_errors_by_depth[depth] = self._over_bank(errors)
        return self._patch_errors_by_depth[depth]

    def _on_patches(self, values: Tensor) -> Tensor:
        return self._refinement.patches(values).sums(values)[:, 0]

    def _forecast_targets(self) -> Tensor:
        """`[crop, pair, depth, *patches]`. A kept network has given the bank its frames, so it leaves no error."""
        errors = [self._patch_errors(depth) for depth in range(1 + len(self.learned_stages))]
        kept = [torch.zeros_like(errors[0])] * (self._refinement.max_depth - len(self.learned_stages))
        return torch.stack(errors + kept, 2)

    def _negligible(self) -> float:
        """A squared error on a patch."""
        best = self._patch_errors(len(self.learned_stages)).flatten(1).mean(1)
        return _NEGLIGIBLE**2 * float((best * self._bank.areas).sum() / self._bank.areas.sum())

    def _is_robust(self, depth: int) -> bool:
        return depth == 0 and self.pipeline.refinement is not None

    def _draw(self, depth: int) -> _Draw:
        """A base is drawn evenly over the field, and a stage by the error that it finds there.

        A network that runs everywhere is drawn by the field's change, and its weights undo that bias.
        """
        areas = self._bank.areas
        if self._is_robust(depth):
            chances = areas
            weights = torch.ones_like(areas)
        elif depth == 0 or self.recipe.specialist:
            changes = self._changes.sqrt()
            sizes = changes + (areas * changes).sum() / areas.sum()
            chances = areas * sizes
            weights = 1 / sizes
        else:
            errors = self._patch_errors(depth - 1).flatten(1).mean(1).sqrt()
            chances = areas * errors
            weights = 1 / errors.clamp(min=_WORTH_A_STEP * float((chances * errors).sum() / chances.sum()))
        mean_change = (chances * weights * self._changes).sum() / chances.sum()
        return _Draw(chances, weights / mean_change)

    def _robust_error(self, crops: Crops, squares: Tensor) -> Tensor:
        scored = self._on_patches(crops.inside * 1.0)
        relative = self._on_patches(squares) / scored.clamp(min=1) * scored.sum() / len(crops)
        powers = (relative + _GOOD_ENOUGH**2) ** _ROBUST_POWER
        return 100 * ((powers * scored).sum() / scored.sum()) ** (0.5 / _ROBUST_POWER)
