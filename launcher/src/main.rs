//! The `secmpi` command: its table of subcommands.

mod arm;
mod attest;
mod cloud;
mod console;
mod doctor;
mod external;
mod hosts;
mod install;
mod job;
mod manual;
mod nodes;
mod policy;
mod receipt;
mod vm;
mod volume;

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
    /// Attest nodes and run an MPI program across them
    Run(job::starting::RunArgs),
    /// Attest nodes and open a shell in the first, where a plain mpirun is protected
    Shell(job::starting::ShellArgs),
    /// Return to a job: show its output, wait for its end and fetch its results
    Attach(job::returning::AttachArgs),
    /// Show what your jobs are doing
    Status(job::returning::StatusArgs),
    /// End a job after a grace period, and fetch its results
    Stop(job::returning::StopArgs),
    /// Copy files from a job, which goes on
    Fetch(job::returning::FetchArgs),
    #[command(hide = true)]
    Feed(job::returning::BackgroundArgs),
    #[command(hide = true)]
    ServeStore(job::returning::BackgroundArgs),
    /// Check the receipts of jobs
    #[command(subcommand)]
    Receipt(receipt::verify::Command),
    /// Keep files encrypted on storage that nobody trusts, for jobs to share
    #[command(subcommand)]
    Volume(volume::Command),

    // Nodes.
    /// Show the hosts and slots of a list, a hostfile or the Slurm allocation
    Hosts(hosts::Args),
    /// Check the installation and the nodes, and give the fix for each failure
    Doctor(doctor::Args),

    // Attestation.
    /// Check evidence, collect AMD's certificates, or run an attestation service
    #[command(subcommand)]
    Attest(attest::Command),
    /// Draft and check policies
    #[command(subcommand)]
    Policy(policy::Command),

    // Virtual machines.
    /// Build and inspect guest images
    #[command(disable_help_flag = true)]
    Image(external::Args),
    /// Start, list, reset and end enclave VMs, here or on other hosts
    Vm(vm::Args),
    /// Start and delete enclave VMs on Google Cloud, Azure or AWS
    #[command(subcommand)]
    Cloud(cloud::Command),

    // Arm.
    /// Compile and link an MPI program for Kitten VMs
    Cc(arm::cc::Args),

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
        Command::Run(args) => job::starting::run(args),
        Command::Shell(args) => job::starting::shell(args),
        Command::Attach(args) => job::returning::attach(args),
        Command::Status(args) => job::returning::status(args),
        Command::Stop(args) => job::returning::stop(args),
        Command::Fetch(args) => job::returning::fetch(args),
        Command::Feed(args) => job::returning::feed(args),
        Command::ServeStore(args) => job::returning::serve_store(args),
        Command::Receipt(command) => receipt::verify::run(command),
        Command::Volume(command) => volume::run(command),

        // Nodes.
        Command::Hosts(args) => hosts::run(args),
        Command::Doctor(args) => doctor::run(args),

        // Attestation.
        Command::Attest(command) => attest::run(command),
        Command::Policy(command) => policy::run(command),

        // Virtual machines.
        Command::Image(args) => external::exec("secmpi-image", args),
        Command::Vm(args) => vm::run(args),
        Command::Cloud(command) => cloud::run(command),

        // Arm.
        Command::Cc(args) => arm::cc::run(args),

        // Measurement.
        Command::Bench(args) => external::exec("secmpi-bench", args),

        // Installation.
        Command::WriteManual(args) => manual::write(args, Cli::command()),
    }
}

fn main() -> ExitCode {
    dispatch(Cli::parse_from(job::arguments::reorder(std::env::args_os().collect())).command).unwrap_or_else(|error| {
        console::note(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}
