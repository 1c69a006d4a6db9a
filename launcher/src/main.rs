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
mod lock_file;
mod logging;
mod manual;
mod nodes;
mod policy;
mod receipt;
mod vm;
mod volume;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Run unmodified MPI programs on nodes that have proved what they run, with all traffic between them encrypted.
#[derive(Parser)]
#[command(name = "secmpi", version)]
struct Cli {
    /// Show what secmpi is doing, step by step, on standard error
    #[arg(short, long)]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    // Jobs.
    /// Run an MPI program on nodes that have proved what they run
    ///
    /// secmpi first checks each node's proof of its software against a policy, which is called attestation. It then
    /// starts mpirun on the first node, and encrypts all traffic between the nodes. It accepts any command line that
    /// mpirun does. In place of NODES, give --local, --host, --hostfile, --cluster or --slurm. Inside a Slurm
    /// allocation you need none of them.
    Run(job::commands::run::RunArgs),
    /// Check the nodes as `run` does, and open a shell on the first. Every plain mpirun in it is protected
    Shell(job::commands::run::ShellArgs),
    /// Follow a job's output to its end, and fetch its results unless another command does so
    Attach(job::commands::attach::AttachArgs),
    /// Show what your jobs are doing
    Status(job::commands::status::Args),
    /// Print a job's output so far, or the logs of secmpi's agents on its nodes
    Logs(job::commands::logs::Args),
    /// Run a command inside a job, such as a debugger
    Exec(job::commands::exec::Args),
    /// End a job with SIGTERM, and fetch its results
    Stop(job::commands::attach::StopArgs),
    /// Copy files from a job without ending it
    Fetch(job::commands::fetch::Args),
    /// Pass the rest of standard input to a detached job
    #[command(hide = true)]
    Feed(job::commands::helpers::Args),
    /// Reach a volume's store on behalf of a detached job
    #[command(hide = true)]
    ServeStore(job::commands::helpers::Args),
    /// Keep one login to a Slurm cluster open for other secmpi commands
    #[command(hide = true)]
    KeepLogin,
    /// Check a receipt, the signed record of a job's nodes, files and exit status
    #[command(subcommand)]
    Receipt(receipt::verify::Command),
    /// Manage volumes, the encrypted directories that a job's nodes share and that outlast the job
    #[command(subcommand)]
    Volume(volume::Command),

    // Nodes.
    /// Show the hosts and slots of a list, a hostfile or the Slurm allocation
    Hosts(hosts::Args),
    /// Check the installation and the nodes with a small job, and say how to fix each failure
    Doctor(doctor::Args),

    // Attestation.
    /// Check the evidence by which nodes prove what they run, or run a service that does so
    #[command(subcommand)]
    Attest(attest::Command),
    /// Draft and check policies, the files that say which nodes a job accepts
    #[command(subcommand)]
    Policy(policy::Command),

    // Virtual machines.
    /// Build an image for enclave VMs, or compute its measurements
    #[command(disable_help_flag = true)]
    Image(external::Args),
    /// Start, list, reset and end enclave VMs, whose memory their host cannot read
    Vm(vm::Args),
    /// Start and delete enclave VMs on Google Cloud, Azure or AWS
    #[command(subcommand)]
    Cloud(cloud::Command),

    // Arm.
    /// Compile and link an MPI program for Kitten VMs
    Cc(arm::cc::Args),

    // Measurement.
    /// Measure secmpi's encrypted transport, sectcp, against plain TCP and VPNs
    #[command(disable_help_flag = true)]
    Bench(external::Args),

    // Installation.
    /// Write the manual pages and shell completions
    #[command(hide = true)]
    WriteManual(manual::Args),
}

fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        // Jobs.
        Command::Run(args) => job::commands::run::run(args),
        Command::Shell(args) => job::commands::run::shell(args),
        Command::Attach(args) => job::commands::attach::attach(args),
        Command::Status(args) => job::commands::status::run(args),
        Command::Logs(args) => job::commands::logs::run(args),
        Command::Exec(args) => job::commands::exec::run(args),
        Command::Stop(args) => job::commands::attach::stop(args),
        Command::Fetch(args) => job::commands::fetch::run(args),
        Command::Feed(args) => job::commands::helpers::feed(args),
        Command::ServeStore(args) => job::commands::helpers::serve_store(args),
        Command::KeepLogin => nodes::keeper::run(),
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
    let mut words: Vec<OsString> = std::env::args_os().collect();
    // `reorder` wants the subcommand first. After `run`, `-v` is mpirun's own.
    let is_verbose = words.get(1).is_some_and(|word| word == "-v" || word == "--verbose");
    if is_verbose {
        words.remove(1);
    }
    let cli = Cli::parse_from(job::arguments::reorder(words));
    if is_verbose || cli.verbose {
        logging::show_on_standard_error();
    }
    secmpi_store::ssh::set_login(nodes::open_store);
    dispatch(cli.command).unwrap_or_else(|error| {
        console::note(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_option_and_value_has_a_description() {
        assert_eq!(secmpi_tests::undescribed(&Cli::command()), [""; 0]);
    }
}
