//! A node's end of an exchange.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use secmpi_proto::frame::{receive, send};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};

use crate::content::{self, NoDigest};
use crate::disk::Disk;
use crate::file::File;
use crate::file_system::{FileSystem, Program};
use crate::paths::admit;
use crate::protocol::{StagingRequest, answer, receive_list, send_list};
use crate::send::pass_on;
use crate::store::store;
use crate::text::cannot;
use crate::walk::walk;

/// Serves one exchange from the disk, with the rights and the environment of the job, whose working directory is `base`.
pub async fn serve(base: &Path, stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
    serve_from(&Disk, base, stream).await
}

/// Serves one exchange from any file system, in which the job's working directory is `base`.
pub async fn serve_from(
    files: &impl FileSystem,
    base: &Path,
    stream: impl AsyncRead + AsyncWrite + Unpin,
) -> Result<()> {
    let stream = &mut BufReader::new(stream);
    match receive(stream).await? {
        StagingRequest::Store { bytes } => serve_store(files, base, bytes, stream).await?,
        StagingRequest::Survey { named } => serve_survey(files, base, named, stream).await?,
        StagingRequest::PassOn { digest } => pass_on(files, base, digest, stream).await?,
        StagingRequest::Read => serve_read(files, base, stream).await?,
        StagingRequest::Programs { directory, arguments } => {
            let programs = measure_programs(files, base, directory.map(PathBuf::from), arguments).await;
            send(stream, &answer(programs)).await?;
        }
    }
    // The owner may have all that it wanted, and be gone.
    let _ = stream.shutdown().await;
    Ok(())
}

async fn serve_store(
    files: &impl FileSystem,
    base: &Path,
    bytes: u64,
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> Result<()> {
    let room = answer(files.check_room(base, bytes));
    send(stream, &room).await?;
    if room.is_err() {
        return Ok(());
    }
    let stored = answer(store(files, base, stream).await);
    send(stream, &stored).await?;
    if stored.is_err() {
        // The owner is still writing, and must see the cause before it sees a broken stream.
        tokio::io::copy(stream, &mut tokio::io::sink()).await?;
    }
    Ok(())
}

async fn serve_survey(
    files: &impl FileSystem,
    base: &Path,
    named: Vec<OsString>,
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> Result<()> {
    let top = base.to_owned();
    let named: Vec<PathBuf> = named.into_iter().map(PathBuf::from).collect();
    let walked = files.run(move |files| walk(files, &top, Path::new(""), &named)).await;
    let walked = walked.with_context(|| cannot("read", base))?;
    send_list(stream, Vec::from_iter(walked.into_iter().map(|walked| walked.entry))).await?;

    for name in receive_list::<OsString>(stream).await? {
        let measured = measure(files, &base.join(admit(&name)?), name.as_ref()).await;
        send(stream, &measured.map_err(|error| error.to_string())).await?;
    }
    Ok(())
}

async fn serve_read(
    files: &impl FileSystem,
    base: &Path,
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> Result<()> {
    for name in receive_list::<OsString>(stream).await? {
        let opened = files.open(&base.join(admit(&name)?)).await;
        // If the file cannot be read, the owner has been told, and decides what that means.
        let _unreadable = content::send(stream, opened, NoDigest, |_| {}).await?;
    }
    Ok(())
}

async fn measure(files: &impl FileSystem, path: &Path, name: &Path) -> std::io::Result<File> {
    content::measure(files.open(path).await?, name).await
}

async fn measure_programs(
    files: &impl FileSystem,
    base: &Path,
    directory: Option<PathBuf>,
    arguments: Vec<OsString>,
) -> Result<Vec<File>> {
    let base = base.to_owned();
    let programs = files.run(move |files| files.find_programs(&base, directory.as_deref(), &arguments)).await;
    let mut measured = Vec::new();
    for Program { path, name } in programs {
        match measure(files, &path, &name).await {
            Ok(file) if measured.contains(&file) => {}
            Ok(file) => measured.push(file),
            // A program may be executable and yet not readable.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            Err(error) => return Err(error).context(cannot("read", &name)),
        }
    }
    Ok(measured)
}
