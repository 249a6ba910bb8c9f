//! The `atca` command.

fn main() -> std::process::ExitCode {
    atca::internal::main()
}
