"""Trains every model of the studies, measures them in the engine, and rewrites the tables of their page."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from atca.results.departures import DEPARTURE_TABLES
from atca.results.depth_tables import DEPTH_TABLES
from atca.results.measure import Bench
from atca.results.study import AnyStudy, load_studies
from atca.results.table import Table
from atca.results.tables import TABLES
from atca.train.run_directory import RunDirectory

ALL_TABLES = TABLES | DEPTH_TABLES | DEPARTURE_TABLES


def _markdown(table: Table, bench: Bench, studies: list[AnyStudy]) -> str:
    lines = [f"| equation | {table.header} |", "|---" * (table.header.count("|") + 2) + "|"]
    for study in (study for study in studies if isinstance(study, table.kind)):
        for index, cells in enumerate(table.lines(bench, study)):
            texts = (cell.replace("|", r"\|") for cell in ["" if index else study.main.name, *cells])
            lines.append(f"| {' | '.join(texts)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m atca.results", description=__doc__)
    parser.add_argument("--studies", type=Path, default=Path("python/recipes/studies.toml"))
    parser.add_argument("--page", type=Path, default=Path("docs/papers.md"), help="its marked tables are replaced")
    parser.add_argument("--work", type=Path, default=Path("runs"), help="the folder for data, checkpoints and models")
    parser.add_argument("--engine", default="atca", help="the atca binary")
    parser.add_argument("--prepare", metavar="NAME", help="only train one study and find its errors; time nothing")
    args = parser.parse_args()
    try:
        bench = Bench(RunDirectory(args.work), args.engine)
        page = args.page.read_text(encoding="utf-8")
        studies = [study for study in load_studies(args.studies) if args.prepare in (None, study.main.name)]
        if not studies:
            raise ValueError(f"{args.studies} has no study named {args.prepare}")
        for recipe in (recipe for study in studies for recipe in study.recipes()):
            print(bench.directory.model(recipe), flush=True)
        tables = {
            name: _markdown(one, bench, studies) for name, one in ALL_TABLES.items() if not (args.prepare and one.timed)
        }
        if args.prepare:
            print(*tables.values(), sep="\n\n")
            return
        marked = re.compile(r"^(<!-- table: (.+) -->\n)(\|.*\n)*", re.MULTILINE)
        draft = args.page.with_suffix(".draft")
        draft.write_text(marked.sub(lambda found: f"{found[1]}{tables[found[2]]}\n", page), encoding="utf-8")
        draft.replace(args.page)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
