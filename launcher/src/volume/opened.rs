//! A volume whose store has been reached with its key.

use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError};

use anyhow::{Context, Result, bail, ensure};
use secmpi_store::history::{History, Newest, Snapshot};
use secmpi_store::lock::{self, Lock};
use secmpi_store::{Address, Id, Location, Repository, Retention, Roots, Store, Ticket, Writer, upkeep};

use super::claim::{Claim, Purpose};
use super::known::{self, Known};
use crate::console::note;

/// How often the snapshots are read before the store is taken to have lost one. Others may be adding and removing some.
const MAX_READINGS: usize = 3;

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
        History::read(&self.repository, &Known::load(self.id)?.pins())
    }

    /// Checks the store against the pins, and moves them to the newest state that will last. Also returns the newest.
    pub fn history(&self) -> Result<(History, Newest)> {
        let mut readings = 0;
        let (history, newest) = loop {
            let pins = Known::load(self.id)?.pins();
            let history = History::read(&self.repository, &pins)?;
            readings += 1;
            match history.newest(&pins) {
                Ok(newest) => break (history, newest),
                Err(cause) if readings == MAX_READINGS => {
                    bail!("{cause}\nrestore the store's files, or go on from what is left with `secmpi volume revert`")
                }
                Err(_) => {}
            }
        };
        if let Some(lasting) = history.newest_lasting() {
            let pins: Vec<_> = lasting.snapshots().map(Snapshot::pin).collect();
            let ancestors = history.ancestors(&lasting);
            Known::advance(self.id, &pins, |pin| ancestors.contains(&pin.snapshot))?;
        }
        Ok((history, newest))
    }

    pub fn pin(&self, snapshot: Id) -> Result<Snapshot> {
        let snapshot = Snapshot::read(&self.repository, snapshot)?;
        if !snapshot.is_aside && !snapshot.is_commit_of_directory() {
            // The writer of a whole volume has seen all that came before.
            let had_whole_volume = snapshot.directory.is_none();
            Known::advance(self.id, &[snapshot.pin()], |pin| {
                snapshot.has_parent(pin.snapshot) || had_whole_volume && pin.number < snapshot.number
            })?;
        }
        Ok(snapshot)
    }

    /// With it, a node can read the snapshot.
    pub fn ticket(&self, snapshot: Id) -> Ticket {
        Ticket {
            address: self.address.clone(),
            key: self.repository.key().clone(),
            snapshot,
            other_snapshots: Vec::new(),
            staged: None,
            writer: None,
            readers_lock: None,
        }
    }

    pub fn store(&self, state: Newest, writer: Option<Writer>) -> Result<Store> {
        Store::at(&self.repository, state, writer)
    }

    /// Release 0.2.0 kept no record of inputs. All that it had stored before the volume's first job is the owner's.
    pub fn roots_with_inputs(&self, store: &Store) -> Result<Roots> {
        let roots = store.roots();
        if roots.inputs.is_some() {
            return Ok(roots);
        }
        let is_owners = |(number, snapshot): &(u64, &Snapshot)| {
            snapshot.number == *number && ["create", "put", "rm"].contains(&snapshot.name.as_str())
        };
        let history = self.unchecked_history()?;
        let before_any_job = (1..).zip(&history.snapshots).take_while(is_owners).last();
        Ok(Roots { inputs: before_any_job.map(|(_, snapshot)| snapshot.root), ..roots })
    }

    pub fn while_locked<T>(&self, purpose: Purpose, name: &str, work: impl FnOnce(&Claim) -> Result<T>) -> Result<T> {
        self.while_holding(Claim::take(&self.repository, purpose, name, None)?, work)
    }

    /// Keeps the lock fresh during `work`, and then releases it.
    pub fn while_holding<T>(&self, claim: Claim, work: impl FnOnce(&Claim) -> Result<T>) -> Result<T> {
        let outcome = match claim.lock {
            Some(lock) => self.while_refreshing(lock, || work(&claim)),
            None => work(&claim),
        };
        let released = claim.release(&self.repository);
        outcome.and_then(|value| released.map(|()| value))
    }

    pub fn while_refreshing<T>(&self, lock: Id, work: impl FnOnce() -> Result<T>) -> Result<T> {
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
            work()
        })
    }

    /// Reads the snapshot that `prefix` names, or else the newest.
    pub fn read<T>(&self, name: &str, prefix: Option<&str>, work: impl FnOnce(Store) -> Result<T>) -> Result<T> {
        self.while_locked(Purpose::Read, name, |_| {
            let (history, newest) = self.history()?;
            let state = match prefix {
                Some(prefix) => history.find(prefix)?.clone().into(),
                None => newest,
            };
            work(self.store(state, None)?)
        })
    }

    /// Writes and pins a snapshot of the trees that `work` returns. It is an error if any of its data has left the store.
    pub fn change(&self, name: &str, work: impl FnOnce(&Store, Roots) -> Result<Roots>) -> Result<Snapshot> {
        self.while_locked(Purpose::Write, name, |claim| {
            let writer = claim.lock.map(|lock| Writer { lock, name: name.into() });
            let (_, newest) = self.history()?;
            let store = self.store(newest, writer)?;
            let roots = work(&store, self.roots_with_inputs(&store)?)?;
            let snapshot = self.pin(store.save_with_inputs(roots, Retention::UntilPruned)?)?;
            if let Some(loss) = store.find_missing_data()? {
                bail!(loss);
            }
            Ok(snapshot)
        })
    }
}
