//! Each side of a port refuses what the other has made up. Here the test plays that other side.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::atomic::Ordering::Release;

use secmpi_fabric::Fabric;
use secmpi_fabric::layout::{
    Address, INCOMING, MAX_SEGMENT, OUTGOING, POOL_SIZE, PORT_SIZE, RingLayout, SLOTS, Violation, WINDOW,
};
use secmpi_fabric::ring::{Frame, Producer};
use secmpi_fabric::shared::SharedMemory;
use secmpi_link::{Network, Token};
use secmpi_proto::descriptors::{receive_descriptors, send_descriptors};
use secmpi_proto::fabric::Report;
use secmpi_proto::frame;

use crate::cluster::{Cluster, pattern};

const PEER: Address = Address { node: 1, port: 1 };
/// The header of a caller's first segment.
const OPENING: [u8; 16] = [0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

struct Liar {
    memory: Rc<SharedMemory>,
    layout: RingLayout,
    ring: Producer,
    _socket: UnixStream,
}

impl Liar {
    fn new(memory: SharedMemory, layout: RingLayout, socket: UnixStream) -> Self {
        let memory = Rc::new(memory);
        Self { ring: Producer::new(memory.clone(), layout), memory, layout, _socket: socket }
    }

    /// A carrier, its rank, and the violations that the rank has reported.
    fn carrier() -> (Self, Fabric, Rc<RefCell<Vec<Violation>>>) {
        let (memory, rings) = SharedMemory::create(c"rings", PORT_SIZE).unwrap();
        let (_, pool) = SharedMemory::create(c"pool", POOL_SIZE).unwrap();
        let (near, mut far) = UnixStream::pair().unwrap();
        far.write_all(&frame::encode(&Ok::<u16, String>(1))).unwrap();
        send_descriptors(&far, &[rings.as_fd(), pool.as_fd()]).unwrap();
        let violations = Rc::<RefCell<Vec<_>>>::default();
        let reported = violations.clone();
        let fabric = Fabric::attach(near, move |violation| reported.borrow_mut().push(violation)).unwrap();
        (Self::new(memory, INCOMING, far), fabric, violations)
    }

    fn rank(cluster: &mut Cluster) -> Self {
        let mut socket = cluster.socket(0);
        frame::read::<Result<u16, String>>(&mut socket, 100).unwrap().unwrap();
        let files = receive_descriptors(&socket).unwrap();
        assert!(files.iter().all(|file| rustix::fs::ftruncate(file, 0).is_err()), "a rank can shrink the memory");
        Self::new(SharedMemory::map(files[0].as_fd(), PORT_SIZE).unwrap(), OUTGOING, socket)
    }

    fn push(&mut self, frame: Frame, parts: &[&[u8]]) {
        assert!(self.ring.push(frame, parts).unwrap());
    }

    fn set(&self, word: usize, value: usize) {
        self.memory.word(word).store(value as u64, Release);
    }

    /// Makes a segment's frame the first of the ring, and then claims another length for it.
    fn claim_length(&mut self, length: usize) {
        self.push(Frame::Segment { peer: PEER, length: 16 }, &[&OPENING]);
        self.memory.write(self.layout.start + 8, &(length as u32).to_le_bytes());
    }
}

type Lie = fn(&mut Liar);

/// What either side could claim about the ring that it fills.
const LIES_OF_A_PRODUCER: [(Lie, Violation); 6] = [
    (|liar| liar.set(liar.layout.produced, liar.layout.capacity + 64), Violation::Index),
    (|liar| liar.set(liar.layout.produced, usize::MAX - 63), Violation::Index),
    (|liar| liar.set(liar.layout.produced, 65), Violation::Index),
    // A frame that was never written.
    (|liar| liar.set(liar.layout.produced, 64), Violation::Frame),
    (|liar| liar.claim_length(1000), Violation::Frame),
    (|liar| liar.claim_length(u32::MAX as usize), Violation::Frame),
];

#[test]
fn a_rank_refuses_each_lie_of_its_carrier_once_and_takes_nothing_more() {
    let of_a_carrier: [(Lie, Violation); 4] = [
        (|liar| liar.push(Frame::Lent { peer: PEER, length: 16, slot: SLOTS as u16 }, &[]), Violation::Frame),
        (|liar| liar.push(Frame::Lent { peer: PEER, length: MAX_SEGMENT + 1, slot: 0 }, &[]), Violation::Frame),
        (|liar| liar.push(Frame::Segment { peer: PEER, length: 15 }, &[]), Violation::Frame),
        (|liar| liar.push(Frame::Segment { peer: PEER, length: 9000 }, &[&OPENING]), Violation::Window),
    ];
    for (index, (lie, expected)) in LIES_OF_A_PRODUCER.into_iter().chain(of_a_carrier).enumerate() {
        let (mut liar, mut fabric, violations) = Liar::carrier();
        lie(&mut liar);
        fabric.ready(&mut Vec::new());
        let mut tokens = Vec::new();
        fabric.ready(&mut tokens);
        assert_eq!((&violations.borrow()[..], &tokens[..]), (&[expected][..], &[][..]), "lie {index}");
    }
}

#[test]
fn a_rank_refuses_an_index_that_goes_back_and_a_frame_that_passes_the_rings_end() {
    let (mut liar, mut fabric, violations) = Liar::carrier();
    liar.push(Frame::Gone { peer: PEER }, &[]);
    fabric.ready(&mut Vec::new());
    liar.set(INCOMING.produced, 0);
    fabric.ready(&mut Vec::new());
    assert_eq!(*violations.borrow(), [Violation::Index]);

    let (mut liar, mut fabric, violations) = Liar::carrier();
    for _ in 0..INCOMING.capacity / 64 - 1 {
        liar.push(Frame::Gone { peer: PEER }, &[]);
    }
    fabric.ready(&mut Vec::new());
    liar.push(Frame::Segment { peer: PEER, length: 16 }, &[&OPENING]);
    liar.memory.write(INCOMING.start + INCOMING.capacity - 64 + 8, &1000u32.to_le_bytes());
    liar.set(INCOMING.produced, INCOMING.capacity + 4096);
    fabric.ready(&mut Vec::new());
    assert_eq!(*violations.borrow(), [Violation::Frame]);
}

#[test]
fn a_rank_refuses_room_that_it_has_never_filled() {
    let (liar, mut fabric, violations) = Liar::carrier();
    liar.set(OUTGOING.consumed, 1 << 40);
    // The index is read once the ring looks full.
    for _ in 0..OUTGOING.capacity / 4096 {
        let _ = fabric.dial(&PEER).unwrap().write(&[0; 4096]);
    }
    assert_eq!(*violations.borrow(), [Violation::Index]);
}

#[test]
fn a_rank_survives_any_bytes_in_its_rings() {
    let noise = pattern(1 << 20);
    for round in 0..300 {
        let (mut liar, mut fabric, _) = Liar::carrier();
        for _ in 0..4 {
            liar.push(Frame::Segment { peer: PEER, length: 40 }, &[&OPENING]);
            liar.push(Frame::Lent { peer: PEER, length: 100, slot: 3 }, &[]);
        }
        for change in noise[round * 8..][..8].chunks(2) {
            liar.memory.write(INCOMING.start + usize::from(change[0]) * 3, &change[1..]);
        }
        fabric.ready(&mut Vec::new());
        while let Ok(mut stream) = fabric.accept() {
            fabric.watch(&stream, Token(0), true).unwrap();
            assert!(stream.read(&mut [0; 8192]).unwrap_or(0) <= 4096);
        }
        fabric.ready(&mut Vec::new());
    }
}

#[test]
fn a_rank_refuses_memory_that_could_shrink_or_is_too_small() {
    let unsealed = rustix::fs::memfd_create(c"unsealed", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&unsealed, PORT_SIZE as u64).unwrap();
    let (_, small) = SharedMemory::create(c"small", PORT_SIZE - 1).unwrap();
    for file in [unsealed, small] {
        assert!(SharedMemory::map(file.as_fd(), PORT_SIZE).is_err());
    }
}

#[test]
fn a_carrier_refuses_each_lie_of_a_rank_and_sends_nothing() {
    let of_a_rank: [(Lie, Violation); 3] = [
        // The job has two nodes, and there is no way to name any other place.
        (|liar| liar.push(Frame::Segment { peer: Address { node: 2, port: 1 }, length: 16 }, &[]), Violation::Frame),
        (|liar| liar.push(Frame::Lent { peer: PEER, length: 16, slot: 0 }, &[]), Violation::Frame),
        (|liar| liar.push(Frame::Gone { peer: PEER }, &[]), Violation::Frame),
    ];
    for (index, (lie, expected)) in LIES_OF_A_PRODUCER.into_iter().chain(of_a_rank).enumerate() {
        let mut cluster = Cluster::new(2);
        let mut liar = Liar::rank(&mut cluster);
        lie(&mut liar);
        let report = Report::from(cluster.carriers[0].poll().unwrap_err());
        let message = format!("a rank has overwritten its rings, in which {expected}");
        assert_eq!(report, Report::Failed(message), "lie {index}");
        assert!(cluster.wire.borrow().queues.iter().all(|queue| queue.is_empty()), "lie {index}");
    }
}

#[test]
fn a_carrier_refuses_a_rank_that_releases_more_than_it_got() {
    let mut cluster = Cluster::new(2);
    let liar = Liar::rank(&mut cluster);
    liar.set(INCOMING.consumed, 1 << 30);
    let mut caller = cluster.rank(1);
    caller.fabric.dial(&Address { node: 0, port: 1 }).unwrap().write_all(b"call").unwrap();
    assert!(matches!(Report::from(cluster.try_settle().unwrap_err()), Report::Failed(why) if why.contains("index")));
}

#[test]
fn a_carrier_does_not_keep_buffering_for_a_sender_that_ignores_its_window() {
    let mut cluster = Cluster::new(2);
    let mut liar = Liar::rank(&mut cluster);
    let _slow = cluster.rank(1);
    let failure = (0..32 * WINDOW / MAX_SEGMENT).find_map(|_| {
        liar.push(Frame::Segment { peer: PEER, length: MAX_SEGMENT }, &[]);
        cluster.try_settle().err()
    });
    assert!(matches!(Report::from(failure.unwrap()), Report::LinkFailed { node: 0, why } if why.contains("window")));
}
