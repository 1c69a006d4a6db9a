//! A store in memory, for the fuzz targets.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use anyhow::Result;
use bytes::Bytes;

use super::access::Objects;
use super::backend::{Backend, Class, Name};
use crate::id::Id;

/// The files by their paths.
type Files = BTreeMap<String, (Name, Bytes)>;

#[derive(Default)]
struct Memory(Mutex<Files>);

impl Objects {
    pub(crate) fn in_memory() -> Self {
        Self::new(Memory::default())
    }
}

impl Memory {
    fn files(&self) -> MutexGuard<'_, Files> {
        self.0.lock().expect("nothing panics while it holds the files")
    }
}

impl Backend for Memory {
    fn list(&self, class: Class) -> Result<Vec<(Id, u64)>> {
        let files = self.files();
        let of_class = files.values().filter(|(name, _)| name.class == class);
        Ok(of_class.map(|(name, bytes)| (name.id, bytes.len() as u64)).collect())
    }

    fn read(&self, name: Name, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        let files = self.files();
        let Some((_, bytes)) = files.get(&name.to_string()) else { return Ok(None) };
        let Range { start, end } = range.unwrap_or(0..u64::MAX);
        let end = end.min(bytes.len() as u64);
        Ok(Some(bytes[start.min(end) as usize..end as usize].to_vec()))
    }

    fn write(&self, name: Name, bytes: Bytes) -> Result<()> {
        self.files().insert(name.to_string(), (name, bytes));
        Ok(())
    }

    fn remove(&self, name: Name) -> Result<()> {
        self.files().remove(&name.to_string());
        Ok(())
    }
}
