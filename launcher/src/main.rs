//! The `secmpi` command: its table of subcommands.

mod external;

mod hosts;
mod install;
mod manual;
mod vm;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Run unmodified MPI programs across attested nodes, with nothing in clear between them.
#[derive(Parser)]
#[command(name = "secmpi", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    // Jobs.

    // Nodes.
    /// Show the hosts and slots of a list, a hostfile or the Slurm allocation
    Hosts(hosts::Args),

    // Attestation.

    // Virtual machines.
    /// Build and inspect guest images
    #[command(disable_help_flag = true)]
    Image(external::Args),
    /// Start, list, reset and end enclave VMs on this host
    Vm(vm::Args),

    // Arm.

    // Measurement.
    /// Measure sectcp against plain TCP and VPNs
    #[command(disable_help_flag = true)]
    Bench(external::Args),

    // Installation.
    #[command(hide = true)]
    WriteManual(manual::Args),
}

fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        // Jobs.

        // Nodes.
        Command::Hosts(args) => hosts::run(args),

        // Attestation.

        // Virtual machines.
        Command::Image(args) => external::exec("secmpi-image", args),
        Command::Vm(args) => vm::run(args),

        // Arm.

        // Measurement.
        Command::Bench(args) => external::exec("secmpi-bench", args),

        // Installation.
        Command::WriteManual(args) => manual::write(args, Cli::command()),
    }
}

fn main() -> ExitCode {
    dispatch(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("secmpi: {error:#}");
        ExitCode::FAILURE
    })
}
