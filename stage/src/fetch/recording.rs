//! Fetching from a node that no longer exists. Before it ends, the node asks itself what a fetch would ask, and
//! [`record`] keeps the answers. Later [`replay`] gives them to the owner's ordinary [`super::fetch`].

use std::collections::HashMap;
use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use secmpi_proto::frame::{encode, receive, send};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::pattern::Patterns;
use super::survey::{Known, Listed, Survey};
use crate::file::File;
use crate::nodes::{Nodes, ask};
use crate::protocol::{Answer, Entry, MAX_PIECE, Piece, StagingRequest, receive_list, send_list};

const NOT_KEPT: &str = "no --stage-out named it when the job was submitted, so its node did not keep it";

/// What a fetch will ask for.
#[derive(Debug, Serialize, Deserialize)]
pub struct Wanted {
    pub patterns: Vec<PathBuf>,
    /// What was staged in.
    pub inputs: Vec<File>,
    /// If a pattern matches nothing it may be misspelt, so every new file is kept. A volume keeps those by itself.
    pub keeps_all_in_doubt: bool,
}

/// All of a node's entries. The contents of its results are kept apart.
#[derive(Default, Serialize, Deserialize)]
pub struct Recording {
    entries: Vec<Recorded>,
}

#[derive(Serialize, Deserialize)]
struct Recorded {
    entry: Entry,
    /// Of a result, or of an input that is unchanged.
    file: Option<File>,
    /// Where its pieces stand among the contents.
    pieces: Option<Range<u64>>,
}

/// The bytes that [`record`] has written.
pub trait RecordedContents {
    /// At least one byte from `offset` on, and at most `limit`.
    fn read(&mut self, offset: u64, limit: u64) -> impl Future<Output = Result<Vec<u8>>> + Send;
}

/// Lists the files of the first of `nodes`, and writes those that are wanted to `contents`.
pub async fn record(
    nodes: &impl Nodes,
    wanted: &Wanted,
    contents: &mut (impl AsyncWrite + Unpin),
) -> Result<Recording> {
    let known = Known::new(&wanted.inputs, &[]);
    let named = Patterns::new(&wanted.patterns)?;
    let mut survey = Survey::take(nodes, 0, &named, &known).await?;
    let matches_nothing = |number| survey.tree.keys().all(|name| named.matched(number, name).is_none());
    let is_in_doubt = wanted.keeps_all_in_doubt && (0..named.names.len()).any(matches_nothing);
    if is_in_doubt {
        let all = Patterns::new(&[&wanted.patterns[..], &[".".into()]].concat())?;
        survey = Survey::take(nodes, 0, &all, &known).await?;
    }

    let mut entries = Vec::new();
    let mut results = Vec::new();
    for (name, Listed { entry, file, is_input }) in survey.tree {
        let is_taken = named.root(&name).is_some();
        // An input that is asked for by name comes back if the owner lacks it by then.
        let is_result = if is_input { is_taken && !named.names.is_empty() } else { is_taken || is_in_doubt };
        if is_result && file.is_some() {
            results.push(entries.len());
        }
        entries.push(Recorded { entry, file: file.filter(|_| is_result || is_input), pieces: None });
    }

    let stream = &mut BufReader::new(ask(nodes, 0, StagingRequest::Read).await?);
    send_list(stream, results.iter().map(|&index| &entries[index].entry.path)).await?;
    let mut offset = 0;
    for index in results {
        let length = copy_pieces(stream, contents).await?;
        entries[index].pieces = Some(offset..offset + length);
        offset += length;
    }
    Ok(Recording { entries })
}

/// Copies one file's pieces as they are, and returns how many bytes that took.
async fn copy_pieces(from: &mut (impl AsyncRead + Unpin), to: &mut (impl AsyncWrite + Unpin)) -> Result<u64> {
    let mut copied = 0;
    loop {
        let piece: Piece = receive(from).await.context("the transfer broke off")?;
        let mut bytes = encode(&piece);
        if let Piece::Data(length) = piece {
            ensure!(length as usize <= MAX_PIECE, "a piece of {length} bytes is too long");
            let start = bytes.len();
            bytes.resize(start + length as usize, 0);
            from.read_exact(&mut bytes[start..]).await.context("the transfer broke off")?;
        }
        to.write_all(&bytes).await?;
        copied += bytes.len() as u64;
        if matches!(piece, Piece::End | Piece::Failed(_)) {
            return Ok(copied);
        }
    }
}

/// Serves one exchange of a fetch, as the node would have.
pub async fn replay(
    recording: &Recording,
    mut contents: impl RecordedContents,
    stream: impl AsyncRead + AsyncWrite + Unpin,
) -> Result<()> {
    let stream = &mut BufReader::new(stream);
    let by_path: HashMap<_, _> = recording.entries.iter().map(|recorded| (&recorded.entry.path, recorded)).collect();
    match receive(stream).await? {
        StagingRequest::Survey { .. } => {
            send_list(stream, Vec::from_iter(recording.entries.iter().map(|recorded| &recorded.entry))).await?;
            for name in receive_list::<OsString>(stream).await? {
                let file = by_path.get(&name).and_then(|recorded| recorded.file.clone());
                let answer: Answer<File> = file.ok_or_else(|| NOT_KEPT.into());
                send(stream, &answer).await?;
            }
        }
        StagingRequest::Read => {
            for name in receive_list::<OsString>(stream).await? {
                let Some(mut rest) = by_path.get(&name).and_then(|recorded| recorded.pieces.clone()) else {
                    send(stream, &Piece::Failed(NOT_KEPT.into())).await?;
                    continue;
                };
                while !rest.is_empty() {
                    let bytes = contents.read(rest.start, rest.end - rest.start).await?;
                    stream.write_all(&bytes).await?;
                    rest.start += bytes.len() as u64;
                }
            }
        }
        _ => bail!("a node that has ended takes no files and runs no program"),
    }
    Ok(stream.flush().await?)
}
