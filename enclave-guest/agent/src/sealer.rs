//! The process that writes a node's sealed results to their store. It has that store's key, and not the node's.

use std::io::{self, Read, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::SystemTime;

use anyhow::{Context, Result};
use secmpi_proto::frame;
use secmpi_proto::sealed::SealerInput;
use secmpi_store::{CHUNK_SIZE, Chunk, Entry, Kind, Objects, Relay, Retention, Store, Ticket};

use crate::runtime::block_on;

const MAX_MESSAGE: usize = 2 * CHUNK_SIZE;

#[derive(clap::Args)]
pub(crate) struct SealArgs {
    /// Reach the store through this socket, which leads to the VM's host
    #[arg(long, value_name = "DESCRIPTOR", value_parser = clap::value_parser!(RawFd).range(3..))]
    through: Option<RawFd>,
}

/// Talks to the agent on standard input and output, as [`SealerInput`] describes.
pub(crate) fn run(args: SealArgs) -> Result<()> {
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    let input = &mut io::stdin().lock();
    let ticket: Ticket = frame::read(input, MAX_MESSAGE)?;
    let objects = match args.through {
        // SAFETY: the agent has left this descriptor open for this process, in which nothing else uses it.
        Some(descriptor) => Ok(reach_through(unsafe { UnixStream::from_raw_fd(descriptor) })),
        None => ticket.reach(),
    };
    let opened = objects.and_then(|objects| Store::open(objects, &ticket));
    answer(&opened)?;
    let Ok(store) = opened else { return Ok(()) };
    answer(&write_snapshot(&store, input))
}

/// The store's calls block, so a thread of its own carries them. They fail once the socket has closed.
fn reach_through(host: UnixStream) -> Objects {
    let relay = Relay::default();
    let objects = relay.objects();
    std::thread::spawn(move || {
        let carried = block_on(async {
            host.set_nonblocking(true)?;
            Ok(relay.carry(tokio::net::UnixStream::from_std(host)?).await?)
        });
        if let Err(error) = carried {
            tracing::debug!("the way to the store has ended: {error:#}");
        }
        relay.close();
    });
    objects
}

fn answer<T>(result: &Result<T>) -> Result<()> {
    let answer = result.as_ref().map(drop).map_err(|error| format!("{error:#}"));
    let mut output = io::stdout();
    match output.write_all(&frame::encode(&answer)).and_then(|()| output.flush()) {
        // The agent has erased the job without sealing it.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

fn write_snapshot(store: &Store, input: &mut impl Read) -> Result<()> {
    let mut files: Vec<(String, Vec<Chunk>)> = Vec::new();
    loop {
        match frame::read(input, MAX_MESSAGE)? {
            SealerInput::File(name) => files.push((name, Vec::new())),
            SealerInput::Data(data) => {
                let (_, chunks) = files.last_mut().context("data came before the name of its file")?;
                chunks.extend(store.write(&data.0)?);
            }
            SealerInput::Commit => break,
        }
    }
    let now = SystemTime::now();
    let entry = |(name, chunks): (String, Vec<Chunk>)| Entry {
        name: name.into(),
        kind: Kind::File(chunks),
        mode: 0o600,
        modified: now,
        accessed: now,
        changed: now,
        hard_link: None,
    };
    let root = store.write_directory(&Vec::from_iter(files.into_iter().map(entry)))?;
    store.save(root, Retention::UntilPruned).map(drop)
}
