//! A process's standard streams, as they travel between a node and the owner.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bytes(#[serde(with = "serde_bytes")] pub Vec<u8>);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Input {
    Data(Bytes),
    /// Only this closes the process's input, so that it never takes a part for the whole.
    End,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Output {
    Stdout(Bytes),
    Stderr(Bytes),
    /// The last message. A signal counts as 128 plus its number.
    Exit(u8),
}

/// What a reader of the job's kept output receives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LogEntry {
    Stdout(Bytes),
    Stderr(Bytes),
    /// This many bytes come before the next entry, and are not sent. Another command has shown them.
    Skipped(u64),
    /// The last message.
    End,
}
