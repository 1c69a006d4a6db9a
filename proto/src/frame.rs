//! The one framing of messages: a length in four little-endian bytes, then that much of postcard's encoding.

use std::io::{self, ErrorKind, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER: usize = size_of::<u32>();

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(message, vec![0; HEADER]).expect("messages always encode");
    let length = u32::try_from(bytes.len() - HEADER).expect("messages are far below 4 GiB");
    bytes[..HEADER].copy_from_slice(&length.to_le_bytes());
    bytes
}

fn length(header: [u8; HEADER], limit: usize) -> io::Result<usize> {
    match u32::from_le_bytes(header) as usize {
        length if length <= limit => Ok(length),
        length => Err(io::Error::new(
            ErrorKind::InvalidData,
            format!("a message of {length} bytes is too long; the limit is {limit}"),
        )),
    }
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
}

/// Reads one message of at most `limit` bytes, and no byte more.
pub fn read<T: DeserializeOwned>(input: &mut impl Read, limit: usize) -> io::Result<T> {
    let mut header = [0; HEADER];
    input.read_exact(&mut header)?;
    let mut body = vec![0; length(header, limit)?];
    input.read_exact(&mut body)?;
    decode(&body)
}

/// Takes the first message out of `buffer`, if all of it is there.
pub fn take<T: DeserializeOwned>(buffer: &mut Vec<u8>, limit: usize) -> io::Result<Option<T>> {
    let Some((header, rest)) = buffer.split_first_chunk() else { return Ok(None) };
    let length = length(*header, limit)?;
    let Some(message) = rest.get(..length).map(decode).transpose()? else { return Ok(None) };
    buffer.drain(..HEADER + length);
    Ok(Some(message))
}

#[cfg(feature = "tokio")]
pub use asynchronous::{receive, send};

#[cfg(feature = "tokio")]
mod asynchronous {
    use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

    use super::{DeserializeOwned, HEADER, Serialize, decode, encode, io, length};

    /// Above the plan of the largest job, with the largest environment that Linux allows.
    const MAX_MESSAGE: usize = 32 << 20;

    pub async fn send(output: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
        output.write_all(&encode(message)).await?;
        output.flush().await
    }

    /// Reads one message of at most 32 MiB, and no byte more. Cancelling it loses the part that was read.
    pub async fn receive<T: DeserializeOwned>(input: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
        let mut header = [0; HEADER];
        input.read_exact(&mut header).await?;
        let mut body = vec![0; length(header, MAX_MESSAGE)?];
        input.read_exact(&mut body).await?;
        decode(&body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_read_back_once_it_is_whole() {
        let bytes = encode(&"text");
        assert_eq!(read::<String>(&mut &bytes[..], 5).unwrap(), "text");
        assert_eq!(take::<String>(&mut bytes[..bytes.len() - 1].to_vec(), 5).unwrap(), None);
        let mut two = bytes.repeat(2);
        assert_eq!((take::<String>(&mut two, 5).unwrap().unwrap(), two), ("text".into(), bytes));
    }

    #[test]
    fn a_long_message_is_refused_by_its_length_alone() {
        let header = 100u32.to_le_bytes();
        for error in [read::<()>(&mut &header[..], 99).unwrap_err(), take::<()>(&mut header.to_vec(), 99).unwrap_err()]
        {
            assert_eq!(error.to_string(), "a message of 100 bytes is too long; the limit is 99");
        }
    }
}
