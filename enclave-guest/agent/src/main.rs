//! `secmpi-agent`: attests its node to an owner, and runs the node's part of one job at a time.

mod facts;
mod helpers;
mod job;
mod login;
mod mpi;
mod one_peer;
mod own_files;
mod platform;
mod runtime;
mod sealer;
mod service;
mod settings;
mod slurm;
mod ssh;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// The part of secmpi that runs on a node. It proves to its owners what the node runs, and runs their jobs.
#[derive(Parser)]
#[command(name = "secmpi-agent", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run as a standing agent, which listens for its owners and runs their jobs one after another
    Serve(settings::ServeArgs),
    /// Serve one job on standard input and output; `secmpi run` starts this
    #[command(hide = true)]
    Session(settings::SessionArgs),
    /// Serve an owner's one login to a Slurm cluster; `secmpi run --slurm` starts this
    #[command(hide = true)]
    Gateway,
    /// Be the batch script of a submitted job
    #[command(hide = true)]
    Batch(slurm::batch::BatchArgs),
    /// Start the VM of a submitted job on this node, and serve it
    #[command(hide = true)]
    VmHost(slurm::vm_host::VmHostArgs),
    /// Join an owner's step to the agent of a VM on this node
    #[command(hide = true)]
    RelayToVm { agent: std::net::SocketAddr },
    /// Write a node's sealed results to their store
    #[command(hide = true)]
    Seal(sealer::SealArgs),
    #[command(flatten)]
    Helper(helpers::Helper),
}

fn dispatch(command: Command) -> Result<ExitCode> {
    match command {
        Command::Serve(args) => service::serve(args).map(|()| ExitCode::SUCCESS),
        Command::Session(args) => service::session(args).map(|()| ExitCode::SUCCESS),
        Command::Gateway => runtime::block_on(slurm::gateway::serve()).map(|()| ExitCode::SUCCESS),
        Command::Batch(args) => slurm::batch::run(args).map(|()| ExitCode::SUCCESS),
        Command::VmHost(args) => slurm::vm_host::run(args).map(|()| ExitCode::SUCCESS),
        Command::RelayToVm { agent } => slurm::vm_host::relay::run(agent).map(|()| ExitCode::SUCCESS),
        Command::Seal(args) => {
            runtime::ignore_the_programs_signals();
            sealer::run(args).map(|()| ExitCode::SUCCESS)
        }
        Command::Helper(helper) => helper.run(),
    }
}

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|verb| verb == secmpi_sandbox::INIT_VERB) {
        return secmpi_sandbox::init();
    }
    let words = Vec::from_iter(std::env::args_os().skip(1));
    if let Some((verb, words)) = words.split_first()
        && verb == "ssh"
    {
        return ssh::main(words);
    }
    dispatch(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("secmpi-agent: {error:#}");
        ExitCode::FAILURE
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_command_option_and_value_has_a_description() {
        assert_eq!(secmpi_tests::undescribed(&super::Cli::command()), [""; 0]);
    }
}
