"""Prints the most memory that PyTorch holds while it trains each recipe's base on a CPU, leaving out the data set."""

import argparse
import tempfile
from itertools import accumulate
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from atca.train.on_fields import OnFields
from atca.train.recipe import Recipe, load
from atca.train.run_directory import RunDirectory

# The optimiser's state exists from the second iteration on, and a recurrent model draws a new depth for each.
ITERATIONS = 12


def peak_bytes(recipe: Recipe) -> int:
    brief = recipe.varied({"data": {"samples": 2}, "schedules": {"base": {"steps": ITERATIONS}}})
    with tempfile.TemporaryDirectory() as folder:
        training = RunDirectory(Path(folder)).training(brief)
        assert isinstance(training.course, OnFields)
        _ = training.course.data.training  # The data is read before the profile starts.
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
            pipeline = training.run()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return sum(weight.nbytes for weight in pipeline.parameters()) + max(accumulate(changes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", type=Path, nargs="+")
    for recipe in map(load, parser.parse_args().recipes):
        print(f"{recipe.name}: {peak_bytes(recipe) / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
