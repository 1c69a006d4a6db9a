//! One file's bytes and holes on a stream.

use std::fs;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use secmpi_proto::frame;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::disk::{self, blocking, cannot};
use crate::file::{File, Tally};
use crate::protocol::{Answer, MAX_PIECE, Piece};

/// Hashing a hole takes time that cannot be cancelled.
const MAX_HOLE: u64 = 64 << 20;

struct Reader {
    file: fs::File,
    /// As it was opened: a log that grows is not chased.
    size: u64,
    tally: Tally,
    buffer: Vec<u8>,
}

impl Reader {
    fn next(&mut self) -> io::Result<Piece> {
        let at = self.tally.size;
        if at >= self.size {
            return Ok(Piece::End);
        }
        let data = match seek(&self.file, SeekFrom::Data(at)) {
            Err(Errno::NXIO) => self.file.metadata()?.len(),
            data => data?,
        };
        if data > at {
            let length = (data.min(self.size) - at).min(MAX_HOLE);
            self.tally.add_zeros(length);
            return Ok(Piece::Hole(length));
        }
        let hole = seek(&self.file, SeekFrom::Hole(at)).map_or(self.size, |hole| hole.clamp(at + 1, self.size));
        self.buffer.resize((hole - at).min(MAX_PIECE as u64) as usize, 0);
        let length = self.file.read_at(&mut self.buffer, at)?;
        self.tally.add(&self.buffer[..length]);
        Ok(if length == 0 { Piece::End } else { Piece::Data(length as u32) })
    }
}

/// Sends the file at `source`. If it cannot be read, the other end is told, and the stream stays in step.
pub(crate) async fn send(
    output: &mut (impl AsyncWrite + Unpin),
    source: PathBuf,
    name: &Path,
    progress: impl Fn(u64),
) -> Result<io::Result<File>> {
    let step = |mut reader: Reader| reader.next().map(|piece| (piece, reader));
    let open = move || {
        let (file, size) = disk::open(&source)?;
        step(Reader { file, size, tally: Tally::default(), buffer: Vec::new() })
    };
    let mut next = blocking(open).await;
    loop {
        let (piece, reader) = match next {
            Ok(next) => next,
            Err(error) => {
                frame::send(output, &Piece::Failed(error.to_string())).await?;
                return Ok(Err(error));
            }
        };
        frame::send(output, &piece).await?;
        match piece {
            Piece::Data(length) => {
                output.write_all(&reader.buffer[..length as usize]).await?;
                progress(length.into());
            }
            Piece::End => return Ok(Ok(reader.tally.named(name))),
            _ => {}
        }
        next = if reader.tally.size < reader.size { blocking(move || step(reader)).await } else { step(reader) };
    }
}

/// Receives a file into the new file `path`, and gives it unsynced. The inner error is why the sender could not read it.
pub(crate) async fn receive(
    input: &mut (impl AsyncRead + Unpin),
    path: PathBuf,
    name: &Path,
    progress: impl Fn(u64),
) -> Result<Answer<(File, fs::File)>> {
    let create = move || fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    let mut file = blocking(create).await.with_context(|| cannot("write", name))?;
    let (mut tally, mut buffer) = (Tally::default(), Vec::new());
    loop {
        let hole = match frame::receive(input).await.context("the transfer broke off")? {
            Piece::Data(length) => {
                ensure!(length as usize <= MAX_PIECE, "a piece of {length} bytes is too long");
                buffer.resize(length as usize, 0);
                input.read_exact(&mut buffer).await.context("the transfer broke off")?;
                progress(length.into());
                None
            }
            Piece::Hole(length) => {
                ensure!(length <= MAX_HOLE, "a hole of {length} bytes is too long");
                Some(length)
            }
            Piece::End => return Ok(Ok((tally.named(name), file))),
            Piece::Failed(why) => return Ok(Err(why)),
        };
        let write = move || {
            if let Some(length) = hole {
                tally.add_zeros(length);
                file.set_len(tally.size)?;
            } else {
                file.write_all_at(&buffer, tally.size)?;
                tally.add(&buffer);
            }
            io::Result::Ok((file, tally, buffer))
        };
        (file, tally, buffer) = blocking(write).await.with_context(|| cannot("write", name))?;
    }
}
