//! A volume whose store has been reached with its key.

use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use secmpi_store::history::{History, Snapshot};
use secmpi_store::lock::{self, Lock};
use secmpi_store::{Address, Id, Location, Repository, Retention, Store, Ticket, Tree, Writer, upkeep};

use super::claim::{Claim, Purpose};
use super::known::{self, Known};
use crate::console::note;

pub(super) struct Volume {
    pub id: Id,
    pub repository: Repository,
    address: Address,
}

impl Volume {
    pub fn create(store: &Location) -> Result<()> {
        let (excluding, address) = (known::exclude_others()?, store.address()?);
        if let Location::Directory(path) = store {
            fs::create_dir_all(path).context("cannot make the directory")?;
            let is_empty = fs::read_dir(path)?.flatten().all(|entry| entry.file_name() == "lost+found");
            ensure!(is_empty, "the directory is not empty: name a new one, and add files with `secmpi volume put`");
        }
        if let Location::Ssh(place) = store {
            crate::nodes::make_store(place)?;
        }
        let password = Id::random().to_string();
        let repository = Repository::create(address.objects()?, &password)?;
        let first = upkeep::start(&repository, "create")?;
        Known::new(repository.key().clone(), password, first.pin()).keep(store, &excluding)
    }

    pub fn open(store: &Location, known: &Known) -> Result<Self> {
        let address = store.address()?;
        let repository = Repository::open(address.objects()?, &known.key)?;
        Ok(Self { id: known.volume, repository, address })
    }

    /// Whatever the store has, with no regard to the pin.
    pub fn unchecked_history(&self) -> Result<History> {
        History::read(&self.repository, Known::load(self.id)?.pin)
    }

    /// Checks the store against the pin, and moves that to the newest snapshot that will last. Also returns the newest.
    pub fn history(&self) -> Result<(History, Snapshot)> {
        let known = Known::load(self.id)?;
        let history = History::read(&self.repository, known.pin)?;
        let newest = history.newest(known.pin).cloned().map_err(|cause| {
            anyhow!("{cause}\nrestore the store's files, or go on from what is left with `secmpi volume revert`")
        })?;
        if let Some(lasting) = history.newest_lasting() {
            known.advance(lasting.pin())?;
        }
        Ok((history, newest))
    }

    pub fn pin(&self, snapshot: Id) -> Result<Snapshot> {
        let snapshot = Snapshot::read(&self.repository, snapshot)?;
        if !snapshot.is_aside {
            Known::load(self.id)?.advance(snapshot.pin())?;
        }
        Ok(snapshot)
    }

    pub fn ticket(&self, snapshot: Id, writer: Option<Writer>) -> Ticket {
        Ticket { address: self.address.clone(), key: self.repository.key().clone(), snapshot, writer }
    }

    pub fn store(&self, snapshot: &Snapshot, writer: Option<Writer>) -> Result<Store> {
        Store::at(&self.repository, snapshot.clone(), writer)
    }

    pub fn while_locked<T>(&self, purpose: Purpose, name: &str, work: impl FnOnce(&Claim) -> Result<T>) -> Result<T> {
        self.while_holding(Claim::take(&self.repository, purpose, name, None)?, work)
    }

    /// Keeps the lock fresh during `work`, and then releases it.
    pub fn while_holding<T>(&self, claim: Claim, work: impl FnOnce(&Claim) -> Result<T>) -> Result<T> {
        let work_and_refresh = || {
            let Some(lock) = claim.lock else { return work(&claim) };
            let lock = Lock::adopt(&self.repository, lock)?;
            std::thread::scope(|scope| {
                let (_working, work_ended) = mpsc::channel::<()>();
                scope.spawn(move || {
                    while work_ended.recv_timeout(lock::REFRESH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                        if let Err(error) = lock.refresh() {
                            note(format_args!("warning: cannot refresh the volume's lock: {error:#}"));
                        }
                    }
                });
                work(&claim)
            })
        };
        let outcome = work_and_refresh();
        let released = claim.release(&self.repository);
        outcome.and_then(|value| released.map(|()| value))
    }

    /// Reads the snapshot that `prefix` names, or else the newest.
    pub fn read<T>(&self, name: &str, prefix: Option<&str>, work: impl FnOnce(Store) -> Result<T>) -> Result<T> {
        self.while_locked(Purpose::Read, name, |_| {
            let (history, newest) = self.history()?;
            let snapshot = prefix.map_or(Ok(&newest), |prefix| history.find(prefix))?;
            work(self.store(snapshot, None)?)
        })
    }

    /// Writes and pins a snapshot of the tree that `work` returns. It is an error if any of its data has left the store.
    pub fn change(&self, name: &str, work: impl FnOnce(&Store) -> Result<Tree>) -> Result<Snapshot> {
        self.while_locked(Purpose::Write, name, |claim| {
            let writer = claim.lock.map(|lock| Writer { lock, name: name.into() });
            let (_, newest) = self.history()?;
            let store = self.store(&newest, writer)?;
            let snapshot = self.pin(store.save(work(&store)?, Retention::UntilPruned)?)?;
            if let Some(loss) = store.find_missing_data()? {
                bail!(loss);
            }
            Ok(snapshot)
        })
    }
}
