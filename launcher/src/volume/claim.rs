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
    /// A reader goes without one where it cannot write.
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
    let path = sign_of_life(holder.token).ok().filter(|_| holder.hostname == hostname())?;
    let is_running = File::open(&path).ok()?.try_lock_shared().is_err();
    let record = PathBuf::from(OsString::from_vec(fs::read(&path).ok()?));
    Some(is_running || record.try_exists().ok()?)
}

pub(super) fn clear(repository: &Repository, lock: Option<Id>, token: Id) -> Result<()> {
    lock.map_or(Ok(()), |lock| lock::remove(repository, lock))?;
    let _ = fs::remove_file(sign_of_life(token)?);
    Ok(())
}

impl Claim {
    /// It stands until it is released, or this process has ended and there is no file `record`.
    pub fn take(repository: &Repository, purpose: Purpose, name: &str, record: Option<&Path>) -> Result<Self> {
        let holder = Holder {
            time: SystemTime::now().try_into()?,
            exclusive: purpose == Purpose::Prune,
            writes: purpose != Purpose::Read,
            hostname: hostname(),
            username: std::env::var("USER").unwrap_or_else(|_| rustix::process::getuid().as_raw().to_string()),
            pid: std::process::id(),
            name: Some(name.into()),
            token: Id::random(),
        };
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
        clear(repository, self.lock, self.token)
    }
}

fn give_way(repository: &Repository, holder: &Holder) -> Result<()> {
    for (lock, other) in lock::all(repository)?.into_iter().filter(|(_, other)| other.token != holder.token) {
        let doing = if other.writes || other.exclusive { "written" } else { "read" };
        match is_alive(&other) {
            Some(false) => drop(clear(repository, Some(lock), other.token)),
            _ if !holder.excludes(&other) => {}
            Some(true) => bail!("it is being {doing} by {other}: wait for that, or end it (a job with `secmpi stop`)"),
            None => {
                bail!("it is being {doing} by {other}: wait for that, or if it is dead, use `secmpi volume unlock`")
            }
        }
    }
    Ok(())
}
