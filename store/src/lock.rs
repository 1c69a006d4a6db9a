//! Who is using a volume. These are restic's lock files with more fields, so restic and secmpi heed each other.
//!
//! A lock prevents accidents. A store that hides one lets two writers in, which the history then shows.

use std::fmt;

use anyhow::Result;
use rustic_core::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::id::Id;
use crate::objects::Class;
use crate::repository::Repository;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    pub time: Timestamp,
    /// It removes files, so nobody else may even read.
    pub exclusive: bool,
    pub hostname: String,
    pub username: String,
    pub pid: u32,
    /// It writes snapshots.
    pub writes: bool,
    /// Such as `job 1f0c33aa`. restic's own locks have none.
    pub name: Option<String>,
    /// By this, the machine that made the lock knows it again.
    pub token: Id,
}

impl Holder {
    pub fn excludes(&self, other: &Self) -> bool {
        self.exclusive || other.exclusive || self.writes && other.writes
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name.as_deref().unwrap_or("restic"))?;
        if !self.hostname.is_empty() {
            write!(f, " ({}@{}, since {:.0})", self.username, self.hostname, self.time)?;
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
    let holder = |id| {
        let unreadable =
            |error| Holder { writes: true, name: Some(format!("someone ({error:#})")), ..Holder::default() };
        repository.find(Class::Lock.name(id)).unwrap_or_else(|error| Some(unreadable(error)))
    };
    Ok(repository.objects.list(Class::Lock)?.into_iter().filter_map(|(id, _)| Some((id, holder(id)?))).collect())
}

pub fn remove(repository: &Repository, lock: Id) -> Result<()> {
    repository.objects.remove(Class::Lock.name(lock))
}

pub(crate) fn stands(repository: &Repository, lock: Id) -> Result<bool> {
    Ok(repository.objects.find(Class::Lock.name(lock))?.is_some())
}
