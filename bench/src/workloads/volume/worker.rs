//! What the volume workloads run on a node.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, bail, ensure};

use super::repeats;

const BLOCK: u64 = 1 << 20;
const STAMP_EVERY: usize = 64 << 10;
const FILES_IN_A_DIRECTORY: u64 = 1000;
const UPDATE: usize = 4096;

pub(crate) fn run(words: &[String]) -> Result<()> {
    match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["serve", address, program] => serve(address, program),
        ["write", files, size] => transfer(true, files.parse()?, size.parse()?),
        ["read", files, size] => transfer(false, files.parse()?, size.parse()?),
        ["repeat", seconds] => repeats::compare_with_tmpfs(seconds.parse()?),
        ["time", directory, program] => time(directory, program),
        ["plant", files] => plant_tree(files.parse()?),
        ["walk", files] => walk_tree(files.parse()?),
        ["update", count] => update(count.parse()?),
        ["sparse", files, size] => make_sparse(files.parse()?, size.parse()?),
        _ => bail!("--worker has no such action"),
    }
}

/// Prints the seconds that a program takes.
fn time(directory: &str, program: &str) -> Result<()> {
    let start = Instant::now();
    let status = Command::new(program).current_dir(directory).stdout(Stdio::null()).status()?;
    ensure!(status.success(), "{program} ended with {status}");
    println!("{}", start.elapsed().as_secs_f64());
    Ok(())
}

/// Makes directories of small files in `tree`, each of which holds its own number.
fn plant_tree(files: u64) -> Result<()> {
    for number in 0..files {
        let directory = format!("tree/{}", number / FILES_IN_A_DIRECTORY);
        if number % FILES_IN_A_DIRECTORY == 0 {
            fs::create_dir_all(&directory)?;
        }
        fs::write(format!("{directory}/file-{number}"), number.to_le_bytes())?;
    }
    Ok(())
}

/// Lists those directories, and asks for each file's attributes.
fn walk_tree(files: u64) -> Result<()> {
    let mut bytes = 0;
    for directory in fs::read_dir("tree")? {
        for file in fs::read_dir(directory?.path())? {
            bytes += file?.metadata()?.len();
        }
    }
    ensure!(bytes == files * size_of::<u64>() as u64, "{files} files were made, and {bytes} bytes were found");
    Ok(())
}

/// Overwrites random pages of the first file that [`transfer`] wrote.
fn update(count: u64) -> Result<()> {
    let file = File::options().write(true).open("file-0")?;
    let pages = file.metadata()?.len() / UPDATE as u64;
    let mut random = fastrand::Rng::with_seed(2);
    let mut page = [0; UPDATE];
    for _ in 0..count {
        random.fill(&mut page);
        file.write_all_at(&page, random.u64(..pages) * UPDATE as u64)?;
    }
    Ok(())
}

fn make_sparse(files: u64, size: u64) -> Result<()> {
    for number in 0..files {
        File::create_new(format!("sparse-{number}"))?.set_len(size)?;
    }
    Ok(())
}

/// Becomes `program`, with the first connection as its input and output.
fn serve(address: &str, program: &str) -> Result<()> {
    let listener = TcpListener::bind((address, 0))?;
    println!("ready {}", listener.local_addr()?.port());
    let (stream, _) = listener.accept()?;
    stream.set_nodelay(true)?;
    let stream = OwnedFd::from(stream);
    Err(Command::new(program).stdin(stream.try_clone()?).stdout(stream).exec().into())
}

/// Writes or checks files in the working directory, and prints the seconds. Their data can neither be compressed nor
/// be found twice.
fn transfer(writes: bool, files: u64, size: u64) -> Result<()> {
    let mut block = vec![0; size.min(BLOCK) as usize];
    fastrand::Rng::with_seed(1).fill(&mut block);
    let (mut found, mut stamp, start) = (block.clone(), 0u64, Instant::now());
    for name in (0..files).map(|number| format!("file-{number}")) {
        let mut file = if writes { File::create_new(&name) } else { File::open(&name) }?;
        for _ in 0..size.div_ceil(BLOCK) {
            stamp += 1;
            block.chunks_mut(STAMP_EVERY).for_each(|part| part[..8].copy_from_slice(&stamp.to_le_bytes()));
            if writes {
                file.write_all(&block)?;
            } else {
                file.read_exact(&mut found)?;
                ensure!(found == block, "wrong data came back in {name}");
            }
        }
        if writes && files == 1 {
            file.sync_all()?;
        }
    }
    println!("{}", start.elapsed().as_secs_f64());
    Ok(())
}
