//! Files of every format version still open. The fixtures were written by that version, and must never be rewritten.

use std::path::Path;

use crate::shell::Shell;

/// A shell in a copy of each version's fixtures.
fn versions() -> Vec<Shell> {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    let folders = (1..).map(|version| fixtures.join(format!("format-{version}"))).take_while(|folder| folder.exists());
    let shells = Vec::from_iter(folders.map(|folder| Shell::holding(&folder)));
    assert!(!shells.is_empty());
    shells
}

/// Both the norm of the difference and the worst cell are within 1e-5 of the stored result. NaN fails.
fn assert_agrees(shell: &Shell, name: &str) {
    let [found, stored] = ["out.npz", "result.npz"].map(|file| shell.array::<f32>(file, name));
    assert_eq!(found.shape(), stored.shape());
    let errors = Vec::from_iter(found.values().iter().zip(stored.values()).map(|(found, stored)| found - stored));
    let norm = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>().sqrt();
    let largest = stored.values().iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
    assert!(norm(&errors) < 1e-5 * norm(stored.values()), "{name}");
    assert!(errors.iter().all(|error| error.abs() < 1e-5 * largest), "{name}");
}

#[test]
fn a_stored_model_gives_its_stored_result_also_after_it_is_saved_again() {
    for shell in versions() {
        shell.text("inspect model.safetensors --save copy.safetensors");
        for model in ["model", "copy"] {
            shell.text(&format!("run {model}.safetensors input.npy -o out.npz"));
            assert_eq!(shell.array::<i32>("out.npz", "steps"), shell.array("result.npz", "steps"));
            assert_agrees(&shell, "prediction");
            assert_agrees(&shell, "difficulty");
        }
    }
}

#[test]
fn a_stored_result_is_read_whole() {
    for shell in versions() {
        for result in ["result.npz", "result.h5"] {
            shell.text(&format!("run model.safetensors input.npy -o out.npz --initial {result} --uniform 0"));
            assert_eq!(shell.array::<f32>("out.npz", "prediction"), shell.array("result.npz", "prediction"));
        }
    }
}

#[test]
fn a_stored_benchmark_can_be_compared_with_a_new_one() {
    for shell in versions() {
        let new = shell.json("bench model.safetensors --uniform 1 --budget 1 --batch 1 --rounds 5");
        std::fs::write(shell.path("new.json"), new.to_string()).unwrap();
        let compared = shell.text("compare bench.json new.json --threshold 1e9");
        assert!(compared.contains("uniform K=1") && compared.contains("adaptive b=1"), "{compared}");
    }
}
