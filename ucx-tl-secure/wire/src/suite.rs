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
    /// Faster than AEGIS-128X2 with AVX-512, and slower without.
    #[serde(rename = "aegis-128x4")]
    Aegis128X4,
}

impl Suite {
    pub const ALL: [Self; 4] = [Self::Aegis128X2, Self::Aegis128X4, Self::Aes256Gcm, Self::ChaCha20Poly1305];

    /// The fastest suite on this processor. Every processor runs the default one well.
    pub fn fastest_here() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("vaes") {
            return Self::Aegis128X4;
        }
        Self::default()
    }

    /// The suite for a job whose nodes reported these as their fastest. It is always one of the two AEGIS.
    pub fn fastest_for_all(reported: impl IntoIterator<Item = Self>) -> Self {
        let is_x4_fastest = reported.into_iter().all(|suite| suite == Self::Aegis128X4);
        if is_x4_fastest { Self::Aegis128X4 } else { Self::Aegis128X2 }
    }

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

#[cfg(test)]
mod tests {
    use super::Suite::{self, Aegis128X2, Aegis128X4, ChaCha20Poly1305};

    #[test]
    fn one_node_without_avx_512_decides_and_none_can_choose_another_cipher() {
        assert_eq!(Suite::fastest_for_all([Aegis128X4, Aegis128X4]), Aegis128X4);
        assert_eq!(Suite::fastest_for_all([Aegis128X4, Aegis128X2]), Aegis128X2);
        assert_eq!(Suite::fastest_for_all([ChaCha20Poly1305]), Aegis128X2);
    }
}
