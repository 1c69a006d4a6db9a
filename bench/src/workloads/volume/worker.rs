//! What the volume workloads run on a node.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, bail, ensure};

const BLOCK: u64 = 1 << 20;
const STAMP_EVERY: usize = 64 << 10;

pub(crate) fn run(words: &[String]) -> Result<()> {
    match words {
        [action, address, program] if action == "serve" => serve(address, program),
        [action, files, size] => transfer(action == "write", files.parse()?, size.parse()?),
        _ => bail!("--worker takes three values"),
    }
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
