//! The volume's server, fed by two nodes that send any messages. Whatever they do, it must store a whole snapshot.
//!
//! Each line of the input is one message: a byte of flags, and then its encoding, which is filled up with zeros.
#![no_main]

// The messages are private to their crate, so their module is compiled in.
#[allow(dead_code)]
#[path = "../../enclave-guest/volume/src/messages.rs"]
mod messages;

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use messages::{Kind, PIECE, Place, ROOT, Request, ToClient, ToServer};
use secmpi_proto::{frame, plan};
use secmpi_store::history::History;
use secmpi_store::lock::{self, Holder};
use secmpi_store::{Entry, Repository, Retention, Store, Writer, upkeep};
use secmpi_volume::Server;
use tokio::io::{DuplexStream, ReadHalf, WriteHalf};
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{sleep, timeout};

const FROM_SECOND_NODE: u8 = 1;
/// Every lease runs out before the next message.
const THEN_WAIT: u8 = 2;
/// A write has the length that says that more of it follows.
const AS_PIECE: u8 = 4;

const MAX_MESSAGES: usize = 24;
/// The clock is simulated, so this passes only when every task waits for something that cannot come.
const DEADLINE: Duration = Duration::from_secs(3600);

/// A volume that holds the file `a`, open for writing.
fn open_volume(repository: &Repository) -> anyhow::Result<Store> {
    let writer = Writer { lock: lock::add(repository, &Holder::default())?, name: "job".into() };
    let store = Store::at(repository, upkeep::start(repository, "owner")?.into(), Some(writer.clone()))?;
    let time = SystemTime::UNIX_EPOCH;
    let kind = secmpi_store::Kind::File(store.write(b"stored before the job")?);
    let file =
        Entry { name: "a".into(), kind, mode: 0o644, modified: time, accessed: time, changed: time, hard_link: None };
    let snapshot = store.save(store.write_directory(&[file])?, Retention::UntilPruned)?;
    Store::at(repository, secmpi_store::history::Snapshot::read(repository, snapshot)?.into(), Some(writer))
}

/// What each node sends first, so that small numbers name something: `a` is inode 2 and handle 0, and `b` inode 3.
fn opening() -> [Request; 3] {
    let place = |name: &str| Place { parent: ROOT, name: name.as_bytes().to_vec().into() };
    [
        Request::Lookup { place: place("a"), wants_neighbours: false },
        Request::Make { place: place("b"), kind: Kind::Directory, mode: 0o755, target: Vec::new().into() },
        Request::Open { ino: 2, handle: 0, flags: libc::O_RDWR },
    ]
}

async fn send(stream: &mut WriteHalf<DuplexStream>, message: &ToServer) {
    frame::send(stream, message).await.expect("the server keeps a stream whose messages decode");
    // The server does all that it can before the clock moves.
    sleep(Duration::from_millis(1)).await;
}

async fn read_answers(mut stream: ReadHalf<DuplexStream>) {
    loop {
        if let Err(error) = frame::receive::<ToClient>(&mut stream).await {
            return assert_ne!(error.kind(), std::io::ErrorKind::InvalidData, "no node could read this answer");
        }
    }
}

async fn run(server: Rc<Server>, input: &[u8]) {
    let mut connections = JoinSet::new();
    let mut readers = JoinSet::new();
    let mut streams = Vec::new();
    for node in 0..2 {
        let (near, far) = tokio::io::duplex(MAX_MESSAGES * 2 * PIECE);
        let (answers, mut stream) = tokio::io::split(near);
        connections.spawn_local(server.clone().serve(node, far));
        readers.spawn_local(read_answers(answers));
        for request in opening() {
            send(&mut stream, &ToServer::Call(0, request)).await;
        }
        streams.push(stream);
    }
    send(&mut streams[0], &ToServer::Shared(2)).await;

    for line in input.split(|&byte| byte == b'\n').take(MAX_MESSAGES) {
        let Some((flags, encoding)) = line.split_first() else { continue };
        let encoding = [encoding, &[0; 64]].concat();
        // A node needs a kernel to act on what it receives, so that is only decoded.
        let _ = postcard::from_bytes::<ToClient>(&encoding);
        let Ok(mut message) = postcard::from_bytes(&encoding) else { continue };
        if let ToServer::Call(_, Request::Write { data, .. }) = &mut message
            && flags & AS_PIECE != 0
        {
            *data = vec![1; PIECE].into();
        }
        send(&mut streams[usize::from(flags & FROM_SECOND_NODE)], &message).await;
        if flags & THEN_WAIT != 0 {
            sleep(2 * messages::LEASE).await;
        }
    }

    // Both nodes are lost.
    readers.abort_all();
    while let Some(ended) = readers.join_next().await {
        assert!(!ended.is_err_and(|error| error.is_panic()));
    }
    drop(streams);
    connections.join_all().await;
    server.finish().await.expect("the last snapshot can be stored");
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let repository = secmpi_store::fuzzing::empty_repository();
    let plan = plan::Volume { is_writable: true, interval: 60, has_lazy_fsync: false };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let server = Server::new(open_volume(&repository).unwrap(), plan, 2);
        tokio::select! {
            () = server.drain() => unreachable!("it never returns"),
            ended = timeout(DEADLINE, run(server.clone(), input)) => ended.expect("the server waits for a lost node"),
        }
    });

    let history = History::read(&repository, &[]).unwrap();
    let faults = upkeep::check(&repository, &history.snapshots).unwrap().faults;
    // This repository has no key file for restic.
    assert_eq!(faults, ["the store's keys/ is empty"]);
});
