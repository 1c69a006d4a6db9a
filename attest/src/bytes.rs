//! Byte strings that are hex in text formats, and the one bounds-checked reader for binary ones.

use crate::error::{Check, Refusal};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::fmt;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Bytes(pub Vec<u8>);

/// A byte string of fixed length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Hex<const N: usize>(pub [u8; N]);

/// Hex as tools print it: in either case, with or without `0x`, spaces and colons.
pub(crate) fn parse_hex(text: &str) -> Result<Vec<u8>, hex::FromHexError> {
    let digits = text.replace(|c: char| c.is_whitespace() || c == ':', "").to_ascii_lowercase();
    hex::decode(digits.strip_prefix("0x").unwrap_or(&digits))
}

/// Whether `long` is `short` filled up with zeros, as Turin's chip ID is in a report.
pub(crate) fn is_padded(short: &[u8], long: &[u8]) -> bool {
    long.strip_prefix(short).is_some_and(|rest| rest.iter().all(|&byte| byte == 0))
}

impl std::ops::Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl From<&[u8]> for Bytes {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(&self.0))
    }
}

impl<const N: usize> fmt::Display for Hex<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        if output.is_human_readable() { output.collect_str(self) } else { output.serialize_bytes(&self.0) }
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        if !input.is_human_readable() {
            return <&[u8]>::deserialize(input).map(Self::from);
        }
        parse_hex(&String::deserialize(input)?)
            .map(Self)
            .map_err(|error| D::Error::custom(format!("this is not hexadecimal: {error}")))
    }
}

impl<const N: usize> Serialize for Hex<N> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        Bytes::from(&self.0[..]).serialize(output)
    }
}

impl<'de, const N: usize> Deserialize<'de> for Hex<N> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let wrong = |bytes: Vec<u8>| {
            D::Error::custom(format!("this has {} hex digits, and it must have {}", 2 * bytes.len(), 2 * N))
        };
        Bytes::deserialize(input)?.0.try_into().map(Self).map_err(wrong)
    }
}

/// Reads a structure from the front. Integers are big-endian, as in the TPM, unless their method says otherwise.
pub(crate) struct Reader<'a> {
    what: &'static str,
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(what: &'static str, bytes: &'a [u8]) -> Self {
        Self { what, rest: bytes }
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8], Refusal> {
        let short = || Check::Format.refusal(format_args!("a truncated {}", self.what), "a whole one");
        let (taken, rest) = self.rest.split_at_checked(length).ok_or_else(short)?;
        self.rest = rest;
        Ok(taken)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Refusal> {
        Ok(self.take(N)?.try_into().expect("N bytes were taken"))
    }

    pub fn u16(&mut self) -> Result<u16, Refusal> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Refusal> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u16_le(&mut self) -> Result<u16, Refusal> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32_le(&mut self) -> Result<u32, Refusal> {
        self.array().map(u32::from_le_bytes)
    }

    /// A TPM2B: a 16-bit length and that many bytes.
    pub fn sized(&mut self) -> Result<&'a [u8], Refusal> {
        let length = self.u16()?;
        self.take(length.into())
    }

    /// A little-endian 32-bit length and that many bytes.
    pub fn sized_le(&mut self) -> Result<&'a [u8], Refusal> {
        let length = self.u32_le()?;
        self.take(length as usize)
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn finish(self) -> Result<(), Refusal> {
        let extra = || Check::Format.refusal(format_args!("bytes after the {}", self.what), "none");
        self.is_empty().then_some(()).ok_or_else(extra)
    }
}
