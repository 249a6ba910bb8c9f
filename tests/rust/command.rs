//! The command line, as a user calls it.

use std::fs;

use atca::{Array, Device, Engine, Model, Options, Request};

use crate::shell::Shell;

const SUBCOMMANDS: [&str; 8] = ["bench", "eval", "profile", "compare", "run", "solve", "inspect", "selftest"];

#[test]
fn every_subcommand_is_listed_and_explains_itself() {
    let shell = Shell::new();
    let overview = shell.text("--help");
    for name in SUBCOMMANDS {
        assert!(overview.contains(&format!("\n  {name} ")), "{name}");
        assert!(shell.text(&format!("{name} --help")).contains(&format!("Usage: atca {name}")));
    }
    assert_eq!(shell.call("bench --no-such-flag").status.code(), Some(2));
}

#[test]
fn a_rollout_from_a_solved_file_has_the_bits_of_the_library() {
    let shell = Shell::new();
    shell.text("solve burgers -o data.npz --samples 2 --param nu=0.005");
    shell.text("run burgers data.npz -o out.npz --budget 0.5 --rollout 2");
    let solution = shell.array::<f32>("data.npz", "solution");
    let found = shell.array::<f32>("out.npz", "prediction");
    assert_eq!(found.shape(), [2, 2, 1, 256]);

    let mut engine = Engine::new(&Model::open("burgers").unwrap(), &Options::default().device(Device::Cpu)).unwrap();
    let mut field = Array::new([256], solution.values()[..256].to_vec()).unwrap();
    for frame in found.values().chunks(256).take(2) {
        field = engine.predict(&Request::new(&field).budget(0.5).parameter("nu", &[0.005])).unwrap().field;
        assert_eq!(frame, field.values());
    }
}

#[test]
fn refinement_lowers_the_error_that_eval_reports() {
    let report = Shell::new().json("eval burgers --samples 16 --uniform 0 --budget 1 --policy learned");
    let [base, adaptive] = [0, 1].map(|row| report["rows"][row]["error"].as_f64().unwrap());
    assert!(0.0 < adaptive && adaptive < base, "{adaptive} against {base}");
}

#[test]
fn a_benchmark_counts_fewer_flops_for_a_smaller_budget_and_writes_its_tables() {
    let shell = Shell::new();
    let report = shell.json("bench synthetic-small --grid 32 --uniform 4 --budget 1 --rounds 2 --csv rows.csv");
    let rows = report["rows"].as_array().unwrap();
    let flops = |label: &str| rows.iter().find(|row| row["label"] == label).unwrap()["refine_flops"].as_u64().unwrap();
    assert!(2 * flops("adaptive b=1") < flops("uniform K=4"));
    assert_eq!(fs::read_to_string(shell.path("rows.csv")).unwrap().lines().count(), 1 + rows.len());
}

#[test]
fn a_profile_lists_the_kernels_of_each_stage() {
    let report = Shell::new().json("profile burgers --rounds 1");
    let stages = Vec::from_iter(report["kernels"].as_array().unwrap().iter().map(|kernel| kernel["stage"].clone()));
    for stage in ["base", "estimator", "schedule", "step 1", "decode"] {
        assert!(stages.contains(&stage.into()), "{stage}");
    }
}

#[test]
fn the_selftest_journals_the_checks_that_it_reports() {
    let shell = Shell::new();
    let report = shell.json("selftest --only pool --journal checks.jsonl");
    let journal = fs::read_to_string(shell.path("checks.jsonl")).unwrap();
    let checks: Vec<serde_json::Value> = journal.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((&checks, &report["failed"]), (report["checks"].as_array().unwrap(), &0.into()));
    assert!(shell.text("selftest --only pool").ends_with(&format!("\n{} passed, 0 failed\n", checks.len())));
}

#[test]
fn a_mistake_gets_one_line_that_names_it_and_loses_no_output() {
    let shell = Shell::new();
    shell.text("solve burgers -o data.npz");
    fs::write(shell.path("out.npz"), "earlier").unwrap();
    for (line, cause) in [
        ("run nothing data.npz -o out.npz", "neither a file nor a shipped model"),
        ("run burgers missing.npz -o out.npz", "missing.npz"),
        ("run burgers data.npz -o out.npz --budget 99", "the budget 99 is impossible"),
        ("run burgers data.npz -o data.npz", "is also an input"),
        ("run burgers data.npz -o out.npz --precision f16", "f16 needs a GPU"),
        ("selftest --only nothing", "no case has `nothing`"),
    ] {
        let message = shell.refusal(line);
        assert!(message.contains(cause), "{line}: {message}");
    }
    assert_eq!(fs::read_to_string(shell.path("out.npz")).unwrap(), "earlier");
}
