//! What a program pays for asking the same again: in the working directory, and in a tmpfs.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};

pub(super) const MEASURES: [&str; 4] = ["stat", "missing name", "small read", "open, read and close"];

const FILES: usize = 100;
const SIZE: usize = 1024;

/// Repeats a call for each file in turn, for about this long. Returns the seconds of one call.
fn time_of_one(seconds: f64, mut call: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    (0..FILES).try_for_each(&mut call)?;
    let start = Instant::now();
    let mut calls = 0;
    while calls == 0 || start.elapsed().as_secs_f64() < seconds {
        (0..FILES).try_for_each(&mut call)?;
        calls += FILES;
    }
    Ok(start.elapsed().as_secs_f64() / calls as f64)
}

/// The seconds of one call of each of [`MEASURES`], in the working directory.
fn times(seconds: f64) -> Result<[f64; 4]> {
    let names = |start: &str| Vec::from_iter((0..FILES).map(|number| format!("package/modules/{start}-{number}")));
    let (present, missing) = (names("file"), names("missing"));
    fs::create_dir_all("package/modules")?;
    for (number, name) in present.iter().enumerate() {
        fs::write(name, [number as u8; SIZE])?;
    }
    let files = present.iter().map(File::open).collect::<Result<Vec<_>, _>>()?;
    let mut data = [0; SIZE];

    let stat = time_of_one(seconds, |number| {
        ensure!(fs::metadata(&present[number])?.len() == SIZE as u64, "a file has the wrong size");
        Ok(())
    })?;
    let missing_name = time_of_one(seconds, |number| {
        ensure!(!fs::exists(&missing[number])?, "a file has appeared");
        Ok(())
    })?;
    let small_read = time_of_one(seconds, |number| {
        files[number].read_exact_at(&mut data, 0)?;
        ensure!(data == [number as u8; SIZE], "wrong data came back");
        Ok(())
    })?;
    let whole_file = time_of_one(seconds, |number| {
        File::open(&present[number])?.read_exact(&mut data)?;
        ensure!(data == [number as u8; SIZE], "wrong data came back");
        Ok(())
    })?;
    Ok([stat, missing_name, small_read, whole_file])
}

/// Prints, for each of [`MEASURES`], the time in the working directory over that in the job's own `/dev/shm`.
pub(super) fn compare_with_tmpfs(seconds: f64) -> Result<()> {
    let here = times(seconds)?;
    std::env::set_current_dir(Path::new("/dev/shm"))?;
    let in_tmpfs = times(seconds / 4.0)?;
    for (here, in_tmpfs) in here.into_iter().zip(in_tmpfs) {
        println!("{}", here / in_tmpfs);
    }
    Ok(())
}
