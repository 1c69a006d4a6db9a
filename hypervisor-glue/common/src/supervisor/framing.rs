//! A message is one line of JSON.

use std::io::{self, BufRead, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The list of the largest cluster takes a tenth of this.
const MAX_MESSAGE: u64 = 1 << 20;

pub(super) fn send(mut socket: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    socket.write_all(&line)
}

/// Gives `None` once the other end has closed the socket. A message that is malformed or too long is `InvalidData`.
pub(super) fn receive<T: DeserializeOwned>(socket: impl BufRead) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    let length = socket.take(MAX_MESSAGE).read_until(b'\n', &mut line)?;
    if length == 0 {
        return Ok(None);
    }
    serde_json::from_slice(&line).map(Some).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}
