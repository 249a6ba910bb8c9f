"""Turns gpu-check.json into the GPU tables of the manual."""

import argparse
import html
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_START = "<!-- gpu-check: start -->"
_END = "<!-- gpu-check: end -->"
_BENCH_COLUMNS = {
    "label": "Row",
    "model": "Model",
    "batch": "Batch",
    "halo": "Halo",
    "precision": "Precision",
    "error": "Error",
    "refine_ms": "Refinement, ms",
    "total_ms": "Total, ms",
    "refine_spread": "Spread",
    "share_of_peak": "Share of peak",
    "realised_share": "R",
}


def _cell(value: object) -> str:
    text = "" if value is None else f"{value:.3g}" if isinstance(value, float) else " ".join(str(value).split())
    return re.sub(r"([\\|*_`\[\]])", r"\\\1", html.escape(text, quote=False))


def _table(rows: Sequence[Row]) -> str:
    """A column that no row fills is left out."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    names = [name for name in names if any(row.get(name) is not None for row in rows)]
    lines = [map(_cell, names), ["---"] * len(names), *([_cell(row.get(name)) for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _checks(records: Sequence[Row]) -> list[Row]:
    """A line for each command that checks, and for each other one that did not pass."""
    rows = []
    for record in records:
        result = record["result"] or {}
        if "checks" in result or record["outcome"] != "passed":
            counts = {"Checks passed": result.get("passed"), "Checks failed": result.get("failed")}
            rows.append({"Command": record["command"], "Outcome": record["outcome"]} | counts)
    return rows


def _figures(record: Row) -> list[Row]:
    """A command that did not pass has no figures to report."""
    if record["outcome"] != "passed":
        return []
    if record["stage"] == "bench":
        return [{title: row[key] for key, title in _BENCH_COLUMNS.items()} for row in record["result"]["rows"]]
    return record["result"]["ratios"] if record["stage"] == "peers" else []


def _sections(report: Row) -> Iterator[str]:
    records = report["records"]
    if report["rehearsal"]:
        yield "**This is a rehearsal on the stand-in driver, and its times mean nothing.**"
    rows = [row for record in records if record["stage"] == "bench" for row in (record["result"] or {}).get("rows", [])]
    for hardware, driver, commit in dict.fromkeys((row["hardware"], row["driver"], row["commit"]) for row in rows):
        yield _cell(f"Measured on {hardware} with {driver}, at the commit {commit}.")
    if checks := _checks(records):
        yield _table(checks)
    for record in records:
        if figures := _figures(record):
            yield f"    {record['command']}\n\n{_table(figures)}"


def _replace_tables(page: Path, tables: str) -> None:
    before, start, rest = page.read_text(encoding="utf-8").partition(_START)
    _, end, after = rest.partition(_END)
    if not (start and end):
        sys.exit(f"error: {page} has no place for the tables; mark one with {_START} and {_END}")
    draft = page.with_suffix(".draft")
    draft.write_text(f"{before}{start}\n{tables}\n{end}{after}", encoding="utf-8")
    draft.replace(page)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m atca.gpu_check.table", description=__doc__)
    parser.add_argument("results", type=Path, help="a gpu-check.json")
    parser.add_argument("--into", type=Path, metavar="PAGE", help="replace the tables in this page, and print nothing")
    args = parser.parse_args()
    try:
        tables = "\n\n".join(_sections(json.loads(args.results.read_bytes())))
        if args.into is None:
            print(tables)
        elif "stand-in" in tables:
            sys.exit(f"error: {args.results} comes from the stand-in driver, whose times are not results")
        else:
            _replace_tables(args.into, tables)
    except OSError as error:
        sys.exit(f"error: {error}")
    except (ValueError, LookupError, TypeError) as error:
        sys.exit(f"error: {args.results} is not the result of a GPU check ({error!r})")


if __name__ == "__main__":
    main()
