//! A directory's entry as restic stores it: "Trees and Data" in its design document.

use std::fmt::Write;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::id::Id;

#[derive(Deserialize)]
pub(crate) struct Directory {
    pub nodes: Option<Vec<Node>>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum NodeType {
    File,
    Dir,
    Symlink,
    Fifo,
    Socket,
    /// Such as a device.
    #[default]
    #[serde(other)]
    Other,
}

/// The fields that a volume uses, under restic's names.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Node {
    /// See [`escape`].
    pub name: String,
    #[serde(rename = "type")]
    pub node_type: NodeType,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub linktarget: Option<String>,
    /// In base64, for a target that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub linktarget_raw: Option<String>,
    pub mode: u32,
    pub mtime: Timestamp,
    pub atime: Timestamp,
    pub ctime: Timestamp,
    #[serde(skip_serializing_if = "is_zero")]
    pub inode: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub size: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub links: u64,
    pub content: Option<Vec<Id>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subtree: Option<Id>,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

/// A name may be any bytes, so restic stores it as it would stand between the quotes of a string in Go.
pub(crate) fn escape(name: &[u8]) -> String {
    let mut escaped = String::with_capacity(name.len());
    for part in name.utf8_chunks() {
        for character in part.valid().chars() {
            match character {
                '\n' => escaped.push_str("\\n"),
                '\\' | '"' => escaped.extend(['\\', character]),
                _ => escaped.push(character),
            }
        }
        for byte in part.invalid() {
            write!(escaped, "\\x{byte:02x}").expect("a string takes any text");
        }
    }
    escaped
}

pub(crate) fn unescape(escaped: &str) -> Result<Vec<u8>> {
    let mut name = Vec::with_capacity(escaped.len());
    let mut rest = escaped;
    while let Some((plain, sequence)) = rest.split_once('\\') {
        name.extend_from_slice(plain.as_bytes());
        let length = unescape_one(sequence, &mut name).with_context(|| format!("{escaped:?} is not a valid name"))?;
        rest = &sequence[length..];
    }
    name.extend_from_slice(rest.as_bytes());
    Ok(name)
}

/// Adds to `name` what the text after a backslash stands for. Returns how many bytes of the text that took.
fn unescape_one(sequence: &str, name: &mut Vec<u8>) -> Result<usize> {
    let number_of = |digits: usize| {
        let text = sequence.get(1..=digits).context("it ends in the middle of a number")?;
        anyhow::Ok(u32::from_str_radix(text, 16)?)
    };
    let byte = match sequence.bytes().next() {
        Some(b'x') => {
            name.push(number_of(2)? as u8);
            return Ok(3);
        }
        Some(letter @ (b'u' | b'U')) => {
            let digits = if letter == b'u' { 4 } else { 8 };
            let character = char::try_from(number_of(digits)?)?;
            name.extend_from_slice(character.to_string().as_bytes());
            return Ok(1 + digits);
        }
        Some(byte @ (b'\\' | b'"')) => byte,
        Some(b'a') => 0x07,
        Some(b'b') => 0x08,
        Some(b't') => b'\t',
        Some(b'n') => b'\n',
        Some(b'v') => 0x0b,
        Some(b'f') => 0x0c,
        Some(b'r') => b'\r',
        _ => bail!("it has an unknown escape"),
    };
    name.push(byte);
    Ok(1)
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use rustic_core::repofile;

    use super::*;

    /// Release 0.2.0 wrote its names with `rustic_core`.
    #[test]
    fn every_byte_of_a_name_means_the_same_to_rustic() {
        let name: Vec<u8> = (1..=255).chain("é\\x41".bytes()).collect();
        let theirs = repofile::Node::new_node(OsStr::from_bytes(&name), repofile::NodeType::File, Default::default());
        assert_eq!(unescape(&theirs.name).unwrap(), name);
        let ours = repofile::Node { name: escape(&name), ..theirs };
        assert_eq!(ours.name().as_bytes(), name);
    }

    #[test]
    fn a_broken_escape_is_refused() {
        assert_eq!(unescape(r"\u00e9\U0001f600").unwrap(), "é😀".as_bytes());
        for escaped in ["\\", r"\x4", r"\xé", r"\q", r"\ud800"] {
            assert!(unescape(escaped).is_err(), "{escaped}");
        }
    }
}
