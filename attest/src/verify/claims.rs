//! What every platform says once its signatures hold, and what an appraisal makes of it.

use crate::bytes::{Bytes, Hex, is_padded};
use crate::error::{Refusal, require};
use crate::policy::sections::Deny;
use secmpi_wire::Assurance;
use serde::{Deserialize, Serialize};
use std::fmt;

pub(crate) struct Claims {
    /// None where the hardware only vouches for a key, which then signs: under a paravisor, and under Hafnium.
    pub challenge: Option<Challenge>,
    /// The ID of the processor or the TPM.
    pub chip: Option<Bytes>,
    /// Every digest of what was started.
    pub measurements: Vec<Bytes>,
}

/// The bytes that the node had its hardware sign.
pub(crate) enum Challenge {
    Quote(Bytes),
    Report(Hex<64>),
    Document(Bytes),
}

impl Challenge {
    pub fn data(&self) -> &[u8] {
        match self {
            Self::Quote(nonce) | Self::Document(nonce) => nonce,
            Self::Report(data) => &data.0,
        }
    }

    /// How many bytes of a session's binding it holds.
    pub fn room(&self) -> usize {
        if matches!(self, Self::Quote(_)) { 32 } else { 64 }
    }
}

impl fmt::Display for Challenge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Quote(nonce) => write!(f, "a quote of {nonce}"),
            Self::Document(nonce) => write!(f, "a document with the nonce {nonce}"),
            Self::Report(data) => write!(f, "report data {data}"),
        }
    }
}

impl Claims {
    pub fn check_denied(&self, deny: &Deny) -> Result<(), Refusal> {
        if let Some(chip) = &self.chip {
            let denied = deny.chips.iter().any(|denied| is_padded(chip, denied));
            require!(!denied, DenyList, format_args!("chip {chip}"), "one that is not in deny.chips");
        }
        for value in &self.measurements {
            let denied = deny.images.contains(value);
            require!(!denied, DenyList, format_args!("image {value}"), "one that is not in deny.images");
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub assurance: Assurance,
    pub image: Option<String>,
    /// The evidence, in a few words.
    pub basis: String,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.assurance, self.basis)?;
        self.image.as_ref().map_or(Ok(()), |name| write!(f, ", image \"{name}\""))
    }
}
