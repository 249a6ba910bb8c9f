//! Compiles `kernels/` into a fatbin for the library to embed, and notes the commit. Without nvcc the fatbin is empty.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Where `scripts/setup` installs the pinned compiler.
const LOCAL_TOOLKIT: &str = ".cuda";

fn main() {
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-env-changed=ATCA_NVCC");
    println!("cargo::rerun-if-env-changed=CUDA_HOME");
    if Path::new(LOCAL_TOOLKIT).exists() {
        println!("cargo::rerun-if-changed={LOCAL_TOOLKIT}");
    }
    let fatbin = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("kernels.fatbin");
    let release = match find_nvcc() {
        Some((nvcc, release)) => {
            compile_if_changed(&nvcc, &release, &fatbin);
            release
        }
        None => {
            fs::write(&fatbin, []).expect("OUT_DIR is writable");
            String::new()
        }
    };
    println!("cargo::rustc-env=ATCA_NVCC_RELEASE={release}");
    note_commit();
}

/// Benchmark records name the commit. A copy that is not its own checkout has none.
fn note_commit() {
    let git = |args: &[&str]| {
        let output = Command::new("git").args(args).output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
    };
    if Path::new(".git").exists()
        && let Some(commit) = git(&["describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"])
    {
        println!("cargo::rustc-env=ATCA_COMMIT={commit}");
        println!("cargo::rerun-if-changed=src");
        if let Some(log) = git(&["rev-parse", "--git-path", "logs/HEAD"]).filter(|log| Path::new(log).exists()) {
            println!("cargo::rerun-if-changed={log}");
        }
    }
}

/// This script runs again after every commit, and nvcc is slow.
fn compile_if_changed(nvcc: &Path, release: &str, fatbin: &Path) {
    let mut files =
        Vec::from_iter(fs::read_dir("kernels").expect("the kernels exist").flatten().map(|entry| entry.path()));
    files.sort();
    let mut hasher = DefaultHasher::new();
    (nvcc, release, include_str!("build.rs")).hash(&mut hasher);
    files.iter().for_each(|file| fs::read(file).ok().hash(&mut hasher));
    let stamp = fatbin.with_extension("hash");
    let hash = hasher.finish().to_string();
    let current = fs::read_to_string(&stamp).is_ok_and(|last| last == hash);
    if !(current && fs::metadata(fatbin).is_ok_and(|file| file.len() > 0)) && compile(nvcc, fatbin) {
        fs::write(stamp, hash).expect("OUT_DIR is writable");
    }
}

/// The compiler and its release, such as "13.0".
fn find_nvcc() -> Option<(PathBuf, String)> {
    match env::var_os("ATCA_NVCC") {
        Some(choice) if choice == "none" => return None,
        Some(choice) => {
            let nvcc = PathBuf::from(choice);
            let release = release_of(&nvcc);
            if release.is_none() {
                println!(
                    "cargo::error=ATCA_NVCC is {}, which is not a working nvcc of CUDA 12 or later",
                    nvcc.display()
                );
            }
            return Some((nvcc, release?));
        }
        None => {}
    }
    let mut candidates = vec![Path::new(LOCAL_TOOLKIT).join("nvidia/cu13/bin/nvcc")];
    candidates.extend(env::var_os("CUDA_HOME").map(|home| Path::new(&home).join("bin/nvcc")));
    candidates.extend(["nvcc", "/usr/local/cuda/bin/nvcc"].map(PathBuf::from));
    let found = candidates.into_iter().find_map(|nvcc| release_of(&nvcc).map(|release| (nvcc, release)));
    if found.is_none() {
        println!(
            "cargo::warning=no nvcc of CUDA 12 or later was found, so this build runs on the CPU only. \
             Run `scripts/setup cuda` to install one inside the checkout, or set ATCA_NVCC."
        );
    }
    found
}

fn release_of(nvcc: &Path) -> Option<String> {
    let banner = String::from_utf8(Command::new(nvcc).arg("--version").output().ok()?.stdout).ok()?;
    let release = banner.split_once("release ")?.1.split_once(',')?.0;
    (release.split_once('.')?.0.parse::<u32>().ok()? >= 12).then(|| release.to_owned())
}

/// Returns whether it succeeded.
fn compile(nvcc: &Path, fatbin: &Path) -> bool {
    let output = Command::new(nvcc)
        .args(["-O3", "-std=c++17", "-lineinfo", "-fatbin", "-Xfatbin=-compress-all", "--threads=0"])
        // The kernels use nothing newer than sm_80, so one translation to PTX serves both GPUs.
        .args(["-gencode", "arch=compute_80,code=[sm_80,sm_90,compute_80]"])
        .args(["kernels/module.cu", "-o"])
        .arg(fatbin)
        .output()
        .expect("nvcc has just run");
    let level = if output.status.success() { "warning" } else { "error" };
    for line in String::from_utf8_lossy(&output.stderr).lines() {
        println!("cargo::{level}={line}");
    }
    if !output.status.success() {
        println!("cargo::error={} failed; set ATCA_NVCC=none to build for the CPU only", nvcc.display());
    }
    output.status.success()
}
