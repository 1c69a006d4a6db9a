//! The carrier's side of one port: the frames that the device is sending, and what waits for the rank to read it.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use secmpi_fabric::doorbell::{Doorbell, News};
use secmpi_fabric::layout::{Address, ENVELOPE, INCOMING, OUTGOING, Violation, WINDOW};
use secmpi_fabric::ring::{Consumer, Frame, Producer};
use secmpi_fabric::shared::SharedMemory;

use crate::failure::Failure;
use crate::pool::{Pool, Segment};

/// The slots of the pool that one rank may hold.
const MAX_LENT: usize = 64;
/// What an entry of the backlog is taken to cost, beside its bytes.
const ENTRY_COST: usize = 64;
/// A sender that keeps to its window stays well below this, even with the shortest records.
const MAX_BACKLOG_PER_SENDER: usize = 8 * WINDOW;

/// A datagram in a rank's outgoing ring. It begins with room for its envelope.
pub(crate) struct Departure {
    pub to: Address,
    pub frame: u64,
    pub offset: usize,
    pub length: usize,
}

struct TakenFrame {
    /// The ring's position after it.
    end: u64,
    is_sent: bool,
}

/// A segment from `peer`, or without one the news that `peer` is gone.
struct Waiting {
    peer: Address,
    segment: Option<Vec<u8>>,
}

impl Waiting {
    fn cost(&self) -> usize {
        ENTRY_COST + self.segment.as_ref().map_or(0, Vec::len)
    }
}

pub(crate) struct Port<R> {
    pub memory: Rc<SharedMemory>,
    pub region: Rc<R>,
    pub doorbell: Doorbell,
    outgoing: Consumer,
    /// The frames that are not yet released, oldest first, and the number of the first.
    taken: VecDeque<TakenFrame>,
    first_taken: u64,
    incoming: Producer,
    /// Each slot that the rank holds, with the position after the frame that names it.
    lent: VecDeque<(u64, u16)>,
    /// What found no slot or no room in the ring, and how much of it each sender has.
    backlog: VecDeque<Waiting>,
    backlog_costs: HashMap<Address, usize>,
    /// The nodes that must be told when the port closes.
    pub contacts: BTreeSet<u16>,
    /// The rank is gone. The port stays until the device is done with its ring.
    pub is_closed: bool,
}

impl<R> Port<R> {
    pub fn new(memory: Rc<SharedMemory>, region: Rc<R>, socket: OwnedFd) -> Self {
        Self {
            doorbell: Doorbell::of_carrier(memory.clone(), socket),
            outgoing: Consumer::new(memory.clone(), OUTGOING),
            taken: VecDeque::new(),
            first_taken: 0,
            incoming: Producer::new(memory.clone(), INCOMING),
            lent: VecDeque::new(),
            backlog: VecDeque::new(),
            backlog_costs: HashMap::new(),
            contacts: BTreeSet::new(),
            is_closed: false,
            memory,
            region,
        }
    }

    #[inline]
    pub fn take_departure(&mut self) -> Result<Option<Departure>, Violation> {
        let Some((frame, segment_offset)) = self.outgoing.take()? else { return Ok(None) };
        let Frame::Segment { peer, length } = frame else { return Err(Violation::Frame) };
        let frame = self.first_taken + self.taken.len() as u64;
        self.taken.push_back(TakenFrame { end: self.outgoing.position(), is_sent: false });
        self.contacts.insert(peer.node);
        Ok(Some(Departure { to: peer, frame, offset: segment_offset - ENVELOPE, length: ENVELOPE + length }))
    }

    /// The device is done with this frame. The rank gets it back once that holds for all earlier ones too.
    #[inline]
    pub fn note_sent(&mut self, frame: u64) {
        self.taken[(frame - self.first_taken) as usize].is_sent = true;
        let mut released = 0;
        while let Some(sent) = self.taken.pop_front_if(|taken| taken.is_sent) {
            self.first_taken += 1;
            released = sent.end;
        }
        if self.outgoing.release(released) {
            self.doorbell.ring(News::Room);
        }
    }

    pub fn is_sending(&self) -> bool {
        !self.taken.is_empty()
    }

    /// Hands a segment to the rank, without copying it if the rank keeps up.
    #[inline]
    pub fn deliver(&mut self, peer: Address, segment: Segment, pool: &mut Pool<R>) -> Result<(), Failure> {
        self.contacts.insert(peer.node);
        let may_lend = self.backlog.is_empty() && self.lent.len() < MAX_LENT && pool.has_spare();
        if let Segment::InSlot { slot, length } = segment
            && may_lend
            && self.incoming.push(Frame::Lent { peer, length, slot }, &[])?
        {
            self.lent.push_back((self.incoming.position(), slot));
            self.doorbell.ring(News::Frames);
            return Ok(());
        }
        self.enqueue(Waiting { peer, segment: Some(pool.copy_out(segment)) })
    }

    pub fn tell_gone(&mut self, peer: Address) -> Result<(), Failure> {
        if !self.contacts.contains(&peer.node) {
            return Ok(());
        }
        self.enqueue(Waiting { peer, segment: None })
    }

    fn enqueue(&mut self, waiting: Waiting) -> Result<(), Failure> {
        let cost = self.backlog_costs.entry(waiting.peer).or_default();
        *cost += waiting.cost();
        if *cost > MAX_BACKLOG_PER_SENDER {
            let why = "far more has arrived for one rank than its window allows".into();
            return Err(Failure::Link { node: waiting.peer.node.into(), why });
        }
        self.backlog.push_back(waiting);
        self.move_backlog()?;
        Ok(())
    }

    /// Takes back the slots that the rank has read, and fills the room in its ring. Returns whether it filled any.
    #[inline]
    pub fn tend(&mut self, pool: &mut Pool<R>) -> Result<bool, Violation> {
        if !self.lent.is_empty() {
            let released = self.incoming.released()?;
            while let Some((_, slot)) = self.lent.pop_front_if(|(end, _)| *end <= released) {
                pool.free(slot);
            }
        }
        if self.backlog.is_empty() { Ok(false) } else { self.move_backlog() }
    }

    fn move_backlog(&mut self) -> Result<bool, Violation> {
        let mut has_moved = false;
        while let Some(waiting) = self.backlog.front() {
            let peer = waiting.peer;
            let is_moved = match &waiting.segment {
                Some(bytes) => self.incoming.push(Frame::Segment { peer, length: bytes.len() }, &[bytes])?,
                None => self.incoming.push(Frame::Gone { peer }, &[])?,
            };
            if !is_moved {
                break;
            }
            *self.backlog_costs.entry(peer).or_default() -= waiting.cost();
            self.backlog.pop_front();
            has_moved = true;
        }
        if self.backlog.is_empty() {
            self.backlog_costs.clear();
        }
        if has_moved {
            self.doorbell.ring(News::Frames);
        }
        Ok(has_moved)
    }

    pub fn announce_sleep(&self) {
        self.doorbell.announce_sleep(!self.backlog.is_empty());
    }

    /// Drops all that the rank has not read.
    pub fn close(&mut self, pool: &mut Pool<R>) {
        self.is_closed = true;
        self.backlog.clear();
        self.lent.drain(..).for_each(|(_, slot)| pool.free(slot));
    }
}
