//! Typed messages on a byte stream, in the frames of `secmpi_proto::rank`.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Above the plan of the largest job, with the largest environment that Linux allows.
const MAX_MESSAGE: u32 = 32 << 20;

pub async fn send(output: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    output.write_all(&secmpi_proto::rank::frame(message)).await?;
    output.flush().await
}

/// Reads one message and no byte more. Cancelling it loses the part that was read.
pub async fn receive<T: DeserializeOwned>(input: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let length = input.read_u32_le().await?;
    if length > MAX_MESSAGE {
        return Err(io::Error::new(io::ErrorKind::InvalidData, format!("a message of {length} bytes is too long")));
    }
    let mut bytes = vec![0; length as usize];
    input.read_exact(&mut bytes).await?;
    postcard::from_bytes(&bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_long_message_is_refused_by_its_length_alone() {
        let error = receive::<()>(&mut &(MAX_MESSAGE + 1).to_le_bytes()[..]).await.unwrap_err();
        assert!(error.to_string().ends_with("is too long"), "{error}");
    }
}
