//! Taking a volume's lock, and telling whether its holder is dead.
//!
//! The lock is in the store, where colleagues see it. Its holder also keeps a file at home, which it locks while its
//! process lives, and which names the record of its job. So the same user on the same machine can tell for certain that
//! it is dead. Anybody else's lock is removed only by `secmpi volume unlock`.

use std::ffi::OsString;
use std::fmt;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use secmpi_store::lock::{self, Holder};
use secmpi_store::{Id, Repository};
use serde::{Deserialize, Serialize};

use super::known;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose<'a> {
    Read,
    Write,
    /// Only below this directory, which is a path from the volume's top.
    WriteBelow(&'a Path),
    Prune,
}

/// Another's lock is in the way.
#[derive(Debug)]
pub(crate) struct Locked {
    holder: Holder,
    /// It can be told from here that the holder has not died.
    is_alive: bool,
}

impl Locked {
    /// Who does what, such as `it is being written by job 1f0c33aa (me@desk, since 2026-01-05T10:00:00Z)`.
    pub fn cause(&self) -> String {
        let holder = &self.holder;
        let what = holder.directory.as_ref().map_or("it".into(), |directory| format!("{directory:?} in it"));
        let doing = if holder.writes || holder.exclusive { "written" } else { "read" };
        format!("{what} is being {doing} by {holder}")
    }

    pub fn remedy(&self) -> &'static str {
        if self.is_alive {
            "end it (with `secmpi stop`, if it is a job)"
        } else {
            "use `secmpi volume unlock` if it is dead"
        }
    }
}

impl fmt::Display for Locked {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: wait for that, or {}", self.cause(), self.remedy())
    }
}

impl std::error::Error for Locked {}

/// About a second. Those who wait for the same thing must not all try again at the same moment.
pub(crate) fn random_pause() -> Duration {
    Duration::from_millis(500 + 4 * u64::from(Id::random().0[0]))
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
    let file = File::open(&path).ok()?;
    let is_running = file.try_lock_shared().is_err();
    let mut record = Vec::new();
    // The file holds one path.
    file.take(libc::PATH_MAX as u64).read_to_end(&mut record).ok()?;
    let record = PathBuf::from(OsString::from_vec(record));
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
    // restic's locks have no token.
    if token != Id::default() {
        lock::release(repository, token)?;
    }
    remove_sign_of_life(token)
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
        let directory = if let Purpose::WriteBelow(directory) = purpose { Some(directory.to_owned()) } else { None };
        let holder = Holder {
            time: SystemTime::now().try_into()?,
            exclusive: purpose == Purpose::Prune,
            writes: purpose != Purpose::Read,
            is_writing_job: purpose != Purpose::Read && record.is_some(),
            directory,
            username: std::env::var("USER").unwrap_or_else(|_| rustix::process::getuid().as_raw().to_string()),
            pid: std::process::id(),
            name: Some(name.into()),
            token: Id::random(),
            ..Holder::default()
        }
        .on_host(&hostname());
        // A lock that is bound to be withdrawn would only be in the way of others.
        give_way(repository, &holder)?;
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

    /// The lock's present ID, unless it has been removed.
    pub fn find(&self, repository: &Repository) -> Result<Option<Id>> {
        Ok(lock::all(repository)?.iter().find(|(_, holder)| holder.token == self.token).map(|(lock, _)| *lock))
    }
}

fn give_way(repository: &Repository, holder: &Holder) -> Result<()> {
    for (lock, other) in lock::all(repository)?.into_iter().filter(|(_, other)| other.token != holder.token) {
        let prunes_beside_job = holder.exclusive && other.is_writing_job;
        match is_alive(&other) {
            Some(false) => drop(clear(repository, lock, other.token)),
            _ if prunes_beside_job || !holder.excludes(&other) => {}
            is_alive => return Err(Locked { holder: other, is_alive: is_alive.is_some() }.into()),
        }
    }
    Ok(())
}
