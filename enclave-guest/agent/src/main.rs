//! `secmpi-agent`: attests its node to an owner, and runs the node's part of one job at a time.

mod agent;
mod directory;
mod facts;
mod helpers;
mod job;
mod keeper;
mod open_mpi;
mod orphans;
mod owner;
mod peers;
mod process;
mod program;
mod ranks;
mod service;
mod settings;
mod user;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// Attest this node to its owners, and run their jobs.
#[derive(Parser)]
#[command(name = "secmpi-agent", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Listen for owners, and serve one job after another
    Serve(settings::ServeArgs),
    /// Serve one job on standard input and output; `secmpi run` starts this
    #[command(hide = true)]
    Session(settings::SessionArgs),
    #[command(flatten)]
    Helper(helpers::Helper),
}

/// Runs a future on this thread. Children that must die with the agent need the thread that started them to last.
fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, future);
    runtime.shutdown_background();
    result
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Serve(args) => service::serve(args).map(|()| ExitCode::SUCCESS),
        Command::Session(args) => service::session(args).map(|()| ExitCode::SUCCESS),
        Command::Helper(helper) => helper.run(),
    };
    result.unwrap_or_else(|error| {
        eprintln!("secmpi-agent: {error:#}");
        ExitCode::FAILURE
    })
}
