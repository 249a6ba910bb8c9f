//! The command line: arguments and printing, and nothing else.

mod args;
mod bench;
mod bench_table;
mod compare;
mod eval;
mod eval_table;
mod evaluation_args;
mod export;
mod findings;
mod inspect;
mod inspect_data;
mod inspect_field;
#[cfg(unix)]
mod interrupt;
mod pace;
mod page;
mod print;
mod profile;
mod run;
mod selftest;
mod solve;
mod solve_output;

use std::ffi::OsString;

use clap::Parser;

use crate::error::{Error, Result};

/// An inference engine for adaptive neural PDE solvers
#[derive(Parser)]
#[command(name = "atca", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    shared: args::Shared,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Compare uniform and adaptive refinement by error, FLOPs and time
    Bench(bench::Args),
    /// Measure error by policy, budget and depth, over one frame or whole rollouts
    Eval(eval::Args),
    /// Show time, FLOP/s and bytes/s by stage and kernel
    Profile(profile::Args),
    /// Judge one `bench --json` result against another, and fail if it is slower
    Compare(compare::Args),
    /// Predict from the fields in a file
    Run(run::Args),
    /// Solve an equation classically, for training data or the truth
    Solve(solve::Args),
    /// Show what a model or a data file holds; with no argument, list the models and devices
    Inspect(inspect::Args),
    /// Check every kernel on this device against the f64 reference
    Selftest(selftest::Args),
    /// For `python -m atca.peers` alone; it changes without notice
    #[command(hide = true)]
    Pace,
}

/// Runs the `atca` command, whose name is the first of the `arguments`, and returns its exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    match execute(&Cli::parse_from(arguments)) {
        Ok(()) => 0,
        Err(error) => {
            print::aside("error", error);
            1
        }
    }
}

fn execute(Cli { command, shared }: &Cli) -> Result<()> {
    #[cfg(unix)]
    interrupt::watch().map_err(|cause| Error::Device(format!("cannot watch for Ctrl-C: {cause}")))?;
    let report = match command {
        Command::Bench(args) => bench::run(args, shared),
        Command::Eval(args) => eval::run(args, shared),
        Command::Profile(args) => profile::run(args, shared),
        Command::Compare(args) => compare::run(args),
        Command::Pace => return pace::run(shared),
        Command::Run(args) => run::run(args, shared),
        Command::Solve(args) => solve::run(args, shared),
        Command::Inspect(args) => inspect::run(args),
        Command::Selftest(args) => selftest::run(args, shared),
    }?;
    let text = if shared.json { format!("{:#}", report.json) } else { report.text };
    print::line(&text)?;
    report.failure.map_or(Ok(()), Err)
}
