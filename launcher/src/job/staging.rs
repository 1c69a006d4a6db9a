//! `--stage-in` and `--stage-out`: files between the owner's directory and the nodes' private ones.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use secmpi_channel::receive;
use secmpi_channel::stage::{self, File, Manifest, confined};
use secmpi_proto::control::{Output, Request};
use tokio::io::AsyncWriteExt;

use super::{Job, all_nodes};
use crate::console::{counted, note};

pub(super) struct Paths {
    /// Each path here, and its name on the nodes.
    pub inputs: Vec<(PathBuf, PathBuf)>,
    pub outputs: Vec<PathBuf>,
}

/// A relative path keeps its place, so that the same command line works. An absolute one, or one with `..`, goes to
/// the top.
fn name_on_nodes(path: &Path) -> Option<PathBuf> {
    confined(path).or_else(|| path.file_name().map(PathBuf::from))
}

impl Paths {
    pub fn check(stage_in: &[PathBuf], stage_out: &[PathBuf]) -> Result<Self> {
        let mut inputs: Vec<(PathBuf, PathBuf)> = Vec::new();
        for path in stage_in {
            let real = path.canonicalize().with_context(|| format!("cannot stage in {}", path.display()))?;
            ensure!(
                real.is_file() || real.is_dir(),
                "cannot stage in {}: it is not a file or a directory",
                path.display()
            );
            let name = name_on_nodes(path)
                .with_context(|| format!("cannot stage in {}: give the directory's name", path.display()))?;
            match inputs.iter().find(|(_, known)| *known == name) {
                Some((other, _)) if *other == real => {}
                Some((other, _)) => {
                    bail!("{} and {} would both be {} on the nodes", other.display(), path.display(), name.display())
                }
                None => inputs.push((real, name)),
            }
        }
        let output = |path: &PathBuf| {
            confined(path).with_context(|| {
                format!("cannot stage out {}: give a path inside the working directory, without ..", path.display())
            })
        };
        Ok(Self { inputs, outputs: stage_out.iter().map(output).collect::<Result<_>>()? })
    }
}

/// An argument that is the very path of a staged file from outside the working directory becomes its path on the nodes.
pub(super) fn staged_arguments(arguments: Vec<OsString>, stage_in: &[PathBuf]) -> Vec<OsString> {
    let moved = |argument: &OsString| {
        let path = stage_in.iter().find(|path| path.as_os_str() == argument && confined(path).is_none())?;
        Some(Path::new(".").join(name_on_nodes(path)?).into())
    };
    arguments.into_iter().map(|argument| moved(&argument).unwrap_or(argument)).collect()
}

/// Says how far a long transfer has come: often on a terminal, seldom in a log.
struct Progress {
    what: &'static str,
    bytes: Cell<u64>,
    shown: Cell<Instant>,
    pause: Duration,
}

impl Progress {
    fn new(what: &'static str) -> Self {
        let pause = Duration::from_secs(if std::io::stderr().is_terminal() { 2 } else { 10 });
        Self { what, bytes: Cell::new(0), shown: Cell::new(Instant::now()), pause }
    }

    fn add(&self, bytes: u64) {
        self.bytes.set(self.bytes.get() + bytes);
        if self.shown.get().elapsed() >= self.pause {
            self.shown.set(Instant::now());
            note(format_args!("{}: {} MiB so far", self.what, self.bytes.get() >> 20));
        }
    }
}

fn summary(files: &[File]) -> String {
    format!("{}, {} bytes", counted(files.len(), "file"), files.iter().map(|file| file.size).sum::<u64>())
}

fn show_skipped(manifest: &Manifest) {
    manifest.skipped.iter().for_each(|why| note(format_args!("warning: not staged: {why}")));
}

pub(super) async fn stage_in(job: &Job, inputs: &[(PathBuf, PathBuf)]) -> Result<Vec<File>> {
    if inputs.is_empty() {
        return Ok(Vec::new());
    }
    let progress = Progress::new("staging in");
    let sent = join_all((0..job.links.len()).map(|node| send_inputs(job, node, inputs, &progress))).await;
    let mut manifests = all_nodes(job.state.nodes.iter().map(|node| node.name.as_str()), sent)?;
    let first = manifests.swap_remove(0);
    ensure!(manifests.iter().all(|other| *other == first), "the staged files changed while they were being sent");
    show_skipped(&first);
    note(format_args!("staged in {}, on {}", summary(&first.files), counted(job.links.len(), "node")));
    Ok(first.files)
}

async fn send_inputs(job: &Job, node: usize, inputs: &[(PathBuf, PathBuf)], progress: &Progress) -> Result<Manifest> {
    let ((), stream) = job.call(node, &Request::StageIn).await?;
    let (mut answer, mut files) = tokio::io::split(stream);
    let send = async {
        let manifest = stage::pack(inputs, &mut files, |bytes| progress.add(bytes)).await?;
        files.shutdown().await?;
        Ok(manifest)
    };
    let confirm = async {
        let mut complaint = Vec::new();
        loop {
            match receive(&mut answer).await.context("the transfer broke off")? {
                Output::Stdout(text) | Output::Stderr(text) => complaint.extend(text.0),
                Output::Exit(0) => return Ok(()),
                Output::Exit(_) => bail!("{}", String::from_utf8_lossy(&complaint).trim()),
            }
        }
    };
    Ok(tokio::try_join!(biased; confirm, send)?.1)
}

pub(super) struct Results {
    pub files: Vec<File>,
    /// The paths that no node had.
    pub missing: Vec<PathBuf>,
}

/// Merges the nodes' results into one directory. Nothing that differs is overwritten by another node's copy.
struct Merge<'a> {
    base: &'a Path,
    inputs: HashMap<&'a str, &'a str>,
    written: HashMap<PathBuf, String>,
}

impl Merge<'_> {
    fn place(&mut self, file: &File, mut path: PathBuf, node: &str) -> Option<PathBuf> {
        if self.inputs.get(&*file.path) == Some(&&*file.sha256) && self.base.join(&path).exists() {
            return None;
        }
        while let Some(known) = self.written.get(&path) {
            if *known == file.sha256 {
                return None;
            }
            path.as_mut_os_string().push(format!(".{}", node.replace('/', "_")));
            note(format_args!("warning: {} differs between nodes; {node}'s is {}", file.path, path.display()));
        }
        self.written.insert(path.clone(), file.sha256.clone());
        Some(path)
    }
}

/// Fetches from one node after another, so that which copy keeps a contested name does not depend on timing.
pub(super) async fn stage_out(job: &Job, nodes: &[usize]) -> Result<Results> {
    let (paths, base) = (&job.state.stage_out, &job.state.results);
    let earlier = &job.state.staged_out;
    let mut results = Results { files: earlier.clone(), missing: paths.clone() };
    results.missing.retain(|wanted| !earlier.iter().any(|file| Path::new(&file.path).starts_with(wanted)));
    if paths.is_empty() {
        return Ok(results);
    }
    // The working directory itself is kept as the empty path, which an agent's command line cannot carry.
    let asked: Vec<_> =
        paths.iter().map(|path| if path == Path::new("") { ".".into() } else { path.clone() }).collect();
    let progress = Progress::new("staging out");
    let inputs = job.state.staged_in.iter().map(|file| (&*file.path, &*file.sha256)).collect();
    let written = earlier.iter().map(|file| (file.path.clone().into(), file.sha256.clone())).collect();
    let mut merge = Merge { base, inputs, written };
    let mut failure = None;
    for &node in nodes {
        let fetch = async {
            let ((), mut stream) = job.call(node, &Request::StageOut(asked.clone())).await?;
            let place = |file: &File, path: PathBuf| {
                results.missing.retain(|wanted| *wanted != path);
                merge.place(file, path, job.name(node))
            };
            anyhow::Ok(stage::unpack(&mut stream, base, paths, |bytes| progress.add(bytes), place).await?)
        };
        let manifest = match fetch.await {
            Ok(manifest) => manifest,
            Err(error) => {
                failure.get_or_insert(error.context(format!("cannot stage out from {}", job.name(node))));
                continue;
            }
        };
        show_skipped(&manifest);
        results.missing.retain(|wanted| !manifest.directories.contains(wanted));
        results.files.extend(manifest.files);
    }
    failure.map_or(Ok(()), Err)?;
    note(format_args!("staged out {}", summary(&results.files)));
    Ok(results)
}
