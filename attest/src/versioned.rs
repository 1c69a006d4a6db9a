//! TOML files that begin with the version of their format.

use serde::de::DeserializeOwned;

#[derive(Debug, thiserror::Error)]
pub enum VersionedError {
    #[error(transparent)]
    Syntax(#[from] toml::de::Error),
    #[error("it must begin with `version = {0}`")]
    Absent(u32),
    #[error("it has format version {found}, and this secmpi reads version {known}; upgrade secmpi")]
    Other { found: i64, known: u32 },
}

/// Checks the version first, since a newer file may have keys that are unknown here.
pub fn versioned_toml<T: DeserializeOwned>(text: &str, known: u32) -> Result<T, VersionedError> {
    match text.parse::<toml::Table>()?.get("version").and_then(toml::Value::as_integer) {
        Some(found) if found == i64::from(known) => Ok(toml::from_str(text)?),
        Some(found) => Err(VersionedError::Other { found, known }),
        None => Err(VersionedError::Absent(known)),
    }
}
