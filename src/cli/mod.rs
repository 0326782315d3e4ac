//! The commands, and what their results mean to the shell.

mod init;
mod installation;
mod serve;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use rustops::Result;

const COULD_NOT_RUN: u8 = 2;

/// Inspects, runs, compares, converts and serves ONNX models that use OpenMMLab's custom ops.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 if all is well, 1 if a problem was found, 2 if the command could not run."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Init(init::Arguments),
    Serve(serve::Arguments),
}

pub fn main() -> ExitCode {
    run(Arguments::parse().command).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::from(COULD_NOT_RUN)
    })
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Init(arguments) => init::run(arguments),
        Command::Serve(arguments) => serve::run(arguments),
    }
}
