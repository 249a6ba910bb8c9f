"""A folder of data, checkpoints and the models that are made from them."""

from dataclasses import dataclass
from pathlib import Path

from atca.distributed import ranks
from atca.exporting import modelfile
from atca.train.data import DataSet
from atca.train.on_crops import OnCrops
from atca.train.on_fields import OnFields
from atca.train.recipe import Recipe
from atca.train.training import Training


@dataclass(frozen=True)
class RunDirectory:
    folder: Path

    def data(self, recipe: Recipe) -> DataSet:
        self.folder.mkdir(parents=True, exist_ok=True)
        return DataSet(recipe, self.folder)

    def training(self, recipe: Recipe) -> Training:
        data = self.data(recipe)
        return Training(OnCrops(recipe, data) if recipe.crop_bank else OnFields(recipe, data), self.folder)

    def model(self, recipe: Recipe) -> Path:
        """The recipe's model file, which is trained unless the folder has it."""
        path = self.folder / f"{recipe.name}.safetensors"
        # A user's data may have changed under the same name. If it has not, every phase has its checkpoint.
        if recipe.data.file or not path.exists() or modelfile.manifest_of(path)["recipe"] != recipe.source:
            training = self.training(recipe)
            pipeline = training.run()
            keys = training.course.manifest_keys()
            ranks.on_first(
                lambda: modelfile.save(pipeline, path, recipe.name, recipe.description, recipe.source, **keys)
            )
        return path
