//! Who is using a volume. These are restic's lock files with more fields, so restic and secmpi heed each other.
//!
//! A lock prevents accidents. A store that hides one lets two writers in, which the history then shows.

use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::id::Id;
use crate::objects::{Class, Name, missing};
use crate::repository::Repository;

/// `restic unlock` removes a lock that is 30 minutes old.
pub const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
/// How often the locks are listed again because one has changed meanwhile.
const MAX_ROUNDS: usize = 5;
/// How long a job waits for `prune` to end before its snapshot fails.
const PRUNE_LIMIT: Duration = Duration::from_secs(600);
const PRUNE_POLL: Duration = Duration::from_millis(500);
/// restic also removes a lock that names its own host and a process that is gone, though a job outlives its command.
/// And it looks for that process by sending it `SIGHUP`. So a lock's host has this before its name.
const HOST_PREFIX: &str = "secmpi on ";

/// What a job that is confined to a directory reads the rest of the volume from.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Start {
    pub snapshot: Id,
    /// That snapshot's files, with those that were staged in.
    pub tree: Id,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    /// When the lock was last refreshed.
    pub time: Timestamp,
    /// When it was taken, once it has been refreshed.
    pub since: Option<Timestamp>,
    /// It removes files, so nobody else may even read.
    pub exclusive: bool,
    /// See [`Self::host`].
    pub hostname: String,
    pub username: String,
    pub pid: u32,
    /// It writes snapshots.
    pub writes: bool,
    /// It is a job that writes. Such a one lets `prune` run beside it, and sets its work aside if it loses the lock.
    pub is_writing_job: bool,
    /// It writes only below this, which is a path from the volume's top.
    pub directory: Option<PathBuf>,
    /// A job with a `directory` adds this as soon as it knows it, so that `prune` leaves what the job may read.
    pub start: Option<Start>,
    /// This file is no lock of its own. It marks that the job with the same token is making a snapshot.
    pub is_marker: bool,
    /// Such as `job 1f0c33aa`. restic's own locks have none.
    pub name: Option<String>,
    /// It stays the same when the lock is refreshed, which gives its file another ID.
    pub token: Id,
    /// Its file could not be read, so it may be anybody's.
    #[serde(skip)]
    pub is_unreadable: bool,
}

impl Holder {
    pub fn excludes(&self, other: &Self) -> bool {
        let write_the_same = match (&self.directory, &other.directory) {
            (Some(one), Some(another)) => one.starts_with(another) || another.starts_with(one),
            _ => self.writes && other.writes,
        };
        self.exclusive || other.exclusive || write_the_same
    }

    /// The machine on which the lock was taken.
    pub fn host(&self) -> &str {
        self.hostname.strip_prefix(HOST_PREFIX).unwrap_or(&self.hostname)
    }

    pub fn on_host(self, host: &str) -> Self {
        Self { hostname: format!("{HOST_PREFIX}{host}"), ..self }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name.as_deref().unwrap_or("restic"))?;
        if !self.hostname.is_empty() {
            write!(f, " ({}@{}, since {:.0})", self.username, self.host(), self.since.unwrap_or(self.time))?;
        }
        Ok(())
    }
}

/// Whoever adds a lock must then look at [`all`], and withdraw if another excludes it. Of two that race, at least one
/// sees the other.
pub fn add(repository: &Repository, holder: &Holder) -> Result<Id> {
    repository.add(Class::Lock, holder)
}

pub fn all(repository: &Repository) -> Result<Vec<(Id, Holder)>> {
    Ok(with_markers(repository)?.into_iter().filter(|(_, holder)| !holder.is_marker).collect())
}

/// The jobs that are writing, each with whether `prune` must wait for it.
pub fn writing_jobs(repository: &Repository) -> Result<Vec<(Holder, bool)>> {
    let files = with_markers(repository)?;
    let has_marker = |job: &Holder| files.iter().any(|(_, file)| file.is_marker && file.token == job.token);
    let is_starting = |job: &Holder| job.directory.is_some() && job.start.is_none();
    let jobs = files.iter().map(|(_, holder)| holder).filter(|holder| holder.is_writing_job);
    Ok(jobs.map(|job| (job.clone(), has_marker(job) || is_starting(job))).collect())
}

fn with_markers(repository: &Repository) -> Result<Vec<(Id, Holder)>> {
    let unreadable = |error| Holder {
        writes: true,
        is_unreadable: true,
        name: Some(format!("someone ({error:#})")),
        ..Holder::default()
    };
    let read = |id| repository.find(Class::Lock.name(id)).unwrap_or_else(|error| Some(unreadable(error)));
    let mut locks = Vec::new();
    for _ in 0..MAX_ROUNDS {
        let listed = repository.objects.list(Class::Lock)?;
        locks = listed.iter().filter_map(|&(id, _)| Some((id, read(id)?))).collect();
        // One that has gone since it was listed may have been refreshed, under an ID that was not.
        if locks.len() == listed.len() {
            break;
        }
    }
    Ok(locks)
}

pub fn remove(repository: &Repository, lock: Id) -> Result<()> {
    repository.objects.remove(Class::Lock.name(lock))
}

fn files_of(repository: &Repository, token: Id) -> Result<Vec<Id>> {
    Ok(all(repository)?.into_iter().filter(|(_, holder)| holder.token == token).map(|(id, _)| id).collect())
}

/// Removes a holder's lock, even if that is being refreshed.
pub fn release(repository: &Repository, token: Id) -> Result<()> {
    for _ in 0..MAX_ROUNDS {
        let mut files = with_markers(repository)?;
        files.retain(|(_, holder)| holder.token == token);
        if files.is_empty() {
            return Ok(());
        }
        files.into_iter().try_for_each(|(file, _)| remove(repository, file))?;
    }
    bail!("the store keeps a lock that was removed")
}

/// While this lives, `prune` waits.
pub(crate) struct Marker {
    repository: Repository,
    file: Id,
}

impl Drop for Marker {
    fn drop(&mut self) {
        if let Err(error) = remove(&self.repository, self.file) {
            // The job's next snapshot removes it, and so does its end.
            tracing::warn!("{error:#}");
        }
    }
}

/// A lock, as its holder sees it.
pub struct Lock {
    repository: Repository,
    holder: Holder,
    adopted: Instant,
}

impl Lock {
    /// Takes charge of a lock that was added a moment ago, perhaps on another machine.
    pub fn adopt(repository: &Repository, id: Id) -> Result<Self> {
        let name = Class::Lock.name(id);
        let holder = repository.find(name)?.with_context(|| missing(name))?;
        Ok(Self { repository: repository.clone(), holder, adopted: Instant::now() })
    }

    pub(crate) fn holder(&self) -> &Holder {
        &self.holder
    }

    /// False only if somebody has removed it. A store that is out of reach is an error.
    pub(crate) fn stands(&self) -> Result<bool> {
        let is_there = || {
            let locks = all(&self.repository)?;
            if locks.iter().any(|(_, holder)| holder.token == self.holder.token && !holder.is_unreadable) {
                return Ok(true);
            }
            match locks.iter().find(|(_, holder)| holder.is_unreadable) {
                Some((_, holder)) => bail!("the volume is locked by {holder}"),
                None => Ok(false),
            }
        };
        if is_there()? {
            return Ok(true);
        }
        // A directory that is not mounted looks empty. It may be back by now, so the lock is looked for once more.
        self.repository.objects.read(Name::CONFIG)?;
        is_there()
    }

    /// A node's clock may be anything, so the time is counted on from the owner's.
    fn now(&self) -> Result<Timestamp> {
        Ok(self.holder.time.checked_add(self.adopted.elapsed())?)
    }

    /// Waits until no `prune` runs, and keeps any from beginning. Also returns the holders of all locks.
    ///
    /// `prune` takes its lock before it looks for markers, so at least one of the two sees the other.
    pub(crate) fn keep_prune_out(&self) -> Result<(Marker, Vec<Holder>)> {
        let began = Instant::now();
        loop {
            let Holder { name, token, hostname, .. } = self.holder.clone();
            let marker = Holder { is_marker: true, time: self.now()?, name, token, hostname, ..Holder::default() };
            let marker = Marker { file: add(&self.repository, &marker)?, repository: self.repository.clone() };
            let mut holders = Vec::new();
            for (file, holder) in with_markers(&self.repository)? {
                if !holder.is_marker {
                    holders.push(holder);
                } else if holder.token == token && file != marker.file {
                    remove(&self.repository, file)?;
                }
            }
            let Some(prune) = holders.iter().find(|holder| holder.exclusive) else { return Ok((marker, holders)) };
            drop(marker);
            if began.elapsed() > PRUNE_LIMIT {
                bail!("the volume is locked by {prune}: if that process is dead, use `secmpi volume unlock`");
            }
            std::thread::sleep(PRUNE_POLL);
        }
    }

    /// Adds to the lock what the job starts from. Returns the lock's new ID.
    pub fn record_start(mut self, start: Start) -> Result<Id> {
        self.holder.start = Some(start);
        self.replace()?.context("the job's lock on the volume has been removed")
    }

    /// Replaces the lock with one of the present time, unless it has been removed.
    pub fn refresh(&self) -> Result<()> {
        self.replace().map(drop)
    }

    fn replace(&self) -> Result<Option<Id>> {
        let old_files = files_of(&self.repository, self.holder.token)?;
        if old_files.is_empty() {
            return Ok(None);
        }
        let time = self.now()?;
        let since = self.holder.since.or(Some(self.holder.time));
        let new_file = add(&self.repository, &Holder { time, since, ..self.holder.clone() })?;

        let files = files_of(&self.repository, self.holder.token)?;
        let was_removed_meanwhile = !old_files.iter().any(|file| files.contains(file));
        if was_removed_meanwhile {
            return remove(&self.repository, new_file).map(|()| None);
        }
        old_files.into_iter().try_for_each(|file| remove(&self.repository, file))?;
        Ok(Some(new_file))
    }
}
