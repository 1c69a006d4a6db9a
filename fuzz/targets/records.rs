//! A link, against a peer that has the keys and seals whatever records it likes, while the link's owner does as it likes.
#![no_main]

#[path = "../src/pipe.rs"]
mod pipe;

use std::collections::{BTreeSet, VecDeque};
use std::io;

use arbitrary::Arbitrary;
use pipe::{OneStream, Pipe, WINDOW, Window};
use secmpi_fuzz::{feed, nodes};
use secmpi_link::call::{Call, INVITATION};
use secmpi_link::{Failure, Handler, Link, PeerId, Settings, Span, Started};
use secmpi_wire::handshake::{Handshake, Session};
use secmpi_wire::record::{Body, HEAD, MAX_BODY, MAX_INLINE, MAX_INLINE_WITH_BODY, RecordKind};

const KINDS: [RecordKind; 7] = [
    RecordKind::Message,
    RecordKind::Put,
    RecordKind::Get,
    RecordKind::GetData,
    RecordKind::Flush,
    RecordKind::Flushed,
    RecordKind::Close,
];
/// Keeps a run short.
const MOST_BYTES: usize = 4 * MAX_BODY;

#[derive(Arbitrary, Debug)]
struct Case {
    suite: u8,
    record_size: u16,
    ratchet_bytes: u16,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
enum Step {
    /// The peer sends a record, in which the network may flip a bit.
    Record {
        kind: u8,
        id: u8,
        inline: Inline,
        body: Length,
        flip: Option<u32>,
    },
    /// The most that the stream moves in one call, and whether it takes anything.
    Throttle {
        piece: u16,
        full: bool,
    },
    Message(Length),
    Put(u16, Length),
    Get(u16, Length),
    Flush,
    Fence,
    Cancel,
    Progress,
}

#[derive(Arbitrary, Debug)]
enum Inline {
    Address(u16),
    Range(u16, Length),
    Any(Vec<u8>),
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Length {
    Zero,
    Short(u8),
    Long(u32),
}

impl Length {
    fn get(self) -> usize {
        match self {
            Self::Zero => 0,
            Self::Short(length) => length.into(),
            Self::Long(length) => length as usize % (MAX_BODY + 1),
        }
    }
}

/// What the link may still report. Anything else that it reports is a finding.
#[derive(Default)]
struct Expected {
    messages: VecDeque<(u8, Vec<u8>)>,
    tickets: BTreeSet<usize>,
    failed: bool,
}

impl Handler<usize> for Expected {
    fn message(&mut self, id: u8, data: &mut [u8]) {
        assert!(self.messages.pop_front() == Some((id, data.to_vec())), "a message that was not sent, or out of order");
    }

    fn completed(&mut self, ticket: usize, _succeeded: bool) {
        assert!(self.tickets.remove(&ticket), "a ticket came back twice");
    }

    fn writable(&mut self, _peer: PeerId) {}

    fn failed(&mut self, _peer: PeerId, _failure: &Failure) {
        assert!(!std::mem::replace(&mut self.failed, true), "a peer failed twice");
    }

    fn exhausted(&mut self, error: &io::Error) {
        panic!("{error}");
    }
}

struct Rig {
    link: Link<OneStream, Window, usize>,
    peer: PeerId,
    session: Session,
    pipe: Pipe,
    expected: Expected,
    sent: usize,
    tampered: bool,
}

impl Rig {
    fn connect(case: &Case) -> Self {
        let [ours, theirs] = nodes(case.suite);
        let (own, other) = (ours.new_interface(Some(0)), theirs.new_interface(Some(1)));
        let (record_size, ratchet_bytes) = (usize::from(case.record_size) + 256, u64::from(case.ratchet_bytes) + 1);
        let settings = Settings { record_size, ratchet_bytes, ..Settings::default() };
        let (pipe, mut expected) = (Pipe::default(), Expected::default());
        let link = Link::new(OneStream::new(pipe.clone()), Window(vec![0; WINDOW]), ours, own, settings);
        let mut handshake = Handshake::initiate(theirs, other, own).unwrap();
        pipe.0.borrow_mut().inbound.extend(Call { from: other.id, to: own.id }.encode());
        let invitation = (0..500).find_map(|_| {
            link.progress(&mut expected);
            pipe.0.borrow_mut().outbound.pop_front()
        });
        assert_eq!(invitation, Some(INVITATION));
        let flight = |_| {
            let mut bytes = Vec::new();
            handshake.output(&mut bytes);
            pipe.0.borrow_mut().inbound.extend(bytes);
            link.progress(&mut expected);
            feed(&mut handshake, &mut pipe.0.borrow_mut().outbound, usize::MAX).unwrap()
        };
        let mut session = (0..500).find_map(flight).expect("the handshake finishes");
        session.sealer.ratchet_every(ratchet_bytes);
        let peer = link.peer(other, Vec::new());
        Self { link, peer, session, pipe, expected, sent: 0, tampered: false }
    }

    fn send(&mut self, kind: RecordKind, id: u8, inline: &Inline, length: usize, flip: Option<u32>) {
        let mut inline = match inline {
            Inline::Address(address) => u64::from(*address).to_le_bytes().to_vec(),
            Inline::Range(address, length) => [u64::from(*address), length.get() as u64].map(u64::to_le_bytes).concat(),
            Inline::Any(bytes) => bytes.clone(),
        };
        inline.truncate(if length == 0 { MAX_INLINE } else { MAX_INLINE_WITH_BODY });
        let (body, mut record) = (vec![id; length], vec![0; HEAD + length]);
        self.session.sealer.seal(kind, id, &inline, Body::From(&body), &mut record).unwrap();
        if let Some(bit) = flip {
            record[bit as usize / 8 % (HEAD + length)] ^= 1 << (bit % 8);
            self.tampered = true;
        }
        if kind == RecordKind::Message && !self.tampered {
            self.expected.messages.push_back((id, [inline, body].concat()));
        }
        self.sent += record.len();
        self.pipe.0.borrow_mut().inbound.extend(record);
    }

    fn take(&mut self, ticket: usize, step: &Step) {
        let (link, peer) = (&self.link, self.peer);
        let span = |address: u16, length: Length| Span { address: address.into(), len: length.get() };
        let mut started = None;
        match *step {
            Step::Record { kind, id, ref inline, body, flip } => {
                self.send(KINDS[usize::from(kind) % KINDS.len()], id, inline, body.get(), flip)
            }
            Step::Throttle { piece, full } => self.pipe.throttle(usize::from(piece) + 1, full),
            Step::Message(length) => drop(link.message(peer, 1, &[], &vec![1; length.get()])),
            Step::Put(address, length) => started = link.put(peer, span(address, length), 0, || ticket).ok(),
            Step::Get(address, length) => started = link.get(peer, span(address, length), 0, || ticket).ok(),
            Step::Flush => started = link.flush(peer, Some(|| ticket)).ok(),
            Step::Fence => link.fence(Some(peer)),
            Step::Cancel => {
                let tickets = link.cancel(peer, |ticket| ticket % 2 == 0);
                tickets.into_iter().for_each(|ticket| self.expected.completed(ticket, false));
            }
            Step::Progress => drop(link.progress(&mut self.expected)),
        }
        self.expected.tickets.extend((started == Some(Started::Pending)).then_some(ticket));
    }
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    let mut rig = Rig::connect(&case);
    for (ticket, step) in case.steps.iter().enumerate().take(600) {
        if rig.sent + rig.pipe.0.borrow().outbound.len() < MOST_BYTES {
            rig.take(ticket, step);
        }
    }
    // The end of the stream fails the peer, and with it every operation.
    rig.pipe.end();
    for _ in 0..2000 {
        if rig.link.progress(&mut rig.expected) == 0 && rig.expected.failed {
            break;
        }
    }
    assert!(rig.expected.failed, "the end of the stream went unnoticed");
    assert!(rig.expected.tickets.is_empty(), "operations were lost");
});
