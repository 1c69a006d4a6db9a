//! The files from which a submission's nodes start their VMs. The owner sends them once, whatever the number of nodes.

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use secmpi_proto::gateway::{PutVmFile, vm_files};
use tokio::fs::{self, File};
use tokio::io::{AsyncRead, AsyncReadExt, BufReader, copy, copy_buf, sink};

const BUFFER: usize = 1 << 20;

/// Reads all of the file from `owner`, even if it cannot be stored.
pub(super) async fn put(request: &PutVmFile, owner: impl AsyncRead + Unpin) -> Result<()> {
    let mut contents = BufReader::with_capacity(BUFFER, owner.take(request.size));
    let stored = store(request, &mut contents).await;
    copy(&mut contents, &mut sink()).await?;
    let directory = vm_files(&request.submission);
    let advice = "make room there, or name another directory with --storage";
    stored.with_context(|| format!("cannot write {} into {}: {advice}", request.name, directory.display()))
}

/// The file appears whole or not at all, since nodes of other tasks may be reading an earlier copy.
async fn store(request: &PutVmFile, contents: &mut BufReader<impl AsyncRead + Unpin>) -> Result<()> {
    let is_plain_name = Path::new(&request.name).file_name().is_some_and(|name| name == request.name.as_str());
    ensure!(is_plain_name, "that is not the name of a file");
    let directory = vm_files(&request.submission);
    match fs::create_dir(&directory).await {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        made => made?,
    }

    let partial = directory.join(format!("{}.{}", request.name, u64::from_le_bytes(secmpi_wire::random())));
    let mut file = File::options().write(true).create_new(true).mode(0o700).open(&partial).await?;
    let length = copy_buf(contents, &mut file).await?;
    ensure!(length == request.size, "the file was cut short");
    file.sync_all().await?;
    // A program that is still open for writing cannot be run.
    drop(file);
    Ok(fs::rename(partial, directory.join(&request.name)).await?)
}

/// Whether the submission's directory holds these files, and no task any more.
pub(super) async fn are_all_that_is_left(submission: &Path) -> io::Result<bool> {
    let mut entries = match fs::read_dir(submission).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        entries => entries?,
    };
    let mut paths = Vec::new();
    while let Some(entry) = entries.next_entry().await? {
        paths.push(entry.path());
    }
    Ok(paths == [vm_files(submission)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_file_that_is_cut_short_or_names_another_directory_is_refused() {
        let submission = tempfile::tempdir().unwrap();
        let request = |name: &str, size| PutVmFile { submission: submission.path().into(), name: name.into(), size };
        assert!(put(&request("../outside", 4), &b"data"[..]).await.is_err());
        assert!(put(&request("initrd", 5), &b"data"[..]).await.is_err());
        assert!(!vm_files(submission.path()).join("initrd").exists());

        put(&request("initrd", 4), &b"data"[..]).await.unwrap();
        assert_eq!(std::fs::read(vm_files(submission.path()).join("initrd")).unwrap(), b"data");
        assert!(are_all_that_is_left(submission.path()).await.unwrap());
        std::fs::create_dir(submission.path().join("1")).unwrap();
        assert!(!are_all_that_is_left(submission.path()).await.unwrap());
    }
}
