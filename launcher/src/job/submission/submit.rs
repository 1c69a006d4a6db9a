//! `secmpi run --slurm`: submitting, and starting each task's job when its allocation begins.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use secmpi_attest::Policy;
use secmpi_node::driver::{Exit, Reason};
use secmpi_node::verdict::Abort;
use secmpi_proto::gateway::{DIRECTORY_PREFIX, Describe, Submit, Task};
use secmpi_proto::request::Refusal;
use secmpi_proto::status::status_of_signal;
use secmpi_proto::text::counted;
use secmpi_store::{Access, Location};
use secmpi_wire::{Assurance, JobId};
use tokio::task::spawn_blocking;

use super::record::{self, Submission, Waiter};
use super::{background, queue};
use crate::console::{self, block_on, note};
use crate::job::launch::{Launch, launch};
use crate::job::options::Options;
use crate::job::signals::Signals;
use crate::job::{self, enrol};
use crate::nodes::{Allocation, Gateway, Nodes, StartedAllocation};
use crate::receipt;
use crate::vm::submitted::SubmittedVms;
use crate::volume::{Lease, Locked};

/// Below the user's home on the cluster.
const DEFAULT_STORAGE: &str = ".local/state/secmpi";

/// A job that this process waits for.
struct Awaited {
    submission: Submission,
    /// It is made before the job is submitted, so that no Ctrl-C is missed.
    signals: Signals,
    waiter: Waiter,
}

/// What all tasks of one submission share.
struct Tasks<'a> {
    request: &'a Launch,
    policy: Policy,
    /// With `--image`. The VMs then bring their own policy.
    vms: Option<SubmittedVms>,
    is_background: bool,
    /// Of an array, only the first task that still waits says what Slurm says of it.
    waiting: RefCell<BTreeSet<Option<u32>>>,
}

pub(in crate::job) fn run(mut request: Launch, login: &str) -> Result<ExitCode> {
    let awaited_submission = background::awaited_submission();
    request.options.detach |= awaited_submission.is_some();
    let options = &request.options;
    let policy = options.nodes.load_policy()?;
    check_options(options, &policy)?;
    let sbatch_words = options.slurm.sbatch_words()?;
    let own_policy = options.nodes.policy.is_some().then(|| policy.clone());
    let vms = SubmittedVms::check(&options.slurm.vms, own_policy, options.nodes.agent.is_none())?;
    let gateway = Gateway::new(login, options.nodes.rsh.as_deref(), options.nodes.agent.as_deref())?;
    if options.slurm.array.is_some() {
        // One input cannot be shared out among the tasks, so each has none, as under sbatch.
        rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    }
    enrol::allow_all_descriptors();

    let tasks = Tasks {
        request: &request,
        policy,
        vms,
        is_background: awaited_submission.is_some(),
        waiting: RefCell::default(),
    };
    block_on(async {
        let login_node = gateway.call(Describe).await?;
        let awaited = match awaited_submission {
            Some(directory) => take_over(&directory)?,
            None => submit(&request, &gateway, &login_node.home, sbatch_words).await?,
        };
        if options.detach && !tasks.is_background {
            return leave_to_the_background(awaited).await;
        }
        let codes = join_all(awaited.into_iter().map(|awaited| tasks.see_to(awaited))).await;
        if options.slurm.array.is_some() {
            let succeeded = codes.iter().filter(|&&code| code == 0).count();
            note(format_args!("{succeeded} of {} ended with status 0", counted(codes.len(), "task")));
        }
        Ok(codes.into_iter().max().unwrap_or(0).into())
    })
}

fn check_options(options: &Options, policy: &Policy) -> Result<()> {
    let has_vms = options.slurm.vms.image.is_some();
    ensure!(
        has_vms || policy.minimum() < Assurance::Confidential,
        "the policy asks for the level confidential, which an agent that Slurm starts cannot reach: give a --policy \
         that its nodes can meet, such as `unattested`, or run the job in enclave VMs with --image"
    );
    ensure!(
        !has_vms || options.ports.is_none(),
        "--ports cannot be used with --image, since each VM gets a block of 257 ports from 7420 up: leave --ports out"
    );
    ensure!(
        !has_vms || options.fabric.is_none(),
        "--fabric cannot be used with --image, since its VMs have no network adapter for a fabric: leave --fabric out"
    );
    ensure!(options.capture.is_none(), "--capture needs --local; on real nodes, use tcpdump");
    Ok(())
}

/// Opens the volume as a job that reads it would, so that a wrong store or key shows now, and not after the queue.
async fn check_volume(location: Location) -> Result<()> {
    let open = move || {
        let trial = JobId::random();
        match Lease::take(&location, Access::Read, None, trial, &job::record::path(trial)?) {
            Ok(lease) => lease.release().map(drop),
            // Store and key are right, and the lock may be gone when the job starts.
            Err(error) if error.is::<Locked>() => Ok(()),
            Err(error) => Err(error),
        }
    };
    spawn_blocking(open).await?.context("the job was not submitted")
}

async fn submit(request: &Launch, gateway: &Gateway, home: &Path, sbatch_words: Vec<String>) -> Result<Vec<Awaited>> {
    let options = &request.options;
    if let Some(location) = &options.volume {
        check_volume(location.clone()).await?;
    }
    let storage = options.slurm.storage.as_deref().unwrap_or(DEFAULT_STORAGE.as_ref());
    let storage = home.join(storage.strip_prefix("~").unwrap_or(storage));
    let directory = storage.join(format!("{DIRECTORY_PREFIX}{:.16}", JobId::random()));
    let array_indices = options.slurm.array.as_ref().map(|array| array.indices.clone()).unwrap_or_default();
    let indices = if array_indices.is_empty() { vec![None] } else { array_indices.iter().copied().map(Some).collect() };

    let invocation = background::this_invocation()?;
    let submitted = receipt::now();
    let mut awaited = Vec::new();
    for array_index in indices {
        let submission = Submission {
            version: record::VERSION,
            id: JobId::random(),
            submitted: submitted.clone(),
            allocation: Allocation {
                gateway: gateway.clone(),
                task: Task { submission: directory.clone(), array_index },
            },
            invocation: invocation.clone(),
            failure: None,
        };
        let waiter = Waiter::take(submission.id).await?;
        let signals = Signals::new()?;
        submission.save()?;
        awaited.push(Awaited { submission, signals, waiter });
    }

    let request = Submit {
        submission: directory,
        array_indices,
        options: sbatch_words,
        owner: secmpi_config::owner_key()?.public(),
        patience: options.patience,
        ports: options.ports.map(|ports| ports.to_string()),
        has_vms: options.slurm.vms.image.is_some(),
    };
    match gateway.call(request).await {
        Ok(submitted) => {
            note(&submitted.warnings);
            note(format_args!("submitted Slurm job {} on {}", submitted.slurm_job, gateway.destination));
        }
        Err(error) if error.is::<Refusal>() => {
            awaited.iter().for_each(|awaited| Submission::forget(awaited.submission.id));
            return Err(error);
        }
        Err(error) => note(format_args!("{error:#}; the queue will show whether the job was submitted")),
    }
    Ok(awaited)
}

/// Takes the tasks of a submission that nobody waits for.
fn take_over(directory: &Path) -> Result<Vec<Awaited>> {
    let mut awaited = Vec::new();
    for submission in Submission::all("")? {
        if submission.allocation.task.submission == directory
            && submission.failure.is_none()
            && let Some(waiter) = Waiter::try_take(submission.id)?
        {
            awaited.push(Awaited { submission, signals: Signals::new()?, waiter });
        }
    }
    background::report_ready(&Vec::from_iter(awaited.iter().map(|awaited| awaited.submission.id)))?;
    Ok(awaited)
}

async fn leave_to_the_background(awaited: Vec<Awaited>) -> Result<ExitCode> {
    let submissions = Vec::from_iter(awaited.into_iter().map(|awaited| awaited.submission));
    for submission in &submissions {
        console::print(&submission.short_id())?;
    }
    let id = if let [only] = &submissions[..] { only.short_id() } else { "ID".into() };
    let advice =
        || format!("the job is queued: wait for it with `secmpi attach {id}`, or end it with `secmpi stop {id}`");
    let process = background::start(&submissions[0]).await.with_context(advice)?;
    note(format_args!(
        "process {process} waits for the start; this machine must be on then, and able to log in\n\
         for the output and results, run: secmpi attach {id}"
    ));
    Ok(ExitCode::SUCCESS)
}

impl Tasks<'_> {
    /// Returns the task's exit status.
    async fn see_to(&self, awaited: Awaited) -> u8 {
        let Awaited { submission, mut signals, waiter: _waiter } = awaited;
        let index = submission.allocation.task.array_index;
        self.waiting.borrow_mut().insert(index);
        let is_shown = || self.waiting.borrow().first() == Some(&index);
        let started = tokio::select! {
            biased;
            code = signals.interruption() => Err(Abort { why: "the job was interrupted".into(), code }),
            started = queue::await_agents(&submission.allocation, self.request.options.patience, is_shown) => {
                started.map_err(|error| Abort::failure(format!("{error:#}")))
            }
        };
        self.waiting.borrow_mut().remove(&index);

        let launched = match started {
            Ok(started) => {
                let launched = self.launch(&submission, started, &mut signals).await;
                launched.map_err(|error| Abort::failure(format!("{error:#}")))
            }
            Err(abort) => Err(abort),
        };
        let abort = match launched {
            Ok(Exit { reason: Reason::Abandoned(abort), is_kept: false, .. }) => abort,
            Ok(exit) => return exit.code,
            Err(abort) if self.keeps_its_place(&abort) => {
                let id = submission.short_id();
                note(format_args!("the job stays queued, and starts only if `secmpi attach {id}` waits for it"));
                return abort.code;
            }
            Err(abort) => {
                note(&abort.why);
                abort
            }
        };
        self.give_up(submission, &abort, &mut signals).await;
        abort.code
    }

    /// A terminal that closes, or a machine that shuts down, is no wish to lose a place in the queue.
    fn keeps_its_place(&self, abort: &Abort) -> bool {
        let is_shutdown = self.is_background && abort.code == status_of_signal(libc::SIGTERM);
        is_shutdown || abort.code == status_of_signal(libc::SIGHUP)
    }

    async fn launch(
        &self,
        submission: &Submission,
        mut started: StartedAllocation,
        signals: &mut Signals,
    ) -> Result<Exit> {
        let mut request = self.request.clone();
        let index = submission.allocation.task.array_index;
        let size = counted(started.targets.len(), "node");
        match index {
            Some(index) => {
                request.options.fill_in_array_index(index);
                note(format_args!("task {index} has started on {size}, as job {}", submission.short_id()));
            }
            None => note(format_args!("the allocation has started on {size}")),
        }
        let policy = match &self.vms {
            None => self.policy.clone(),
            Some(vms) => tokio::select! {
                policy = vms.boot(&submission.allocation, &mut started, request.options.patience) => policy?,
                code = signals.interruption() => {
                    let abort = Abort { why: "the job was interrupted while its VMs were starting".into(), code };
                    note(&abort.why);
                    return Ok(Exit { code, is_kept: false, reason: Reason::Abandoned(abort) });
                }
            },
        };
        let nodes = Nodes::submitted(submission.id, index, started, policy);
        let links = enrol::links(secmpi_config::owner_key()?, &request.options, &nodes)?;
        Ok(launch(request, &nodes, &links, signals).await)
    }

    /// Ends the allocation of a job that will never start. The record stays if the user has yet to hear of that.
    async fn give_up(&self, mut submission: Submission, abort: &Abort, signals: &mut Signals) {
        let removed = tokio::select! {
            removed = submission.allocation.remove(false) => removed,
            () = signals.another_interruption() => Err(anyhow::anyhow!("interrupted before the Slurm job was cancelled")),
        };
        if let Err(error) = &removed {
            note(format_args!("{error:#}\nend it with `secmpi stop {}`", submission.short_id()));
        }
        if removed.is_ok() && !self.is_background {
            return Submission::forget(submission.id);
        }
        submission.failure = Some(abort.why.clone());
        if let Err(error) = submission.save() {
            note(format_args!("warning: {error:#}"));
        }
    }
}
