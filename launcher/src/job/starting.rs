//! `secmpi run` and `secmpi shell`: from nothing to a running job.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use secmpi_attest::Verifier;
use secmpi_proto::control::{JobRequest, Program};
use secmpi_proto::plan::Line;
use secmpi_stage::Paths;

use super::driver::{self, Manner};
use super::enrol::{self, Admitted};
use super::options::Options;
use super::reach::{Job, all_nodes};
use super::signals::Signals;
use super::{arguments, input, placement, volume};
use crate::console::{self, block_on, note};
use crate::nodes::{Links, Nodes};
use crate::receipt;

#[derive(clap::Args)]
#[command(override_usage = "secmpi run NODES [OPTIONS] [MPIRUN OPTIONS] PROGRAM [ARGS]")]
pub(crate) struct RunArgs {
    /// mpirun's options, then the program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    mpirun_arguments: Vec<OsString>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub(crate) struct ShellArgs {
    /// Run this command instead of reading commands
    #[arg(short, long, value_name = "COMMAND")]
    command: Option<OsString>,
    #[command(flatten)]
    options: Options,
}

pub(crate) fn run(mut args: RunArgs) -> Result<ExitCode> {
    let (arguments, line) = arguments::read(&args.mpirun_arguments, &mut args.options)?;
    start(&args.options, Program::Mpirun(arguments), line)
}

pub(crate) fn shell(args: ShellArgs) -> Result<ExitCode> {
    let has_commands = args.command.is_some() || !std::io::stdin().is_terminal();
    ensure!(has_commands || !args.options.detach, "a detached shell has no terminal: give it a command with -c");
    start(&args.options, Program::Shell(args.command), Line::default())
}

fn start(options: &Options, mut program: Program, line: Line) -> Result<ExitCode> {
    let paths = Paths::check(&options.stage_in, &options.stage_out)?;
    options.check_names()?;
    options.check_results()?;
    options.receipt.as_deref().map(receipt::check_destination).transpose()?;
    let owner = secmpi_config::owner_key()?;
    let nodes = options.nodes.resolve(options.capture.as_deref())?;
    let links = enrol::links(owner, options, &nodes)?;
    let mut is_kept = false;
    let code = block_on(async {
        let mut signals = Signals::new()?;
        let mut enrolled = None;
        let prepared = tokio::select! {
            prepared = prepare(options, &nodes, &links, paths, &mut program, line, &mut enrolled) => prepared.map(Ok),
            code = signals.interruption() => Ok(Err(code)),
        };
        let code = match (prepared, &mut enrolled) {
            (Ok(Ok(verifier)), Some(job)) => live(options, job, program, &verifier, &mut signals, &mut is_kept).await,
            (prepared, _) => prepared.map(|prepared| prepared.err().unwrap_or(1)),
        };
        if is_kept {
            links.leave().await;
        } else {
            links.end().await;
            enrolled.inspect(|job| job.record.forget());
        }
        code
    });
    if !matches!(code, Ok(0)) {
        nodes.provider.stopped_nodes().iter().for_each(note);
    }
    nodes.provider.release(is_kept)?;
    Ok(code?.into())
}

/// The record comes before anything of the job reaches a node, so that `secmpi stop` can always take it away again.
async fn prepare(
    options: &Options,
    nodes: &Nodes,
    links: &Links,
    paths: Paths,
    program: &mut Program,
    line: Line,
    enrolled: &mut Option<Job>,
) -> Result<Verifier> {
    let is_mpirun = matches!(program, Program::Mpirun(_));
    let Admitted { job, mut plan, verifier, .. } = enrol::admit(options, nodes, links, is_mpirun).await?;
    if let Program::Mpirun(arguments) = program {
        plan.line = placement::rooted(arguments, line, &plan.private_directory);
    }
    let job = enrolled.insert(job);
    job.record.stage_out = paths.outputs;
    job.record.has_terminal = matches!(program, Program::Shell(None)) && console::window_size().is_some();
    job.record.reads_terminal = std::io::stdin().is_terminal();
    volume::take(job, options).await?;
    job.record.save()?;
    enrol::join(job, &plan).await?;
    volume::mount(job, options).await?;
    let staged = secmpi_stage::stage_in(job, &paths.inputs).await;
    // A stream that breaks off does not know why.
    all_nodes(job.nodes().map(|node| job.name(node)), job.nodes().map(|node| Ok(job.link(node)?)).collect())?;
    job.record.staged_in = staged?;
    if let Program::Mpirun(arguments) = program {
        job.record.admission.programs = secmpi_stage::programs(job, plan.directory.as_deref(), arguments).await?;
    }
    job.record.save()?;
    Ok(verifier)
}

/// Sets `is_kept` while the nodes may hold something that the owner has not got.
async fn live(
    options: &Options,
    job: &mut Job,
    program: Program,
    verifier: &Verifier,
    signals: &mut Signals,
    is_kept: &mut bool,
) -> Result<u8> {
    let terminal = console::window_size().filter(|_| job.record.has_terminal);
    let request = JobRequest::Run { program, terminal, is_detached: options.detach };
    let started = tokio::select! {
        started = job.call::<()>(0, request) => started.map(drop),
        code = signals.interruption() => {
            job.tell_all(|| JobRequest::Stop);
            *is_kept = true;
            return Ok(driver::leave(job, code));
        }
    };
    // Without an answer, the program may be running.
    *is_kept = started.is_ok() || job.link(0).is_err();
    match started {
        Err(error) if !*is_kept => return Err(error).context(job.name(0).to_owned()),
        Ok(()) if options.detach => {}
        _ => {
            let ending = driver::drive(job, Manner::Run, verifier, signals).await;
            *is_kept = ending.is_kept;
            return Ok(ending.code);
        }
    }
    let id = job.record.short_id();
    let _ = console::print(&id);
    tokio::select! {
        carried = input::carry_detached(job) => carried?,
        code = signals.interruption() => return Ok(driver::leave(job, code)),
    }
    note(format_args!("detached; for its output and results, run: secmpi attach {id}"));
    Ok(0)
}
