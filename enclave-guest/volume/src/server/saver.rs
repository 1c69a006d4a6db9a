//! When the tree goes to the store: as a snapshot at intervals and at the job's end, and as a commit for `fsync`.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use secmpi_store::Retention;
use tokio::sync::{Mutex, Notify, oneshot};
use tokio::time::{sleep, timeout};

use super::cut::Cut;
use super::report::Trouble;
use super::state::State;
use super::storage::{RETRY, describe_failure};
use crate::messages::{ROOT, Time};

/// A snapshot is late once it has taken a whole interval, but never before this.
const MIN_LATENESS: Duration = Duration::from_secs(5);

pub(super) struct Saver {
    state: Rc<State>,
    /// Held while a snapshot or commit is made.
    turn: Mutex<()>,
    /// Every change up to this time is in the store.
    durable_until: Cell<Time>,
    /// The last thing saved was a commit, so the next snapshot is needed even if nothing changes.
    has_commit: Cell<bool>,
    /// What was staged in is in no snapshot or commit yet.
    has_unsaved_inputs: Cell<bool>,
    /// `fsync` leaves the saving to the next snapshot.
    has_lazy_fsync: bool,
    /// The calls of `fsync` that the next commit answers. The error is an `errno`.
    waiting: RefCell<Vec<oneshot::Sender<Result<(), i32>>>>,
    commit_wanted: Notify,
}

impl Saver {
    pub fn new(state: Rc<State>, is_staged: bool, has_lazy_fsync: bool) -> Self {
        let now = state.files.borrow_mut().tree.now();
        Self {
            state,
            turn: Mutex::default(),
            durable_until: Cell::new(now),
            has_commit: Cell::new(false),
            has_unsaved_inputs: Cell::new(is_staged),
            has_lazy_fsync,
            waiting: RefCell::default(),
            commit_wanted: Notify::new(),
        }
    }

    /// Returns once a change that was made at this time is in the store. The error is an `errno`.
    pub async fn make_durable(&self, changed: Time) -> Result<(), i32> {
        let is_durable = changed <= self.durable_until.get() && !self.has_unsaved_inputs.get();
        if is_durable || self.has_lazy_fsync || !self.state.files.borrow().tree.is_writable {
            return Ok(());
        }
        let (sender, outcome) = oneshot::channel();
        self.waiting.borrow_mut().push(sender);
        self.commit_wanted.notify_one();
        outcome.await.unwrap_or(Err(libc::EIO))
    }

    /// Makes one commit at a time, for all who have asked since the last one began. It never returns.
    pub async fn make_commits(&self) {
        loop {
            self.commit_wanted.notified().await;
            let callers = self.waiting.take();
            if callers.is_empty() {
                continue;
            }
            let outcome = self.commit().await;
            for caller in callers {
                // A caller whose node is lost no longer listens.
                let _ = caller.send(outcome);
            }
        }
    }

    async fn commit(&self) -> Result<(), i32> {
        let storage = &self.state.storage;
        while self.save(Retention::UntilReplaced).await.is_err() {
            if let Some(errno) = storage.refusal() {
                storage.report.fail(|| format!("an fsync in the volume was refused: {}", storage.report.trouble()));
                return Err(errno);
            }
            sleep(RETRY).await;
        }
        if self.state.is_torn.get() { Err(libc::EIO) } else { Ok(()) }
    }

    /// It never returns.
    pub async fn take_snapshots(&self, interval: Duration) {
        let report = &self.state.storage.report;
        let allowed = interval.max(MIN_LATENESS);
        loop {
            sleep(interval).await;
            let mut snapshot = pin!(self.save(Retention::UntilPruned));
            let outcome = match timeout(allowed, &mut snapshot).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    report.set_trouble(Trouble::SnapshotLate, Some(self.describe_delay(allowed)));
                    snapshot.await
                }
            };
            report.set_trouble(Trouble::SnapshotLate, None);
            if let Err(error) = outcome {
                // The owner has been told, and the next interval brings another attempt.
                tracing::warn!("cannot take a snapshot: {error:#}");
            }
        }
    }

    fn describe_delay(&self, delay: Duration) -> String {
        let cause = match self.state.node_still_writing() {
            Some(node) => format!("node {node} to finish its writes"),
            None => "the store".into(),
        };
        format!("a snapshot is {} s late: it waits for {cause}", delay.as_secs())
    }

    /// Takes the job's last snapshot, and fails the job unless that is whole and is the volume's newest.
    pub async fn finish(&self) -> Result<()> {
        self.save(Retention::UntilPruned).await.map_err(|error| anyhow!(describe_failure(&error)))?;
        let storage = &self.state.storage;
        if let Some(loss) = storage.call(|store| store.find_missing_data()).await? {
            storage.report.fail_also(loss);
        }
        if let Some(snapshot) = storage.call(|store| Ok(store.snapshot_set_aside())).await? {
            storage.report.fail_also(format!(
                "the job lost its lock on the volume, so its work was set aside as snapshot {snapshot:.8}: make that \
                 the newest with `secmpi volume revert STORE {snapshot:.8}`, or copy files from it with \
                 `secmpi volume get --snapshot {snapshot:.8}`"
            ));
        }
        Ok(())
    }

    async fn save(&self, retention: Retention) -> Result<()> {
        let _turn = self.turn.lock().await;
        let is_commit = retention == Retention::UntilReplaced;
        let is_unchanged = self.state.files.borrow().tree.saved(ROOT).is_some() && !self.has_unsaved_inputs.get();
        let must_replace_commit = self.has_commit.get() && !is_commit;
        if is_unchanged && !must_replace_commit {
            self.durable_until.set(self.state.files.borrow_mut().tree.now());
            return Ok(());
        }

        let pause = self.state.pause_writes().await;
        if self.state.is_torn.get() {
            return Ok(());
        }
        let cut = Cut::of(&self.state.files.borrow().tree);
        let time_of_cut = self.state.files.borrow_mut().tree.now();
        drop(pause);

        let storage = &self.state.storage;
        let write = async {
            storage.store_all(cut.dirty_blocks()).await?;
            let cut = cut.into_chunks();
            storage.call(move |store| cut.write(store, retention)).await
        };
        let written = write.await;
        storage.note_outcome(&written);
        let (snapshot, directories) = written?;
        directories.note_in(&mut self.state.files.borrow_mut().tree);
        self.durable_until.set(time_of_cut);
        self.has_commit.set(is_commit);
        self.has_unsaved_inputs.set(false);
        // The owner pins what it is told of, and a commit will not stay.
        if !is_commit {
            storage.report.set_snapshot(snapshot);
        }
        if storage.call(|store| Ok(store.snapshot_set_aside())).await?.is_some() {
            let trouble = "the job has lost its lock on the volume, so its snapshots are set aside";
            storage.report.set_trouble(Trouble::LockLost, Some(trouble.into()));
        }
        Ok(())
    }
}
