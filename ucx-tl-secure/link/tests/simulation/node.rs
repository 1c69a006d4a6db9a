//! A link with an owner that behaves as UCP does: it queues what is busy, and starts operations from callbacks.

use crate::world::{Port, SharedWorld};
use secmpi_link::wire::handshake::{Credentials, Interface};
use secmpi_link::wire::{Assurance, InterfaceId, JobId, Member, Roster, SigningKey, Suite};
use secmpi_link::{Failure, Handler, Link, Memory, PeerId, Refusal, Settings, Span, Started};
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

/// Memory below this address can be read, and holds `pattern`. Memory from here on can be written.
pub const WRITABLE: u64 = 1 << 20;

pub fn pattern(from: u64, len: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut bytes = vec![0; WRITABLE as usize];
        fastrand::Rng::with_seed(0).fill(&mut bytes);
        bytes
    });
    &BYTES[from as usize..][..len]
}

/// What was written, by address, except for the latest write, which the link may still be making.
pub type Written = Rc<RefCell<HashMap<u64, Vec<u8>>>>;

pub struct Pages {
    latest: Option<(u64, Vec<u8>)>,
    written: Written,
}

impl Pages {
    fn settle(&mut self) {
        self.written.borrow_mut().extend(self.latest.take());
    }
}

impl Memory for Pages {
    fn source(&self, span: Span) -> Option<&[u8]> {
        (span.address + span.len as u64 <= WRITABLE).then(|| pattern(span.address, span.len))
    }

    fn target(&mut self, span: Span) -> Option<&mut [u8]> {
        self.settle();
        (span.address >= WRITABLE).then(|| self.latest.insert((span.address, vec![0; span.len])).1.as_mut_slice())
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Op {
    /// Carries its sender's number and its own, then `len` bytes of the pattern.
    Message {
        len: usize,
        packed: bool,
    },
    Put {
        from: Span,
        to: u64,
    },
    Get {
        into: Span,
        from: u64,
    },
    Flush,
    Fence,
}

pub struct SimulatedRank {
    pub number: u8,
    pub interface: Interface,
    pub link: Link<Port, Pages, usize>,
    written: Written,
    /// Every operation that was asked for, and how it ended.
    pub ops: RefCell<Vec<(PeerId, Op, Option<bool>)>>,
    queues: RefCell<HashMap<usize, VecDeque<usize>>>,
    /// The sender's number and the operation's, for each message.
    pub heard: RefCell<Vec<(u8, usize)>>,
    pub failures: RefCell<Vec<Failure>>,
    pub silences: RefCell<Vec<(InterfaceId, bool)>>,
    /// Operations that the next callbacks start.
    pub from_callbacks: RefCell<Vec<(PeerId, Op)>>,
    pub is_closed: Cell<bool>,
}

/// Those of node `number` in a job of the nodes 0 to 3.
pub fn credentials(number: u8, suite: Suite) -> Arc<Credentials> {
    let key = |seed| SigningKey::from_seed(&[seed; 32]).unwrap();
    let member = |seed| Member { name: format!("n{seed}"), key: key(seed).public(), level: Assurance::Simulated };
    let roster = Roster { job: JobId([1; 16]), owner: key(9).public(), nodes: (0..4).map(member).collect() };
    Arc::new(Credentials::new(key(number), roster, suite).unwrap())
}

pub fn node(world: &SharedWorld, number: u8, suite: Suite, settings: Settings) -> SimulatedRank {
    rank_at(world, number, number, suite, settings)
}

/// A rank that listens at the address `number`, and has the key of node `node`.
pub fn rank_at(world: &SharedWorld, number: u8, node: u8, suite: Suite, settings: Settings) -> SimulatedRank {
    let credentials = credentials(node, suite);
    let mut interface = credentials.new_interface(Some(number.into()));
    world.borrow_mut().random.fill(&mut interface.id.0);
    let written = Written::default();
    let pages = Pages { latest: None, written: written.clone() };
    SimulatedRank {
        number,
        interface,
        link: Link::new(Port::new(world, number.into()), pages, credentials, interface, settings),
        written,
        ops: RefCell::default(),
        queues: RefCell::default(),
        heard: RefCell::default(),
        failures: RefCell::default(),
        silences: RefCell::default(),
        from_callbacks: RefCell::default(),
        is_closed: Cell::default(),
    }
}

impl SimulatedRank {
    pub fn peer(&self, other: &SimulatedRank) -> PeerId {
        self.link.peer(other.interface, vec![other.number.into()])
    }

    pub fn poll(&self) -> usize {
        self.link.progress(&mut &*self)
    }

    pub fn submit(&self, peer: PeerId, op: Op) -> usize {
        let number = self.ops.borrow().len();
        self.ops.borrow_mut().push((peer, op, None));
        let first = self.queue(peer, |queue| {
            queue.push_back(number);
            queue.len() == 1
        });
        if first {
            self.run_queue(peer);
        }
        number
    }

    pub fn outcome(&self, number: usize) -> Option<bool> {
        self.ops.borrow()[number].2
    }

    pub fn is_done(&self) -> bool {
        self.ops.borrow().iter().all(|(.., outcome)| outcome.is_some())
    }

    /// What was written from `address` on, as far as the writes adjoin.
    pub fn read(&self, address: u64) -> Vec<u8> {
        self.link.with_memory(Pages::settle);
        let mut bytes = Vec::new();
        while let Some(part) = self.written.borrow().get(&(address + bytes.len() as u64)) {
            bytes.extend(part);
        }
        bytes
    }

    fn queue<R>(&self, peer: PeerId, action: impl FnOnce(&mut VecDeque<usize>) -> R) -> R {
        action(self.queues.borrow_mut().entry(peer.index()).or_default())
    }

    fn run_queue(&self, peer: PeerId) {
        while let Some(number) = self.queue(peer, |queue| queue.front().copied()) {
            match self.start(peer, number) {
                Err(Refusal::Busy) => return,
                Err(Refusal::Down) => self.finish(number, false),
                Ok(Started::Done) => self.finish(number, true),
                Ok(Started::Pending) => {}
            }
            self.queue(peer, VecDeque::pop_front);
        }
    }

    fn start(&self, peer: PeerId, number: usize) -> Result<Started, Refusal> {
        let (op, header) = (self.ops.borrow()[number].1, number.to_le_bytes());
        match op {
            Op::Message { len, packed: false } => self.link.message(peer, self.number, &header, pattern(0, len))?,
            Op::Message { len, packed: true } => {
                let message = [&header, pattern(0, len)].concat();
                let pack = |mut out: &mut [u8]| std::io::Write::write(&mut out, &message).unwrap();
                assert_eq!(self.link.packed_message(peer, self.number, len + 100, pack)?, message.len());
            }
            Op::Put { from, to } => return self.link.put(peer, from, to, || number),
            Op::Get { into, from } => return self.link.get(peer, into, from, || number),
            Op::Flush => return self.link.flush(peer, Some(|| number)),
            Op::Fence => self.link.fence(Some(peer)),
        }
        Ok(Started::Done)
    }

    fn finish(&self, number: usize, succeeded: bool) {
        assert_eq!(self.ops.borrow_mut()[number].2.replace(succeeded), None, "operation {number} ended twice");
    }

    fn call_back(&self) {
        assert_eq!(self.poll(), 0, "a poll inside a poll does nothing");
        if let Some((peer, op)) = { self.from_callbacks.borrow_mut().pop() } {
            self.submit(peer, op);
        }
    }
}

impl Handler<usize> for &SimulatedRank {
    fn message(&mut self, sender: u8, data: &mut [u8]) {
        self.call_back();
        let (number, payload) = data.split_first_chunk().unwrap();
        assert!(payload == pattern(0, payload.len()), "a message was delivered with wrong data");
        self.heard.borrow_mut().push((sender, usize::from_le_bytes(*number)));
    }

    fn completed(&mut self, number: usize, succeeded: bool) {
        self.finish(number, succeeded);
        self.call_back();
    }

    fn writable(&mut self, peer: PeerId) {
        self.run_queue(peer);
    }

    fn failed(&mut self, peer: PeerId, failure: &Failure) {
        self.failures.borrow_mut().push(failure.clone());
        self.run_queue(peer);
    }

    fn silence(&mut self, peer: &Interface, is_silent: bool) {
        self.silences.borrow_mut().push((peer.id, is_silent));
    }

    fn exhausted(&mut self, error: &std::io::Error) {
        panic!("{error}");
    }
}
