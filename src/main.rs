//! The `rustops` command. Its code is a module of the binary, which keeps it out of the shared libraries.

mod cli;

fn main() -> std::process::ExitCode {
    cli::main()
}
