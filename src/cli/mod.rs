//! The commands, and what their results mean to the shell.

mod batching;
mod compare;
mod convert;
mod engine;
mod init;
mod inputs;
mod inspect;
mod installation;
mod layers;
mod output;
mod pipeline;
mod profile;
mod run;
mod serve;
mod tensors;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use rustops::Result;
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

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
    /// Show the log of rustops and of ONNX Runtime
    #[arg(long, short, global = true, help_heading = None)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    Inspect(inspect::Arguments),
    Init(init::Arguments),
    Run(run::Arguments),
    Compare(compare::Arguments),
    Convert(convert::Arguments),
    Serve(serve::Arguments),
}

pub fn main() -> ExitCode {
    // SAFETY: no other thread runs yet. A reader that leaves, as `head` does, then ends us without a panic.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    // SAFETY: as above. A Triton that we start inherits the setting.
    unsafe { rustops::workarounds::ort::disable_telemetry() };
    let Arguments { command, verbose } = Arguments::parse();
    start_log(verbose);
    run(command).unwrap_or_else(|error| {
        eprintln!("error: {}", output::one_line(error));
        ExitCode::from(COULD_NOT_RUN)
    })
}

fn start_log(verbose: bool) {
    let filter = match verbose {
        true => Targets::new().with_default(Level::DEBUG),
        // ONNX Runtime logs each error that it also returns.
        false => Targets::new()
            .with_default(Level::WARN)
            .with_target("rustops::runtime::environment", LevelFilter::OFF),
    };
    let format =
        tracing_subscriber::fmt::layer().without_time().with_target(false).with_writer(std::io::stderr);
    tracing_subscriber::registry().with(format).with(filter).init();
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Inspect(arguments) => inspect::run(arguments),
        Command::Init(arguments) => init::run(arguments),
        Command::Run(arguments) => run::run(arguments),
        Command::Compare(arguments) => compare::run(arguments),
        Command::Convert(arguments) => convert::run(arguments),
        Command::Serve(arguments) => serve::run(arguments),
    }
}
