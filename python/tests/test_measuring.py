"""`bench`, `eval` and `profile` from Python, and what `bench` and `compare` tell a newcomer."""

import json
import re

import pytest

import atca as package

QUICK = {"pairs": 8, "batch": 2, "rounds": 3, "device": "cpu"}
FLAGS = [f"--{name}={value}" for name, value in QUICK.items()]


def test_the_functions_return_the_commands_records(atca):
    flags = {"pairs": 8, "uniform": [1, 2], "budget": 1, "policy": "learned", "pooled": True, "device": "cpu"}
    expected = atca.json("eval", "burgers", "--pairs=8", "--uniform=1,2", "--budget=1", "--policy=learned", "--pooled")
    assert package.eval("burgers", **flags)["rows"] == expected["rows"]
    assert package.profile("burgers", batch=2, rounds=1, no_graph=False, device="cpu")["batch"] == 2
    with pytest.warns(UserWarning, match="more may not lower the error"):
        assert package.bench("burgers", uniform=64, **QUICK)["rows"][0]["budget"] == 64


@pytest.mark.parametrize(("flags", "message"), [({"budget": -1}, "is impossible"), ({"bugdet": 1}, "--bugdet")])
def test_a_refusal_is_a_value_error(flags, message):
    with pytest.raises(ValueError, match=message):
        package.bench("burgers", **flags)


@pytest.mark.full
@pytest.mark.parametrize("model", ["burgers", "darcy", "burgers-recurrent"])
def test_bench_ends_with_a_verdict_and_does_not_warn_of_its_own_defaults(atca, model):
    done = atca("bench", model, *FLAGS)
    assert re.match(r"At batch 2, .* uniform K=\d+ on the same weights", done.stdout.splitlines()[-1])
    assert "trained for" not in done.stderr
    assert ("uniform K=0" in done.stdout) == (model != "burgers-recurrent")


@pytest.mark.full
def test_the_speed_up_is_that_of_the_rows_that_it_names(atca):
    record = atca.json("bench", "navier-stokes", "--against=navier-stokes-k1", *FLAGS)
    rows = {row["label"]: row for row in record["rows"] + record["bases"]}
    (answer,) = record["answers"]
    assert answer["matched"] == (rows[answer["row"]]["pooled_error"] <= rows["navier-stokes-k1"]["pooled_error"])
    assert answer["speed_up"] == pytest.approx(rows["navier-stokes-k1"]["total_ms"] / rows[answer["row"]]["total_ms"])
    assert rows["uniform K=0"]["error"] == record["base_error"]


@pytest.mark.full
def test_compare_takes_two_models_and_notes_that_their_errors_differ(atca):
    records = [atca.json("bench", model, "--uniform=1", "--budget=1", *FLAGS) for model in ("burgers", "burgers-dr")]
    for name, record in zip(("old.json", "new.json"), records, strict=True):
        (atca.folder / name).write_text(json.dumps(record))
    compared = atca.json("compare", "old.json", "new.json", "--threshold=1e9")
    assert [row["label"] for row in compared["rows"]] == ["uniform K=1", "adaptive b=1"]
    old, new = (record["rows"][0]["error"] for record in records)
    assert compared["rows"][0]["error_ratio"] == pytest.approx(new / old)
    assert any("the error differs in 2 of 2 rows" in warning for warning in compared["warnings"])
    assert atca.json("compare", "old.json", "old.json")["warnings"] == []
