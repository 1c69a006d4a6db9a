//! `secmpi run` and `secmpi shell`.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use secmpi_proto::control::Program;
use secmpi_proto::plan::Line;
use secmpi_stage::Paths;

use crate::console::{block_on, note};
use crate::job::launch::{Launch, launch};
use crate::job::options::Options;
use crate::job::signals::Signals;
use crate::job::submission::submit;
use crate::job::{arguments, enrol};
use crate::receipt;

#[derive(clap::Args)]
#[command(override_usage = "secmpi run NODES [OPTIONS] [MPIRUN OPTIONS] PROGRAM [ARGS]")]
pub(crate) struct RunArgs {
    /// Any options for mpirun, then the program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    mpirun_arguments: Vec<OsString>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub(crate) struct ShellArgs {
    /// Run this shell command, instead of an interactive shell
    #[arg(short, long, value_name = "COMMAND")]
    command: Option<OsString>,
    #[command(flatten)]
    options: Options,
}

pub(crate) fn run(mut args: RunArgs) -> Result<ExitCode> {
    let (arguments, line) = arguments::read(&args.mpirun_arguments, &mut args.options)?;
    start(args.options, Program::Mpirun(arguments), line)
}

pub(crate) fn shell(args: ShellArgs) -> Result<ExitCode> {
    let has_commands = args.command.is_some() || !std::io::stdin().is_terminal();
    ensure!(has_commands || !args.options.detach, "a detached shell has no terminal: give it a command with -c");
    start(args.options, Program::Shell(args.command), Line::default())
}

fn start(options: Options, program: Program, line: Line) -> Result<ExitCode> {
    let paths = Paths::check(&options.stage_in, &options.stage_out)?;
    options.check_names()?;
    options.check_results()?;
    crate::job::plan::announce_credentials(&options);
    options.receipt.as_deref().map(receipt::check_destination).transpose()?;
    let owner = secmpi_config::owner_key()?;
    if let Some(login) = options.slurm.login.clone() {
        return submit::run(Launch { options, program, line, paths }, &login);
    }
    let nodes = options.nodes.resolve(options.capture.as_deref())?;
    let links = enrol::links(owner, &options, &nodes)?;

    let request = Launch { options, program, line, paths };
    let exit = block_on(async { Ok(launch(request, &nodes, &links, &mut Signals::new()?).await) })?;
    if exit.code != 0 {
        nodes.provider.stopped_nodes().iter().for_each(note);
    }
    nodes.provider.release(exit.is_kept)?;
    Ok(exit.code.into())
}
