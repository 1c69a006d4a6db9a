//! One file's bytes and holes on a stream. Both directions of staging use this sender and this receiver.

use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use secmpi_proto::frame;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::file::{File, FileDigest};
use crate::file_system::OpenFile;
use crate::protocol::{Answer, MAX_HOLE, MAX_PIECE, Piece};
use crate::text::cannot;

/// Sees a file's content pass. The owner hashes it, and a node has no need to.
pub(crate) trait Digest: Send + 'static {
    fn data(&mut self, bytes: &[u8]);
    fn hole(&mut self, length: u64);
}

impl Digest for FileDigest {
    fn data(&mut self, bytes: &[u8]) {
        self.add(bytes);
    }

    fn hole(&mut self, length: u64) {
        self.add_zeros(length);
    }
}

pub(crate) struct NoDigest;

impl Digest for NoDigest {
    fn data(&mut self, _: &[u8]) {}

    fn hole(&mut self, _: u64) {}
}

/// How far a file has been read or written. It goes along to the thread that does the work.
struct Cursor<D> {
    offset: u64,
    /// The bytes of the latest [`Piece::Data`].
    buffer: Vec<u8>,
    digest: D,
}

impl<D: Digest> Cursor<D> {
    fn new(digest: D) -> Self {
        Self { offset: 0, buffer: Vec::new(), digest }
    }

    /// Reads the next piece before `end`.
    fn read<F: OpenFile>(&mut self, file: &F, end: u64, longest_hole: u64) -> io::Result<Piece> {
        let data = match file.next_data(self.offset)? {
            Some(data) => data,
            None => {
                let size = file.size()?;
                size..size
            }
        };
        if data.start > self.offset {
            let length = (data.start.min(end) - self.offset).min(longest_hole);
            self.digest.hole(length);
            self.offset += length;
            return Ok(Piece::Hole(length));
        }
        let wanted = data.end.min(end).saturating_sub(self.offset).min(F::STEP as u64);
        self.buffer.resize(wanted as usize, 0);
        let length = file.read_at(&mut self.buffer, self.offset)?;
        self.buffer.truncate(length);
        self.digest.data(&self.buffer);
        self.offset += length as u64;
        // A job that still runs may have shortened the file.
        Ok(if length == 0 { Piece::End } else { Piece::Data(length as u32) })
    }

    fn write_data(&mut self, file: &impl OpenFile) -> io::Result<()> {
        file.write_all_at(&self.buffer, self.offset)?;
        self.digest.data(&self.buffer);
        self.offset += self.buffer.len() as u64;
        Ok(())
    }

    fn write_hole(&mut self, file: &impl OpenFile, length: u64) -> io::Result<()> {
        file.set_size(self.offset + length)?;
        self.digest.hole(length);
        self.offset += length;
        Ok(())
    }
}

/// Cuts a file into pieces.
struct Reader<F, D> {
    file: F,
    cursor: Cursor<D>,
    /// The file's size when it was opened. A log that grows is not chased.
    end: u64,
    longest_hole: u64,
}

impl<F: OpenFile, D: Digest> Reader<F, D> {
    fn new(file: F, digest: D, longest_hole: u64) -> io::Result<Self> {
        Ok(Self { end: file.size()?, file, cursor: Cursor::new(digest), longest_hole })
    }

    async fn next(self) -> io::Result<(Self, Piece)> {
        if self.cursor.offset >= self.end {
            return Ok((self, Piece::End));
        }
        let Self { file, mut cursor, end, longest_hole } = self;
        let (file, (piece, cursor)) = file.run(move |file| (cursor.read(file, end, longest_hole), cursor)).await;
        Ok((Self { file, cursor, end, longest_hole }, piece?))
    }
}

/// The size and the digest of `file`, under the name `name`.
pub(crate) async fn measure<F: OpenFile>(file: F, name: &Path) -> io::Result<File> {
    let mut reader = Reader::new(file, FileDigest::default(), F::STEP as u64)?;
    loop {
        let piece;
        (reader, piece) = reader.next().await?;
        if matches!(piece, Piece::End) {
            return Ok(reader.cursor.digest.named(name));
        }
    }
}

/// Sends a file, and gives `digest` back. The inner error is why the file could not be opened or read: the other end
/// has been told, and the stream is still in step.
pub(crate) async fn send<D: Digest>(
    output: &mut (impl AsyncWrite + Unpin),
    opened: io::Result<impl OpenFile>,
    digest: D,
    progress: impl Fn(u64),
) -> Result<io::Result<D>> {
    let mut reader = match opened.and_then(|file| Reader::new(file, digest, MAX_HOLE)) {
        Ok(reader) => reader,
        Err(error) => return send_failure(output, error).await,
    };
    loop {
        let piece;
        (reader, piece) = match reader.next().await {
            Ok(next) => next,
            Err(error) => return send_failure(output, error).await,
        };
        frame::send(output, &piece).await?;
        match piece {
            Piece::Data(length) => {
                output.write_all(&reader.cursor.buffer).await?;
                progress(length.into());
            }
            Piece::End => return Ok(Ok(reader.cursor.digest)),
            Piece::Hole(_) | Piece::Failed(_) => {}
        }
    }
}

async fn send_failure<D>(output: &mut (impl AsyncWrite + Unpin), error: io::Error) -> Result<io::Result<D>> {
    frame::send(output, &Piece::Failed(error.to_string())).await?;
    Ok(Err(error))
}

/// Receives into the empty `file`, and gives it back unsynced, with `digest`. The inner error is why the sender could
/// not read the file. `name` is for messages.
pub(crate) async fn receive<F: OpenFile, D: Digest>(
    input: &mut (impl AsyncRead + Unpin),
    mut file: F,
    name: &Path,
    digest: D,
    progress: impl Fn(u64),
) -> Result<Answer<(F, D)>> {
    let mut cursor = Cursor::new(digest);
    loop {
        let written;
        (file, (written, cursor)) = match frame::receive(input).await.context("the transfer broke off")? {
            Piece::Data(length) => {
                ensure!(length as usize <= MAX_PIECE, "a piece of {length} bytes is too long");
                cursor.buffer.resize(length as usize, 0);
                input.read_exact(&mut cursor.buffer).await.context("the transfer broke off")?;
                progress(length.into());
                file.run(move |file| (cursor.write_data(file), cursor)).await
            }
            Piece::Hole(length) => {
                ensure!(length <= MAX_HOLE, "a hole of {length} bytes is too long");
                file.run(move |file| (cursor.write_hole(file, length), cursor)).await
            }
            Piece::End => return Ok(Ok((file, cursor.digest))),
            Piece::Failed(why) => return Ok(Err(why)),
        };
        written.with_context(|| cannot("write", name))?;
    }
}
