//! Runs the `atca` binary on the CPU, in a folder of its own.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use atca::Array;
use serde_json::Value;
use tempfile::TempDir;

pub struct Shell(TempDir);

impl Shell {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `line` is the arguments, between spaces.
    pub fn call(&self, line: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_atca"));
        command.args(line.split(' ')).arg("--device=cpu").current_dir(&self.0).output().unwrap()
    }

    /// The output of a command that succeeds.
    pub fn text(&self, line: &str) -> String {
        let output = self.call(line);
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{line} --json"))).unwrap()
    }

    /// The one line with which a command fails.
    pub fn refusal(&self, line: &str) -> String {
        let output = self.call(line);
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), message.lines().count()), (Some(1), 1), "{line}: {message}");
        assert!(message.starts_with("error: "), "{message}");
        message
    }

    /// One array of an `.npz` file in the folder.
    pub fn array<T: npyz::Deserialize>(&self, file: &str, name: &str) -> Array<T> {
        let mut archive = zip::ZipArchive::new(File::open(self.path(file)).unwrap()).unwrap();
        let stored = npyz::NpyFile::new(archive.by_name(&format!("{name}.npy")).unwrap()).unwrap();
        let shape = Vec::from_iter(stored.shape().iter().map(|&length| length as usize));
        Array::new(shape, stored.into_vec().unwrap()).unwrap()
    }

    /// Copies in every file of another folder.
    pub fn holding(folder: &Path) -> Self {
        let shell = Self::new();
        for entry in folder.read_dir().unwrap().map(Result::unwrap) {
            std::fs::copy(entry.path(), shell.0.path().join(entry.file_name())).unwrap();
        }
        shell
    }
}
