//! Names and keys: of jobs, interfaces, nodes, owners and services.

use crate::crypto::{KeyMemoryError, Locked, random, signing, sodium};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::fmt;
use std::str::FromStr;
use zeroize::Zeroizing;

/// A fixed number of bytes that is hex in text and in JSON or TOML, and raw in binary formats.
macro_rules! byte_string {
    ($(#[$doc:meta])* $name:ident, $len:literal, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub [u8; $len]);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let mut bytes = [0; $len];
                hex::decode_to_slice(text.trim(), &mut bytes)
                    .map_err(|error| format!("{} is {} hexadecimal digits: {error}", $what, 2 * $len))?;
                Ok(Self(bytes))
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                if out.is_human_readable() { out.collect_str(self) } else { self.0.as_slice().serialize(out) }
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                use serde::de::Error;
                if input.is_human_readable() {
                    return String::deserialize(input)?.parse().map_err(D::Error::custom);
                }
                let bytes = Vec::<u8>::deserialize(input)?;
                bytes.try_into().map(Self).map_err(|_| D::Error::custom(concat!($what, " has the wrong length")))
            }
        }
    };
}

byte_string!(
    /// The random name of one job.
    JobId, 16, "a job ID"
);
byte_string!(
    /// The random name of one rank's transport interface.
    InterfaceId, 16, "an interface ID"
);
byte_string!(
    /// An Ed25519 public key.
    PublicKey, 32, "a public key"
);
byte_string!(
    /// An Ed25519 signature.
    Signature, 64, "a signature"
);

impl JobId {
    pub fn random() -> Self {
        Self(random())
    }
}

impl InterfaceId {
    pub fn random() -> Self {
        Self(random())
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the signature does not match the data and the key")]
pub struct BadSignature;

impl PublicKey {
    /// Checks a signature that [`SigningKey::sign`] made for the same `purpose`.
    pub fn verify(&self, purpose: &str, data: &[u8], signature: &Signature) -> Result<(), BadSignature> {
        sodium::verify(&self.0, &signed_text(purpose, data), &signature.0).then_some(()).ok_or(BadSignature)
    }
}

/// An Ed25519 key pair in locked memory. A forked child does not inherit it.
pub struct SigningKey {
    secret: Locked<64>,
    public: PublicKey,
}

impl SigningKey {
    /// An impostor's key: it shows `public`, which is not its own.
    #[cfg(test)]
    pub(crate) fn claiming(self, public: PublicKey) -> Self {
        Self { public, ..self }
    }

    pub fn generate() -> Result<Self, KeyMemoryError> {
        Self::from_seed(&Zeroizing::new(random()))
    }

    pub fn from_seed(seed: &[u8; 32]) -> Result<Self, KeyMemoryError> {
        let mut secret = Locked::new()?;
        let public = PublicKey(sodium::expand_seed(seed, secret.get_mut()));
        Ok(Self { secret, public })
    }

    /// The secret from which [`Self::from_seed`] makes this key again. Write it straight to where it must go.
    pub fn seed(&self) -> &[u8; 32] {
        self.secret().first_chunk().expect("the seed leads the secret")
    }

    pub fn public(&self) -> PublicKey {
        self.public
    }

    /// Signs `data` for one `purpose`, such as "receipt", so that the signature is good for no other.
    pub fn sign(&self, purpose: &str, data: &[u8]) -> Signature {
        self.sign_raw(&signed_text(purpose, data))
    }

    pub(crate) fn sign_raw(&self, text: &[u8]) -> Signature {
        Signature(signing::sign(self.secret(), text))
    }

    fn secret(&self) -> &[u8; 64] {
        self.secret.get().expect("a signing key cannot be used after fork")
    }
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SigningKey({})", self.public)
    }
}

/// What TLS 1.3 signs starts with 64 spaces, so one key can serve there and here.
fn signed_text(purpose: &str, data: &[u8]) -> Vec<u8> {
    [b"secmpi ", purpose.as_bytes(), b"\0", data].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signs_as_rfc_8032_test_2() {
        let seed: PublicKey = "4ccd089b28ff96da9db6c346ec114e0f5b8a319f35aba624da8cf6ed4fb8a6fb".parse().unwrap();
        let key = SigningKey::from_seed(&seed.0).unwrap();
        assert_eq!(key.seed(), &seed.0);
        assert_eq!(key.public().to_string(), "3d4017c3e843895a92b70aa74d1b7ebc9c982ccf2ec4968cc0cd55f12af4660c");
        assert!(key.sign_raw(&[0x72]).to_string().starts_with("92a009a9f0d4cab8720e820b5f642540"));
    }

    #[test]
    fn a_signature_holds_for_one_key_purpose_and_text() {
        let (key, other) = (SigningKey::generate().unwrap(), SigningKey::generate().unwrap());
        let signature = key.sign("receipt", b"text");
        assert_eq!(key.public().verify("receipt", b"text", &signature), Ok(()));
        assert_eq!(key.public().verify("roster", b"text", &signature), Err(BadSignature));
        assert_eq!(key.public().verify("receipt", b"next", &signature), Err(BadSignature));
        assert_eq!(other.public().verify("receipt", b"text", &signature), Err(BadSignature));
    }
}
