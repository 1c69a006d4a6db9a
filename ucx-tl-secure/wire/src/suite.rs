//! The names of the cipher suites that can protect records.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Suite {
    #[default]
    #[serde(rename = "aegis-128x2")]
    Aegis128X2,
    #[serde(rename = "aes-256-gcm")]
    Aes256Gcm,
    #[serde(rename = "chacha20-poly1305")]
    ChaCha20Poly1305,
    /// Faster than the default with AVX-512, and slower without.
    #[serde(rename = "aegis-128x4")]
    Aegis128X4,
}

impl Suite {
    pub const ALL: [Self; 4] = [Self::Aegis128X2, Self::Aegis128X4, Self::Aes256Gcm, Self::ChaCha20Poly1305];

    /// The name in flags, files and ALPN. `Display` gives the cipher's usual spelling.
    pub fn name(self) -> &'static str {
        match self {
            Self::Aegis128X2 => "aegis-128x2",
            Self::Aegis128X4 => "aegis-128x4",
            Self::Aes256Gcm => "aes-256-gcm",
            Self::ChaCha20Poly1305 => "chacha20-poly1305",
        }
    }
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Aegis128X2 => "AEGIS-128X2",
            Self::Aegis128X4 => "AEGIS-128X4",
            Self::Aes256Gcm => "AES-256-GCM",
            Self::ChaCha20Poly1305 => "ChaCha20-Poly1305",
        })
    }
}

impl FromStr for Suite {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|suite| suite.name().eq_ignore_ascii_case(text));
        known.ok_or_else(|| format!("unknown suite {text:?}; choose one of {}", Self::ALL.map(Self::name).join(", ")))
    }
}
