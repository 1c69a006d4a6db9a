//! What the owner lets a node do to the store, when the node reaches it through the owner.

use std::io;

use anyhow::{Result, ensure};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::id::Id;
use crate::lock::Holder;
use crate::objects::relay::{self, Access, Change};
use crate::objects::renewing::renewed_address;
use crate::objects::{Class, Location, Name};
use crate::repository::Repository;
use crate::snapshot::{Found, Snapshot};

/// The owner's end: answers a [`crate::Relay`] until its stream ends. `job` is the name in the job's lock.
pub async fn serve(
    stream: impl AsyncRead + AsyncWrite,
    location: Location,
    repository: Repository,
    job: String,
    access: Access,
) -> io::Result<()> {
    let objects = repository.objects.clone();
    let permit = move |change: Change| {
        let (Change::Add(name, _) | Change::Remove(name)) = change;
        // A job that only reads still refreshes its lock.
        ensure!(access == Access::Write || name.class == Class::Lock, "this job may only read the volume");
        match change {
            Change::Add(name, bytes) => permit_adding(name, bytes),
            Change::Remove(name) => permit_removing(&repository, &job, name),
        }
    };
    relay::serve(stream, move || renewed_address(&location), objects, permit).await
}

fn permit_adding(name: Name, bytes: &[u8]) -> Result<()> {
    let is_permitted = match name.class {
        Class::Pack | Class::Index | Class::Snapshot | Class::Lock => Id::of(bytes) == name.id,
        Class::Claim => bytes.is_empty(),
        _ => false,
    };
    ensure!(is_permitted, "a node may only add data, under its hash");
    Ok(())
}

/// A file that is gone already passes, since a request may be repeated.
fn permit_removing(repository: &Repository, writer: &str, name: Name) -> Result<()> {
    let is_own = match name.class {
        Class::Lock => repository.find::<Holder>(name)?.is_none_or(|holder| holder.name.as_deref() == Some(writer)),
        Class::Snapshot => match Snapshot::find(repository, name.id)? {
            Found::Ours(snapshot) => snapshot.is_commit && snapshot.name == writer,
            Found::Foreign(_) => false,
            Found::Nothing => true,
        },
        _ => false,
    };
    ensure!(is_own, "a node may only remove its job's own lock and commits");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{lock, upkeep};

    #[test]
    fn a_node_replaces_nothing_and_removes_only_its_own_lock_and_commits() {
        let directory = tempfile::tempdir().unwrap();
        let objects = Location::Directory(directory.path().into()).address().unwrap().objects().unwrap();
        let repository = Repository::create(objects, "password").unwrap();
        let first = upkeep::start(&repository, "job 1").unwrap();
        let commit = Snapshot { is_commit: true, ..first.next(first.roots(), "job 1") }.write(&repository).unwrap();
        let lock = lock::add(&repository, &Holder { name: Some("job 1".into()), ..Holder::default() }).unwrap();
        let (pack, _) = repository.objects.list(Class::Pack).unwrap()[0];

        let may_remove = |writer, name| permit_removing(&repository, writer, name).is_ok();
        for own in [Class::Snapshot.name(commit.id), Class::Lock.name(lock)] {
            assert!(may_remove("job 1", own) && !may_remove("job 2", own));
        }
        for lasting in [Class::Snapshot.name(first.id), Class::Pack.name(pack), Name::CONFIG] {
            assert!(!may_remove("job 1", lasting));
            assert!(permit_adding(lasting, b"other").is_err());
        }
        assert!(permit_adding(Class::Claim.name(pack), b"data").is_err());
        assert!(permit_adding(Class::Key.name(Id::of(b"key")), b"key").is_err());
    }
}
