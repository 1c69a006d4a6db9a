//! A volume whose store has been reached with its key.

use std::fs;

use anyhow::{Context, Result, anyhow, ensure};
use secmpi_store::history::{History, Snapshot};
use secmpi_store::{Address, Id, Location, Objects, Repository, Store, Ticket, Tree, Writer, upkeep};

use super::claim::{Claim, Purpose};
use super::known::{self, Known};

pub(super) struct Volume {
    pub id: Id,
    pub repository: Repository,
    pub objects: Objects,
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
        let password = Id::random().to_string();
        let repository = Repository::create(address.objects()?, &password)?;
        let first = upkeep::start(&repository, "create")?;
        Known::new(repository.key().clone(), password, first.pin()).keep(store, &excluding)
    }

    pub fn open(store: &Location, known: &Known) -> Result<Self> {
        let address = store.address()?;
        let objects = address.objects()?;
        Ok(Self { id: known.volume, repository: Repository::open(objects.clone(), &known.key)?, objects, address })
    }

    /// Whatever the store has, with no regard to the pin.
    pub fn unchecked_history(&self) -> Result<History> {
        History::read(&self.repository, Known::load(self.id)?.pin)
    }

    /// Checks the store against the pin, and moves that to the newest snapshot, which is returned too.
    pub fn history(&self) -> Result<(History, Snapshot)> {
        let known = Known::load(self.id)?;
        let history = History::read(&self.repository, known.pin)?;
        let newest = history.newest(known.pin).cloned().map_err(|cause| {
            anyhow!("{cause}\nrestore the store's files, or go on from what is left with `secmpi volume revert`")
        })?;
        known.advance(newest.pin())?;
        Ok((history, newest))
    }

    pub fn pin(&self, snapshot: Id) -> Result<Snapshot> {
        let snapshot = Snapshot::read(&self.repository, snapshot)?;
        Known::load(self.id)?.advance(snapshot.pin())?;
        Ok(snapshot)
    }

    pub fn ticket(&self, snapshot: Id, writer: Option<Writer>) -> Ticket {
        Ticket { address: self.address.clone(), key: self.repository.key().clone(), snapshot, writer }
    }

    pub fn store(&self, snapshot: Id, writer: Option<Writer>) -> Result<Store> {
        Store::open(self.objects.clone(), &self.ticket(snapshot, writer))
    }

    pub fn while_locked<T>(&self, purpose: Purpose, name: &str, work: impl FnOnce(&Claim) -> Result<T>) -> Result<T> {
        let claim = Claim::take(&self.repository, purpose, name, None)?;
        let (result, released) = (work(&claim), claim.release(&self.repository));
        result.and_then(|value| released.map(|()| value))
    }

    /// Reads the snapshot that `prefix` names, or else the newest.
    pub fn read<T>(&self, name: &str, prefix: Option<&str>, work: impl FnOnce(&Store) -> Result<T>) -> Result<T> {
        self.while_locked(Purpose::Read, name, |_| {
            let (history, newest) = self.history()?;
            work(&self.store(prefix.map_or(Ok(&newest), |prefix| history.find(prefix))?.id, None)?)
        })
    }

    /// Writes and pins a snapshot of the tree that `work` returns.
    pub fn change(&self, name: &str, work: impl FnOnce(&Store) -> Result<Tree>) -> Result<Snapshot> {
        self.while_locked(Purpose::Write, name, |claim| {
            let writer = claim.lock.map(|lock| Writer { lock, name: name.into() });
            let store = self.store(self.history()?.1.id, writer)?;
            self.pin(store.snapshot(work(&store)?)?)
        })
    }
}
