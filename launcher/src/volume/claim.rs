//! Taking a volume's lock, and telling whether its holder is dead.
//!
//! The lock is in the store, where colleagues see it. Its holder also keeps a file at home, which it locks while its
//! process lives, and which names the record of its job. So the same user on the same machine can tell for certain that
//! it is dead. Anybody else's lock is removed only by `secmpi volume unlock`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use secmpi_store::lock::{self, Holder};
use secmpi_store::{Id, Repository};
use serde::{Deserialize, Serialize};

use super::known;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Read,
    Write,
    Prune,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Claim {
    /// As it was taken; a refresh gives it another ID. A reader goes without one where it cannot write.
    pub lock: Option<Id>,
    token: Id,
    #[serde(skip)]
    _alive: Option<Arc<File>>,
}

fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

fn sign_of_life(token: Id) -> Result<PathBuf> {
    Ok(known::directory()?.join(format!("{token}.holder")))
}

/// `None` if that cannot be told from here.
pub(super) fn is_alive(holder: &Holder) -> Option<bool> {
    // A home may be shared by machines that do not share its locks.
    let path = sign_of_life(holder.token).ok().filter(|_| holder.host() == hostname())?;
    let is_running = File::open(&path).ok()?.try_lock_shared().is_err();
    let record = PathBuf::from(OsString::from_vec(fs::read(&path).ok()?));
    Some(is_running || record.try_exists().ok()?)
}

fn remove_sign_of_life(token: Id) -> Result<()> {
    // There is none if the holder was on another machine.
    let _ = fs::remove_file(sign_of_life(token)?);
    Ok(())
}

/// Removes somebody else's lock.
pub(super) fn clear(repository: &Repository, lock: Id, token: Id) -> Result<()> {
    lock::remove(repository, lock)?;
    remove_sign_of_life(token)
}

pub(super) fn is_job_writing(repository: &Repository) -> Result<bool> {
    Ok(lock::all(repository)?.iter().any(|(_, holder)| holder.is_writing_job))
}

pub(super) fn has_writer(repository: &Repository) -> Result<bool> {
    Ok(lock::all(repository)?.iter().any(|(_, holder)| holder.writes))
}

/// For a `prune` that cannot take its lock yet.
pub(super) fn ensure_prune_may_run(repository: &Repository) -> Result<()> {
    give_way(repository, &Holder { exclusive: true, token: Id::random(), ..Holder::default() })
}

impl Claim {
    /// It stands until it is released, or this process has ended and there is no file `record`.
    pub fn take(repository: &Repository, purpose: Purpose, name: &str, record: Option<&Path>) -> Result<Self> {
        let holder = Holder {
            time: SystemTime::now().try_into()?,
            exclusive: purpose == Purpose::Prune,
            writes: purpose != Purpose::Read,
            is_writing_job: purpose == Purpose::Write && record.is_some(),
            username: std::env::var("USER").unwrap_or_else(|_| rustix::process::getuid().as_raw().to_string()),
            pid: std::process::id(),
            name: Some(name.into()),
            token: Id::random(),
            ..Holder::default()
        }
        .on_host(&hostname());
        let path = sign_of_life(holder.token)?;
        let show_life = || {
            let mut file = File::create_new(&path)?;
            file.lock()?;
            file.write_all(record.map(std::path::absolute).transpose()?.unwrap_or_default().as_os_str().as_bytes())?;
            file.sync_data().map(|()| file)
        };
        let alive = show_life().with_context(|| format!("cannot write {}", path.display()))?;
        let mut claim = Self { lock: None, token: holder.token, _alive: Some(Arc::new(alive)) };
        let taken = match lock::add(repository, &holder) {
            Err(error) if holder.writes => Err(error),
            added => {
                claim.lock = added.ok();
                give_way(repository, &holder)
            }
        };
        taken.inspect_err(|_| drop(claim.release(repository)))?;
        Ok(claim)
    }

    pub fn release(&self, repository: &Repository) -> Result<()> {
        if let Some(lock) = self.lock {
            // By its ID, it goes even if it cannot be read.
            lock::remove(repository, lock)?;
            lock::release(repository, self.token)?;
        }
        remove_sign_of_life(self.token)
    }

    pub fn stands(&self, repository: &Repository) -> Result<bool> {
        Ok(lock::all(repository)?.iter().any(|(_, holder)| holder.token == self.token))
    }
}

fn give_way(repository: &Repository, holder: &Holder) -> Result<()> {
    for (lock, other) in lock::all(repository)?.into_iter().filter(|(_, other)| other.token != holder.token) {
        let doing = if other.writes || other.exclusive { "written" } else { "read" };
        let prunes_beside_job = holder.exclusive && other.is_writing_job;
        match is_alive(&other) {
            Some(false) => drop(clear(repository, lock, other.token)),
            _ if prunes_beside_job || !holder.excludes(&other) => {}
            Some(true) => bail!("it is being {doing} by {other}: wait for that, or end it (a job with `secmpi stop`)"),
            None => {
                bail!("it is being {doing} by {other}: wait for that, or if it is dead, use `secmpi volume unlock`")
            }
        }
    }
    Ok(())
}
