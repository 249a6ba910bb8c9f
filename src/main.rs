//! The `atca` command.

fn main() -> std::process::ExitCode {
    atca::internal::main(std::env::args_os()).into()
}
