"""A folder of data, checkpoints and the models that are made from them."""

from dataclasses import dataclass
from pathlib import Path

from atca import modelfile, ranks
from atca.train.data import DataSet
from atca.train.local import LocalTraining
from atca.train.pairs import ranges
from atca.train.recipe import Recipe
from atca.train.stages import Training


@dataclass(frozen=True)
class RunDirectory:
    folder: Path

    def data(self, recipe: Recipe) -> DataSet:
        self.folder.mkdir(parents=True, exist_ok=True)
        return DataSet(recipe, self.folder)

    def training(self, recipe: Recipe) -> Training:
        return Training(recipe, self.data(recipe), self.folder)

    def model(self, recipe: Recipe) -> Path:
        """The recipe's model file, which is trained unless the folder has it."""
        path = self.folder / f"{recipe.name}.safetensors"
        # A user's data may have changed under the same name. If it has not, every stage has its checkpoint.
        if recipe.data.file or not path.exists() or modelfile.manifest_of(path)["recipe"] != recipe.source:
            data = self.data(recipe)
            if recipe.crop_bank:
                pipeline, inputs = LocalTraining(recipe, data.crops, self.folder).run(), data.crops.frames.flatten(0, 1)
            else:
                pipeline, inputs = Training(recipe, data, self.folder).run(), data.training.before
            extremes = recipe.problem.for_input(ranges(inputs)) if recipe.crop_bank else ranges(inputs)
            any_grid = bool(recipe.crop_bank) or recipe.base.get("kind") == "upt"
            floors = recipe.source.get("gas_floors")
            keys = {"local": any_grid, "suggested": recipe.suggested, "input_ranges": extremes, "gas_floors": floors}
            given = {key: value for key, value in keys.items() if value}
            ranks.on_first(
                lambda: modelfile.save(pipeline, path, recipe.name, recipe.description, recipe.source, **given)
            )
        return path
