//! What can go wrong, in the user's words.

use serde::{Deserialize, Serialize};
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    /// A policy, report, certificate or argument that cannot be used.
    #[error("{0}")]
    Input(String),
    #[error("the node cannot collect its evidence: {0}")]
    Collect(String),
    #[error("the vendor's key service: {0}")]
    Vendor(String),
    #[error("attestation service: {0}")]
    Service(String),
    #[error(
        "attestation service: it does not list this owner; ask its operator to add {0} to its owners file, and to \
         send it SIGHUP"
    )]
    Unlisted(secmpi_wire::PublicKey),
    #[error(transparent)]
    Roster(#[from] secmpi_wire::RosterError),
    #[error(transparent)]
    KeyMemory(#[from] secmpi_wire::KeyMemoryError),
}

impl Error {
    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::File { path: path.to_owned(), cause: cause.to_string() }
    }
}

impl From<secmpi_config::Error> for Error {
    fn from(error: secmpi_config::Error) -> Self {
        match error {
            secmpi_config::Error::File { path, cause } => Self::File { path, cause },
            other => Self::Input(other.to_string()),
        }
    }
}

/// Why evidence was not accepted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("the {check} check failed: found {found}; wanted {wanted}")]
#[non_exhaustive]
pub struct Refusal {
    pub check: Check,
    pub found: String,
    pub wanted: String,
}

/// The checks that `docs/reference/attestation.md` lists. New ones go last: the order is on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Check {
    Format,
    Signature,
    Chain,
    Validity,
    SigningKey,
    Provider,
    Revocation,
    Certificate,
    Tcb,
    Debug,
    Migration,
    Vmpl,
    Smt,
    Mitigations,
    Chip,
    DenyList,
    Measurement,
    Pcr,
    EventLog,
    Activation,
    Binding,
    Nonce,
    Owner,
    Assurance,
    AliasCheck,
    Paravisor,
    Attributes,
}

impl Check {
    /// A refusal by this check. What was found may be a stranger's text.
    pub(crate) fn refusal(self, found: impl Display, wanted: impl Display) -> Refusal {
        Refusal { check: self, found: printable(&found.to_string()), wanted: printable(&wanted.to_string()) }
    }
}

impl Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Returns a refusal by the named check unless the condition holds.
macro_rules! require {
    ($holds:expr, $check:ident, $found:expr, $wanted:expr $(,)?) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::error::Check::$check.refusal($found, $wanted).into());
        }
    };
}
pub(crate) use require;

/// A stranger's text, made safe for a terminal and cut to a length that a log can bear.
pub(crate) fn printable(text: &str) -> String {
    text.chars().take(2000).map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c }).collect()
}

/// The first few alternatives, as "a or b".
pub(crate) fn one_of<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 4;
    let mut items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.len() > SHOWN {
        let more = items.split_off(SHOWN).len();
        items.push(format!("{more} more"));
    }
    items.join(" or ")
}
