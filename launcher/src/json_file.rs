//! Versioned JSON files, written whole or not at all.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::{Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::NamedTempFile;

/// Above the evidence of the largest job.
const MAX_SIZE: u64 = 1 << 30;

/// A file beside `path`, which only its owner can read.
pub(crate) fn temporary_for(path: &Path) -> Result<NamedTempFile> {
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(!path.is_dir(), "cannot write {}: it is a directory", path.display());
    ensure!(directory.is_dir(), "cannot write {}: there is no directory {}", path.display(), directory.display());
    NamedTempFile::with_prefix_in(".secmpi-partial-", directory)
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Whether `path` is something like `/dev/stdout`, which must be written to and not replaced.
pub(crate) fn is_stream(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| !found.is_file()) && !path.is_dir()
}

pub(crate) fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value)? + "\n";
    let written = if is_stream(path) {
        std::fs::write(path, text)
    } else {
        let mut file = temporary_for(path)?;
        file.write_all(text.as_bytes())
            .and_then(|()| file.as_file().sync_data())
            .and_then(|()| Ok(file.persist(path).map(drop)?))
    };
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Reads a file whose `version` must be the one given.
pub(crate) fn read(path: &Path, known: u64) -> Result<Value> {
    let parse = || {
        let mut text = Vec::new();
        std::fs::File::open(path)?.take(MAX_SIZE).read_to_end(&mut text)?;
        serde_json::from_slice::<UniqueKeys>(&text)?;
        let value: Value = serde_json::from_slice(&text)?;
        let version = value["version"].as_u64().context("it has no format version")?;
        ensure!(
            version == known,
            "it has format version {version}, and this secmpi reads version {known}; upgrade secmpi"
        );
        Ok(value)
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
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
                return Err(A::Error::custom(format_args!("it has the key {repeated:?} twice")));
            }
        }
        Ok(self)
    }
}
