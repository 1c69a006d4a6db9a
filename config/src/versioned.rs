//! TOML files that begin with the version of their format.

use serde::de::DeserializeOwned;
use toml::Value;

use crate::files::MAX_TEXT;

/// The most characters of a line that an error shows.
const MAX_QUOTE: usize = 200;
/// Each table costs the parser about 2 KiB, and two bytes of text can open one.
const MAX_TABLE_MARKS: usize = 250_000;

#[derive(Debug, thiserror::Error)]
pub enum VersionedError {
    #[error("{0}")]
    Syntax(String),
    #[error("it is larger than the limit of {}", secmpi_proto::text::size(MAX_TEXT))]
    TooLarge,
    #[error("it has more than {MAX_TABLE_MARKS} dots and opening brackets, which is the limit")]
    TooManyTables,
    #[error("its version is in quotes; write `version = {0}`")]
    Quoted(u32),
    #[error("it must begin with `version = {0}`")]
    Absent(u32),
    #[error("it has format version {found}, and this secmpi reads version {known}; upgrade secmpi")]
    Other { found: i64, known: u32 },
}

impl From<toml::de::Error> for VersionedError {
    /// The library quotes the whole line, and often the value again, however long they are.
    fn from(error: toml::de::Error) -> Self {
        let message = error.to_string();
        let shorten = |line: &str| match line.char_indices().nth(MAX_QUOTE) {
            // A list of what is expected is ours, and not the file's.
            Some((end, _)) => {
                let expected = line.rfind(", expected ").filter(|&at| error.message().ends_with(&line[at..]));
                let kept = expected.map_or("", |at| &line[at.max(end)..]);
                format!("{}{}{kept}", &line[..end], if end + kept.len() < line.len() { "..." } else { "" })
            }
            None => line.to_owned(),
        };
        Self::Syntax(Vec::from_iter(message.lines().map(shorten)).join("\n"))
    }
}

/// Checks the version first, since a newer file may have keys that are unknown here.
pub fn versioned_toml<T: DeserializeOwned>(text: &str, known: u32) -> Result<T, VersionedError> {
    // Not every text comes from a file of its own: a receipt holds a policy.
    if text.len() as u64 > MAX_TEXT {
        return Err(VersionedError::TooLarge);
    }
    if text.matches(['.', '[', '{']).count() > MAX_TABLE_MARKS {
        return Err(VersionedError::TooManyTables);
    }
    match text.parse::<toml::Table>()?.get("version") {
        Some(&Value::Integer(found)) if found == i64::from(known) => Ok(toml::from_str(text)?),
        Some(&Value::Integer(found)) => Err(VersionedError::Other { found, known }),
        Some(Value::String(_)) => Err(VersionedError::Quoted(known)),
        _ => Err(VersionedError::Absent(known)),
    }
}
