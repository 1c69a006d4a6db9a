//! Trees of files on a stream, for `--stage-in` and `--stage-out`.

mod pack;
#[cfg(test)]
mod tests;
mod unpack;

use std::ffi::OsString;
use std::io;
use std::path::{Component, Path, PathBuf};

use aws_lc_rs::digest;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub use pack::pack;
pub use unpack::unpack;

const CHUNK: usize = 256 << 10;
/// Permissions travel; set-ID bits do not.
const MODE_BITS: u32 = 0o777;

#[derive(Debug, Serialize, Deserialize)]
enum Entry {
    Directory {
        path: OsString,
        mode: u32,
    },
    /// Followed by its bytes.
    File {
        path: OsString,
        mode: u32,
        size: u64,
    },
    Link {
        path: OsString,
        target: OsString,
    },
    /// Something that is left out, and why.
    Skipped(String),
    /// Something that the sender could not read. The rest follows, and then the transfer fails.
    Failed(String),
    End,
}

/// A file that was carried.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct File {
    pub path: String,
    pub size: u64,
    pub sha256: String,
}

/// What one transfer carried, and what it left out.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    pub files: Vec<File>,
    pub directories: Vec<PathBuf>,
    pub skipped: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {}", .0.display(), .1)]
    Read(PathBuf, io::Error),
    #[error("cannot write {}: {}", .0.display(), .1)]
    Write(PathBuf, io::Error),
    #[error("refused {0:?}: it leads outside the staged paths")]
    Outside(PathBuf),
    #[error("the transfer broke off: {0}")]
    Stream(#[from] io::Error),
    #[error("{0}")]
    Sender(String),
}

/// `path` without `.` components, if it stays below the directory that it starts from.
pub fn confined(path: &Path) -> Option<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

/// Whether a link at `path` stays in the tree `root`. Only a leading `..` is allowed: a later one could follow a link.
fn link_stays_in(root: &Path, path: &Path, target: &Path) -> bool {
    let Ok(below) = path.strip_prefix(root) else { return false };
    let ups = target.components().take_while(|part| *part == Component::ParentDir).count();
    ups < below.components().count() && confined(&target.components().skip(ups).collect::<PathBuf>()).is_some()
}

enum CopyError {
    Read(io::Error),
    Write(io::Error),
}

/// Copies exactly `size` bytes, and returns their digest.
async fn copy(
    input: &mut (impl AsyncRead + Unpin),
    output: &mut (impl AsyncWrite + Unpin),
    size: u64,
    progress: &impl Fn(u64),
) -> Result<String, CopyError> {
    let mut digest = digest::Context::new(&digest::SHA256);
    let mut buffer = vec![0; size.min(CHUNK as u64) as usize];
    let mut left = size;
    while left > 0 {
        let chunk = &mut buffer[..left.min(CHUNK as u64) as usize];
        input.read_exact(chunk).await.map_err(CopyError::Read)?;
        digest.update(chunk);
        output.write_all(chunk).await.map_err(CopyError::Write)?;
        left -= chunk.len() as u64;
        progress(chunk.len() as u64);
    }
    output.flush().await.map_err(CopyError::Write)?;
    Ok(hex::encode(digest.finish()))
}
