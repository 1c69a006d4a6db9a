//! Where a receipt goes. It takes the place of nothing but an empty file or its own job's earlier receipt.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::iter::once;
use std::os::unix::fs::MetadataExt;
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
    let mut file = json_file::temporary_for(&real(path))?;
    file.write_all(json_file::text(receipt)?.as_bytes())
        .and_then(|()| file.as_file().sync_data())
        .with_context(failed)?;
    // Other jobs may be writing to this name, even from other machines. So no step here replaces a file: each either
    // moves one to a name that is this job's alone, or takes a name that is free.
    let mut places = once(path.to_owned()).chain(suffixed(path, &format!("{job:.8}")));
    let mut place = places.next().expect("names abound");
    loop {
        let real_place = real(&place);
        match occupant(&real_place, job, results) {
            Occupant::Nothing => {}
            Occupant::Disposable => set_aside(&real_place, job, results).with_context(failed)?,
            Occupant::AnotherReceipt if place == path => set_aside(&real_place, job, results).with_context(failed)?,
            Occupant::AnotherReceipt | Occupant::SomethingElse => {
                place = places.next().expect("names abound");
                continue;
            }
        }
        match file.persist_noclobber(&real_place) {
            Ok(_) => break,
            Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => file = failure.file,
            Err(failure) => return Err(failure.error).with_context(failed),
        }
    }
    // Not every file system can sync a directory.
    let _ = real(&place).parent().map(|directory| fs::File::open(directory)?.sync_all());
    if place != path {
        note(format_args!(
            "{} holds something other than a receipt, so this job's receipt is {}",
            path.display(),
            place.display()
        ));
    }
    Ok(place)
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

enum Occupant {
    Nothing,
    /// An empty file, or this job's earlier receipt.
    Disposable,
    AnotherReceipt,
    SomethingElse,
}

fn occupant(path: &Path, job: JobId, results: &[File]) -> Occupant {
    let identity = || path.symlink_metadata().ok().map(|found| (found.ino(), found.len()));
    loop {
        let Some(before) = identity() else { return Occupant::Nothing };
        let is_empty = path.metadata().is_ok_and(|found| found.is_file() && found.len() == 0);
        let is_placeholder = is_empty && !results.iter().any(|file| path.ends_with(&file.path));
        let found = match job_at(path, results) {
            Some(other) if other != job => Occupant::AnotherReceipt,
            Some(_) => Occupant::Disposable,
            None if is_placeholder => Occupant::Disposable,
            None => Occupant::SomethingElse,
        };
        // Another job may have moved the file while it was looked at.
        if identity() == Some(before) {
            return found;
        }
    }
}

/// Frees the name. What had it by then is kept if it is another job's receipt, under that job's ID.
fn set_aside(path: &Path, job: JobId, results: &[File]) -> io::Result<()> {
    let unused =
        |suffix: String| suffixed(path, &suffix).find(|name| name.symlink_metadata().is_err()).expect("names abound");
    let moved = unused(format!("before-{job:.8}"));
    match fs::rename(path, &moved) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        renamed => renamed?,
    }
    match job_at(&moved, results) {
        Some(other) if other != job => {
            let kept = unused(format!("{other:.8}"));
            fs::rename(&moved, &kept)?;
            note(format_args!("the earlier receipt is now {}", kept.display()));
        }
        None if moved.metadata()?.len() > 0 => {
            note(format_args!("the file that had the receipt's name is now {}", moved.display()))
        }
        _ => fs::remove_file(&moved)?,
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_that_write_one_name_at_once_all_keep_their_receipts() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("receipt.json");
        fs::write(&path, "").unwrap();
        let mut jobs = Vec::from_iter((0..32).map(|_| JobId::random()));
        std::thread::scope(|scope| {
            for job in &jobs {
                let receipt = serde_json::json!({"version": 2, "job": job, "signature": ""});
                let path = &path;
                scope.spawn(move || assert_eq!(&put(path, *job, &receipt, &[]).unwrap(), path));
            }
        });
        let files = fs::read_dir(directory.path()).unwrap();
        let mut kept = Vec::from_iter(files.map(|file| job_at(&file.unwrap().path(), &[]).unwrap()));
        kept.sort_by_key(|job| job.0);
        jobs.sort_by_key(|job| job.0);
        assert_eq!(kept, jobs);
    }
}
