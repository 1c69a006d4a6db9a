//! From a job's nodes to its running program, and on to its end unless it is detached.

use std::io::IsTerminal;

use anyhow::Result;
use secmpi_node::driver::{Driver, Event, Exit, Reason, Step};
use secmpi_node::verdict::ProgramKind;
use secmpi_proto::control::{Program, Run, Stop};
use secmpi_proto::mpirun_line;
use secmpi_proto::plan::{Line, Plan};
use secmpi_session::CallError;
use secmpi_stage::Paths;

use super::enrol::{self, Admitted};
use super::follow::Relation;
use super::options::Options;
use super::reach::{Job, all_nodes};
use super::signals::Signals;
use super::submission::record::Submission;
use super::{driver, input, placement, sealing, vm_hosts, volume};
use crate::console::{self, note};
use crate::nodes::{Links, Nodes};

/// With one of these options, Open MPI's and MPICH's launchers print something and launch no rank.
const QUERIES: [&str; 6] = ["V", "version", "h", "help", "info", "do-not-launch"];

/// What the user has asked to be run.
#[derive(Clone)]
pub(super) struct Launch {
    pub options: Options,
    pub program: Program,
    pub line: Line,
    pub paths: Paths,
}

/// Runs a job on these nodes, and then disconnects from them.
pub(super) async fn launch(request: Launch, nodes: &Nodes, links: &Links, signals: &mut Signals) -> Exit {
    let exit = take_all_steps(request, nodes, links, signals).await;
    links.leave().await;
    if !exit.is_kept {
        links.end_logins().await;
    }
    exit
}

fn kind_of(program: &Program) -> ProgramKind {
    let Program::Mpirun(arguments) = program else { return ProgramKind::Shell };
    let parts =
        mpirun_line::parse(arguments, &|option, _| QUERIES.contains(&option.trim_start_matches('-')).then_some(0));
    let is_query = |flag: &mpirun_line::Flag| {
        // Open MPI 5 spells it as a modifier, as in `--runtime-options donotlaunch`.
        flag.is(&QUERIES) || flag.value().to_string_lossy().to_ascii_lowercase().contains("donotlaunch")
    };
    if parts[0].flags.iter().any(is_query) { ProgramKind::MpirunQuery } else { ProgramKind::Mpirun }
}

/// Carries out the driver's steps, from the first to the last.
async fn take_all_steps(mut launch: Launch, nodes: &Nodes, links: &Links, signals: &mut Signals) -> Exit {
    let kind = kind_of(&launch.program);
    let mut driver = Driver::launch(nodes.targets.iter().map(|target| target.name.clone()).collect(), kind);

    let admission = enrol::admit(&launch.options, nodes, links, kind != ProgramKind::Shell);
    let Some(Admitted { mut job, plan, verifier, .. }) = take_step(&mut driver, signals, admission).await else {
        return release_claims(&mut driver, links).await;
    };
    job.record.is_query = kind == ProgramKind::MpirunQuery;
    if take_step(&mut driver, signals, prepare(&mut job, plan, &mut launch, nodes)).await.is_none() {
        return driver::conclude(&mut job, &mut driver, signals).await;
    }

    let event = start_program(&job, launch.program, launch.options.detach, signals).await;
    let detaches = launch.options.detach && matches!(event, Event::Succeeded);
    driver.handle(event);
    if detaches {
        return detach(&job, signals).await;
    }
    driver::drive(&mut job, &mut driver, Relation::Launcher, &verifier, signals).await
}

/// Tells the driver how a step before the program's start has ended. Returns the step's result if it succeeded.
async fn take_step<T>(driver: &mut Driver, signals: &mut Signals, step: impl Future<Output = Result<T>>) -> Option<T> {
    tracing::debug!("next step: {}", driver.step());
    let (event, value) = tokio::select! {
        result = step => match result {
            Ok(value) => (Event::Succeeded, Some(value)),
            Err(error) => (Event::Failed(format!("{error:#}")), None),
        },
        code = signals.interruption() => (Event::Interrupted(code), None),
    };
    driver.handle(event);
    value
}

/// The nodes have been told nothing, and there is no record. One that does not hear this drops its claim by itself.
async fn release_claims(driver: &mut Driver, links: &Links) -> Exit {
    let Step::Abandon(abort) = driver.step().clone() else { unreachable!("a failed admission abandons the job") };
    note(&abort.why);
    links.erase_claims().await;
    Exit { code: abort.code, is_kept: false, reason: Reason::Abandoned(abort) }
}

/// The record comes before anything of the job reaches a node, so that `secmpi stop` can always take it away again.
async fn prepare(job: &mut Job, mut plan: Plan, launch: &mut Launch, nodes: &Nodes) -> Result<()> {
    if let Program::Mpirun(arguments) = &mut launch.program {
        plan.line = placement::rooted(arguments, launch.line.clone(), &plan.private_directory);
    }
    job.record.stage_out = launch.paths.outputs.clone();
    job.record.has_terminal = matches!(launch.program, Program::Shell(None)) && console::window_size().is_some();
    job.record.reads_terminal = std::io::stdin().is_terminal();
    volume::take(job, &launch.options).await?;
    job.record.save()?;
    if job.record.allocation().is_some() {
        Submission::retire(job.record.admission.job);
    }

    enrol::join(job, &plan).await?;
    vm_hosts::introduce(job, nodes.provider.vm_hosts()).await?;
    let staged = match job.record.volume {
        Some(_) => volume::stage_in_and_mount(job, &launch.options, &launch.paths.inputs).await,
        None => secmpi_stage::stage_in(job, &launch.paths.inputs).await,
    };
    // A stream that breaks off does not know why, and its session does.
    let links = job.nodes().map(|node| Ok(job.link(node)?)).collect();
    all_nodes(job.nodes().map(|node| job.name(node)), links)?;
    job.record.staged_in = staged?;
    if let Program::Mpirun(arguments) = &launch.program {
        job.record.admission.programs = secmpi_stage::programs(job, plan.directory.as_deref(), arguments).await?;
    }
    sealing::prepare(job).await?;
    job.record.save()
}

async fn start_program(job: &Job, program: Program, is_detached: bool, signals: &mut Signals) -> Event {
    let terminal = console::window_size().filter(|_| job.record.has_terminal);
    tokio::select! {
        started = job.call(0, Run { program, terminal, is_detached }) => match started {
            Ok(()) => Event::Succeeded,
            Err(CallError::Refused(refusal)) => Event::Failed(format!("{}: {refusal}", job.name(0))),
            Err(error) => Event::NodeLost { node: 0, loss: job.loss_after(0, error) },
        },
        code = signals.interruption() => {
            job.tell_all(|| Stop);
            Event::Interrupted(code)
        }
    }
}

async fn detach(job: &Job, signals: &mut Signals) -> Exit {
    let id = job.record.short_id();
    let hand_over = async {
        console::print(&id)?;
        input::carry_detached(job).await
    };
    let code = tokio::select! {
        handed_over = hand_over => match handed_over {
            Ok(()) => 0,
            Err(error) => {
                note(format_args!("{error:#}"));
                1
            }
        },
        code = signals.interruption() => code,
    };
    match code {
        0 => note(format_args!("detached; for its output and results, run: secmpi attach {id}")),
        _ => driver::say_how_to_return(job),
    }
    Exit { code, is_kept: true, reason: Reason::Left(None) }
}
