"""`python -m atca.shipping MODEL...` stores trained models in a checkout's `models` folder, as the library embeds them.

A specialist, whose name ends in `-k` and its depth, is stored without the base that it shares with its general model.
A local one keeps its own, since a base that trains on crops depends on the stages after it.
"""

import argparse
import re
from pathlib import Path

from atca.exporting import modelfile


def ship(path: Path, folder: Path) -> None:
    manifest = modelfile.manifest_of(path)
    weights = modelfile.weights_of(path)
    specialist = re.fullmatch(r"(.+)-k\d+", manifest["name"])
    if specialist and not manifest.get("local"):
        general = modelfile.weights_of(folder / f"{specialist[1]}.safetensors")
        for name in [name for name in weights if name.startswith("base.")]:
            if name not in general or not weights.pop(name).equal(general[name]):
                raise ValueError(f"{path} does not have the base of {specialist[1]}: `{name}` differs")
        folder /= "specialists"
    folder.mkdir(exist_ok=True)
    modelfile.write(manifest, weights, folder / f"{manifest['name']}.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m atca.shipping", description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--folder", type=Path, default=Path("models"))
    arguments = parser.parse_args()
    for path in arguments.models:
        ship(path, arguments.folder)


if __name__ == "__main__":
    main()
