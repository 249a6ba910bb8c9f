"""A folder of data, checkpoints and the models that are made from them."""

from dataclasses import dataclass
from pathlib import Path

import torch

from atca import modelfile
from atca.train.data import DataSet
from atca.train.recipe import Recipe
from atca.train.stages import Training


@dataclass(frozen=True)
class Workshop:
    folder: Path
    engine: str
    """The `atca` binary, which makes the data."""

    def data(self, recipe: Recipe) -> DataSet:
        self.folder.mkdir(parents=True, exist_ok=True)
        return DataSet(recipe, self.engine, self.folder)

    def training(self, recipe: Recipe) -> Training:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return Training(recipe, self.data(recipe), self.folder, device)

    def model(self, recipe: Recipe) -> Path:
        """The recipe's model file, which is trained unless the folder has it."""
        path = self.folder / f"{recipe.name}.safetensors"
        # A user's data may have changed under the same name. If it has not, every stage has its checkpoint.
        if recipe.data.file or not path.exists() or modelfile.manifest_of(path)["recipe"] != recipe.source:
            modelfile.save(self.training(recipe).run(), path, recipe.name, recipe.description, recipe.source)
        return path
