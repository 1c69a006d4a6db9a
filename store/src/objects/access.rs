//! A store's files, with errors that name them.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;

use super::backend::{Backend, Class, MAX_OBJECT, Name};
use crate::id::Id;

/// A way to a store's files. It needs no key.
#[derive(Clone)]
pub struct Objects {
    pub(super) backend: Arc<dyn Backend>,
}

impl Objects {
    pub(super) fn new(backend: impl Backend) -> Self {
        Self { backend: Arc::new(backend) }
    }

    pub(crate) fn list(&self, class: Class) -> Result<Vec<(Id, u64)>> {
        self.backend.list(class).with_context(|| format!("cannot list the store's {}/", class.path()))
    }

    /// A whole file, if it is there. All but the configuration are checked against their names.
    pub(crate) fn find(&self, name: Name) -> Result<Option<Vec<u8>>> {
        let bytes = self.fetch(name, None)?;
        let is_whole = name.class == Class::Config || bytes.as_ref().is_none_or(|bytes| Id::of(bytes) == name.id);
        ensure!(is_whole, altered(name));
        Ok(bytes)
    }

    pub(crate) fn read(&self, name: Name) -> Result<Vec<u8>> {
        self.find(name)?.with_context(|| missing(name))
    }

    /// Nothing but its length is checked.
    pub(crate) fn read_part(&self, name: Name, offset: u32, length: u32) -> Result<Vec<u8>> {
        let range = offset.into()..u64::from(offset) + u64::from(length);
        let bytes = self.fetch(name, Some(range))?.with_context(|| missing(name))?;
        ensure!(bytes.len() == length as usize, "the store's file {name} has been shortened");
        Ok(bytes)
    }

    fn fetch(&self, name: Name, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        self.backend.read(name, range).with_context(|| format!("cannot read the store's file {name}"))
    }

    pub(crate) fn write(&self, name: Name, bytes: Bytes) -> Result<()> {
        ensure!(bytes.len() as u64 <= MAX_OBJECT, "a directory has too many entries: spread them over several");
        self.backend.write(name, bytes).with_context(|| format!("cannot write to the store's {}", name.class.path()))
    }

    /// Writes a file under its hash.
    pub(crate) fn add(&self, class: Class, bytes: Bytes) -> Result<Id> {
        let id = Id::of(&bytes);
        self.write(class.name(id), bytes).map(|()| id)
    }

    pub(crate) fn remove(&self, name: Name) -> Result<()> {
        self.backend.remove(name).with_context(|| format!("cannot remove the store's file {name}"))
    }
}

pub(crate) fn altered(name: Name) -> String {
    format!("the store's file {name} has been altered")
}

pub(crate) fn missing(name: Name) -> String {
    format!("the store's file {name} is missing")
}
