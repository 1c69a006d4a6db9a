//! Where a receipt goes. It takes the place of nothing but an empty file or its own job's earlier receipt.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::iter::once;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use secmpi_stage::{File, suffixed};
use secmpi_wire::JobId;
use serde_json::Value;

use crate::console::note;
use secmpi_config::json_file;

/// Finds out before the job, not after it, that its receipt cannot be written.
pub(crate) fn check_destination(path: &Path) -> Result<()> {
    if is_stream(path) { Ok(()) } else { json_file::temporary_for(path).map(drop) }
}

/// Whether `path` is a pipe, a device, a descriptor such as `/dev/stdout`, or a link to a file that is yet to be.
fn is_stream(path: &Path) -> bool {
    match path.metadata() {
        Ok(found) if found.is_file() => {
            path.is_symlink()
                && ["/dev/fd", "/dev/stdout", "/dev/stderr", "/proc"].iter().any(|it| path.starts_with(it))
        }
        Ok(found) => !found.is_dir(),
        Err(_) => path.is_symlink(),
    }
}

/// The job whose receipt is at `path`, unless that file is one of `results`.
fn job_at(path: &Path, results: &[File]) -> Option<JobId> {
    let size = path.metadata().ok().filter(fs::Metadata::is_file)?.len();
    let is_result =
        |file: &File| file.size == size && File::measure(path, path).is_ok_and(|it| it.sha256 == file.sha256);
    if results.iter().any(is_result) {
        return None;
    }
    let mut value = json_file::read(path, u64::MAX).ok().filter(|value| value["signature"].is_string())?;
    serde_json::from_value(value["job"].take()).ok()
}

pub(super) fn put(path: &Path, job: JobId, receipt: &Value, results: &[File]) -> Result<PathBuf> {
    let failed = || format!("cannot write {}", path.display());
    if is_stream(path) {
        let mut stream = OpenOptions::new().append(true).create(true).open(path).with_context(failed)?;
        stream.write_all(json_file::text(receipt)?.as_bytes()).with_context(failed)?;
        return Ok(path.to_owned());
    }
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let is_absent = |path: &PathBuf| path.symlink_metadata().is_err();
    if let Some(other) = job_at(path, results).filter(|other| *other != job) {
        let kept = suffixed(&real(path), &format!("{other:.8}")).find(is_absent).expect("names abound");
        let place = real(path);
        fs::rename(&place, &kept).with_context(failed)?;
        json_file::write(&place, receipt).inspect_err(|_| drop(fs::rename(&kept, &place)))?;
        note(format_args!("the earlier receipt is now {}", kept.display()));
        return Ok(path.to_owned());
    }
    let is_placeholder = |path: &Path| {
        path.metadata().is_ok_and(|found| found.is_file() && found.len() == 0)
            && !results.iter().any(|file| real(path).ends_with(&file.path))
    };
    let is_free = |path: &PathBuf| is_absent(path) || is_placeholder(path) || job_at(path, results) == Some(job);
    let place = once(path.to_owned()).chain(suffixed(path, &format!("{job:.8}"))).find(is_free).expect("names abound");
    json_file::write(&real(&place), receipt)?;
    if place != path {
        note(format_args!("{} holds something else, so the receipt is {}", path.display(), place.display()));
    }
    Ok(place)
}
