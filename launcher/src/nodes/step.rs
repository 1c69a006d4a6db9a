//! Starting the agents of a Slurm allocation in one step.
//!
//! Slurm sends a step's input to all of its tasks, so that cannot carry their sessions. Each agent says where it listens.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use secmpi_proto::liveness::Loss;
use secmpi_proto::login::{Announcement, FAILED};
use tokio::process::Command;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::bootstrap;
use super::greeting::{ANSWER_LIMIT, next_of_ours};
use super::login::{Logins, spawn};

/// A job asks for all of its nodes within this time.
const GATHERING: Duration = Duration::from_millis(50);

type Waiting = HashMap<String, oneshot::Sender<Result<Announcement, Loss>>>;

/// The hosts that wait for a step, for each part of the allocation.
#[derive(Clone, Default)]
pub(super) struct Steps(Arc<Mutex<HashMap<Option<usize>, Waiting>>>);

impl Steps {
    /// Starts the agent on `host`, together with all others that are asked for now. `srun` gives the command for them.
    pub async fn start(
        &self,
        host: &str,
        part: Option<usize>,
        logins: &Logins,
        srun: impl FnOnce(&[String]) -> Result<Command> + Send + 'static,
    ) -> Result<Announcement, Loss> {
        let (sender, announcement) = oneshot::channel();
        if self.with(part, |waiting| waiting.insert(host.into(), sender).is_none() && waiting.len() == 1) {
            let (steps, logins) = (self.clone(), logins.clone());
            tokio::spawn(async move {
                sleep(GATHERING).await;
                let mut waiting = steps.with(part, std::mem::take);
                let hosts = Vec::from_iter(waiting.keys().cloned());
                if let Err(error) = async { run(srun(&hosts)?, &logins, &mut waiting).await }.await {
                    let miss = Loss::Unreachable(format!("srun did not start the agent: {error:#}"));
                    waiting.into_values().for_each(|sender| drop(sender.send(Err(miss.clone()))));
                }
            });
        }
        announcement.await.unwrap_or_else(|_| Err(Loss::Unreachable("it is named twice".into())))
    }

    fn with<T>(&self, part: Option<usize>, change: impl FnOnce(&mut Waiting) -> T) -> T {
        change(self.0.lock().expect("nothing panics while it holds the steps").entry(part).or_default())
    }
}

/// Nodes that lack the agent ask for the same files in the same order, and get each together.
async fn run(mut srun: Command, logins: &Logins, waiting: &mut Waiting) -> Result<()> {
    let (child, mut input, mut output, errors) = spawn(&mut srun)?;
    logins.add("Slurm", child, errors);
    let (mut wanted, mut asking) = (None, 0);
    while !waiting.is_empty() {
        let line = timeout(ANSWER_LIMIT, next_of_ours(&mut output)).await.context("no answer")?.context("it ended")?;
        ensure!(line != FAILED, "it failed on a node");
        if let Some(announcement) = Announcement::parse(&line) {
            waiting.remove(&announcement.node).map(|sender| sender.send(Ok(announcement)));
        } else if let Some(file) = bootstrap::wanted(&line) {
            (wanted, asking) = (Some(file), asking + 1);
        }
        if let Some(file) = wanted.take_if(|_| asking == waiting.len()) {
            bootstrap::send(file, &mut input).await?;
            asking = 0;
        }
    }
    // srun must always be able to write.
    tokio::spawn(async move { tokio::io::copy(&mut output, &mut tokio::io::sink()).await });
    Ok(())
}
