//! Making a repository's key and configuration, which is all that `rustic_core` does here.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use rustic_core::{
    BytesList, ConfigOptions, Credentials, ErrorKind, FileType, KeyOptions, ReadBackend, Repository,
    RepositoryBackends, RepositoryOptions, RusticError, RusticResult, WriteBackend,
};

use super::access::Objects;
use super::backend::{Class, Name};
use crate::id::Id;

struct Adapter(Objects);

/// Returns the new master key.
pub(crate) fn create_repository(objects: &Objects, password: &str) -> Result<[u8; 64]> {
    let backends = RepositoryBackends::new(Arc::new(Adapter(objects.clone())), None);
    let empty = Repository::new(&RepositoryOptions::default().no_cache(true), &backends).map_err(explain)?;
    let made = empty.init(&Credentials::password(password), &KeyOptions::default(), &ConfigOptions::default());
    let key = made.map_err(explain)?.key();
    Ok([&key.encrypt[..], &key.mac.k, &key.mac.r].concat().try_into().expect("restic's keys have 64 bytes"))
}

/// The error in one line; its own form is a page that asks for a bug report.
#[expect(clippy::boxed_local, reason = "rustic's errors come boxed")]
fn explain(error: Box<RusticError>) -> anyhow::Error {
    let line = error.display_log();
    anyhow!("{}", line.trim_start_matches("Error: ").split(" (kind: ").next().unwrap_or_default())
}

fn failed(error: anyhow::Error) -> Box<RusticError> {
    RusticError::new(ErrorKind::Backend, format!("{error:#}"))
}

fn class(kind: FileType) -> Class {
    match kind {
        FileType::Config => Class::Config,
        FileType::Index => Class::Index,
        FileType::Key => Class::Key,
        FileType::Snapshot => Class::Snapshot,
        FileType::Pack => Class::Pack,
    }
}

fn name(kind: FileType, id: &rustic_core::Id) -> Name {
    class(kind).name(id.to_hex().parse::<Id>().expect("both have 32 bytes"))
}

impl ReadBackend for Adapter {
    fn location(&self) -> String {
        "the store".into()
    }

    fn list_with_size(&self, kind: FileType) -> RusticResult<Vec<(rustic_core::Id, u32)>> {
        let list = match kind {
            FileType::Config => self
                .0
                .find(Name::CONFIG)
                .map(|config| Vec::from_iter(config.map(|bytes| (Name::CONFIG.id, bytes.len() as u64)))),
            _ => self.0.list(class(kind)),
        };
        let files = list.map_err(failed)?.into_iter();
        Ok(files.map(|(id, size)| (rustic_core::Id::new(id.0), size.try_into().unwrap_or(u32::MAX))).collect())
    }

    fn read_full(&self, kind: FileType, id: &rustic_core::Id) -> RusticResult<Bytes> {
        self.0.read(name(kind, id)).map(Bytes::from).map_err(failed)
    }

    fn read_partial(&self, kind: FileType, id: &rustic_core::Id, _: bool, at: u32, length: u32) -> RusticResult<Bytes> {
        self.0.read_part(name(kind, id), at, length).map(Bytes::from).map_err(failed)
    }

    fn warmup_path(&self, kind: FileType, id: &rustic_core::Id) -> String {
        name(kind, id).to_string()
    }
}

impl WriteBackend for Adapter {
    fn write_bytes(&self, kind: FileType, id: &rustic_core::Id, _: bool, content: BytesList) -> RusticResult<()> {
        self.0.write(name(kind, id), content.slice().concat().into()).map_err(failed)
    }

    fn remove(&self, kind: FileType, id: &rustic_core::Id, _: bool) -> RusticResult<()> {
        self.0.remove(name(kind, id)).map_err(failed)
    }
}
