//! Versioned JSON files, written whole or not at all.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::{Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::abridge::abridge;
use crate::files::too_large;

/// Above the evidence of the largest job.
const MAX_SIZE: u64 = 1 << 30;

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A file beside `path`, which only its owner can read.
pub fn temporary_for(path: &Path) -> Result<NamedTempFile> {
    let directory = directory_of(path);
    ensure!(!path.is_dir(), "cannot write {}: it is a directory", path.display());
    ensure!(directory.is_dir(), "cannot write {}: there is no directory {}", path.display(), directory.display());
    NamedTempFile::with_prefix_in(".secmpi-partial-", directory)
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn text(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

/// Replaces whatever is at `path`.
pub fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    let (text, mut file) = (text(value)?, temporary_for(path)?);
    let written = file.write_all(text.as_bytes()).and_then(|()| file.as_file().sync_data());
    written.and_then(|()| Ok(file.persist(path)?)).with_context(|| format!("cannot write {}", path.display()))?;
    // Not every file system can sync a directory.
    let _ = File::open(directory_of(path)).and_then(|directory| directory.sync_all());
    Ok(())
}

/// Reads a file whose `version` is `newest` or an older one.
pub fn read(path: &Path, newest: u64) -> Result<Value> {
    read_at_most(path, newest, MAX_SIZE)
}

/// The same, for a kind of file that never has more than `limit` bytes.
pub fn read_at_most(path: &Path, newest: u64, limit: u64) -> Result<Value> {
    let parse = || {
        let file = File::open(path)?;
        ensure!(file.metadata()?.len() <= limit, too_large(limit));
        // The syntax is checked while the file is read, so that one that is not JSON is refused at its first bytes.
        let mut recorder = Recorder { file, text: Vec::new(), limit };
        serde_json::from_reader::<_, UniqueKeys>(BufReader::new(&mut recorder))?;
        let value: Value = serde_json::from_slice(&recorder.text)?;
        let version = value["version"].as_u64().filter(|&version| version > 0).context("it has no format version")?;
        ensure!(
            version <= newest,
            "it has format version {version}, and this secmpi reads up to version {newest}; upgrade secmpi"
        );
        Ok(value)
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}

/// Keeps all that is read from a file, up to `limit` bytes.
struct Recorder {
    file: File,
    text: Vec<u8>,
    limit: u64,
}

impl Read for Recorder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(buffer)?;
        if (self.text.len() + length) as u64 > self.limit {
            return Err(io::Error::other(too_large(self.limit)));
        }
        self.text.extend_from_slice(&buffer[..length]);
        Ok(length)
    }
}

/// Any JSON in which no object repeats a key. Readers differ on which of two they take, and a signature covers one.
struct UniqueKeys;

impl<'de> Deserialize<'de> for UniqueKeys {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($method:ident($($kind:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $kind)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for UniqueKeys {
    type Value = Self;

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("JSON")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self, A::Error> {
        let mut keys = HashSet::new();
        while let Some((key, Self)) = fields.next_entry::<String, Self>()? {
            if let Some(repeated) = keys.replace(key) {
                return Err(A::Error::custom(abridge(format_args!("it has the key {repeated:?} twice"))));
            }
        }
        Ok(self)
    }
}
