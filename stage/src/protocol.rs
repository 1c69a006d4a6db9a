//! The messages of one exchange. A *list* is a `Some` for each item, and then a `None`.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use secmpi_proto::frame::{receive, send};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

/// The most files, directories and links on one node.
pub const MAX_ENTRIES: usize = 1 << 24;
/// The most bytes in one [`Piece::Data`].
pub const MAX_PIECE: usize = 1 << 20;
/// The most bytes in one [`Piece::Hole`]. Hashing a hole takes time, and cannot be cancelled.
pub const MAX_HOLE: u64 = 64 << 20;

/// A failure is carried as its message.
pub type Answer<T> = Result<T, String>;

#[derive(Debug, Serialize, Deserialize)]
pub enum StagingRequest {
    /// The node answers whether it has room. Then it gets a list of entries, each file followed by its pieces, and
    /// answers again.
    Store { bytes: u64 },
    /// The node sends a list of all its entries, following the links on the way to these paths. Then it gets a list of
    /// paths, and answers each with its digest.
    Survey { named: Vec<OsString> },
    /// The node gets a list of paths, and sends the pieces of each.
    Read,
    /// The node answers with the programs that these arguments of a launcher name, if it starts in that directory.
    Programs { directory: Option<OsString>, arguments: Vec<OsString> },
    /// The node sends all that it has, as another node's `Store` wants it. It ends the list only if its files have this
    /// digest.
    PassOn { digest: [u8; 32] },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub path: OsString,
    pub kind: EntryKind,
    pub mode: u32,
    pub modified: Time,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EntryKind {
    Directory,
    /// `stored` leaves out its holes.
    File {
        size: u64,
        stored: u64,
    },
    Link(OsString),
    /// A socket, a pipe or a device.
    Special,
    /// Something that cannot be carried, and why.
    Unfit(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

impl Time {
    /// The time of the links and empty directories that were staged in. They have no digest to be known by.
    pub const STAGED: Self = Self { seconds: 0, nanoseconds: 0 };
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Piece {
    /// Followed by that many bytes.
    Data(u32),
    Hole(u64),
    End,
    /// The rest could not be read.
    Failed(String),
}

pub async fn send_list<T: Serialize>(
    output: &mut (impl AsyncWrite + Unpin),
    items: impl IntoIterator<Item = T>,
) -> Result<()> {
    for item in items {
        send(output, &Some(item)).await?;
        // A stream that never fills would keep the thread to itself.
        tokio::task::consume_budget().await;
    }
    Ok(send(output, &None::<T>).await?)
}

pub async fn receive_list<T: DeserializeOwned>(input: &mut (impl AsyncRead + Unpin)) -> Result<Vec<T>> {
    let mut items = Vec::new();
    while let Some(item) = receive(input).await? {
        ensure!(items.len() < MAX_ENTRIES, "there are more than {MAX_ENTRIES} files: pack them into an archive");
        items.push(item);
        tokio::task::consume_budget().await;
    }
    Ok(items)
}

pub async fn receive_answer<T: DeserializeOwned>(input: &mut (impl AsyncRead + Unpin)) -> Result<T> {
    receive::<Answer<T>>(input).await?.map_err(anyhow::Error::msg)
}

pub fn answer<T>(result: Result<T>) -> Answer<T> {
    result.map_err(|error| format!("{error:#}"))
}
