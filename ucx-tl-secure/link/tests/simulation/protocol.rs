//! A member of the job that has the keys, and breaks the protocol.

use crate::node::{Op, SimulatedRank, WRITABLE, credentials, node};
use crate::run;
use crate::world::{End, Port, SharedWorld, world};
use secmpi_link::call::{Call, INVITATION};
use secmpi_link::wire::Suite;
use secmpi_link::wire::handshake::{Handshake, Interface, Session};
use secmpi_link::wire::record::{Body, HEAD, RecordError, RecordKind};
use secmpi_link::{Cause, Network, Settings, Span};
use std::io::{Read, Write};
use std::time::Duration;

type Record<'a> = (RecordKind, &'a [u8], &'a [u8]);

fn write_all(stream: &mut End, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        bytes = &bytes[stream.write(bytes).unwrap()..];
    }
}

fn await_invitation(world: &SharedWorld, answerer: &SimulatedRank, stream: &mut End) {
    let mut answer = [0];
    assert!(run(world, &[answerer], Duration::from_millis(1), Duration::from_secs(5), || stream
        .read(&mut answer)
        .is_ok()));
    assert_eq!(answer, [INVITATION]);
}

fn shake_hands(world: &SharedWorld, victim: &SimulatedRank) -> (Interface, End, Session) {
    let credentials = credentials(3, Suite::default());
    let own = credentials.new_interface(Some(3));
    let mut handshake = Handshake::initiate(credentials, own, victim.interface).unwrap();
    let mut stream = Port::new(world, 3).dial(&0).unwrap();
    write_all(&mut stream, &Call { from: own.id, to: victim.interface.id }.encode());
    await_invitation(world, victim, &mut stream);
    for _ in 0..1000 {
        let mut flight = Vec::new();
        handshake.output(&mut flight);
        write_all(&mut stream, &flight);
        world.borrow_mut().now += Duration::from_micros(10);
        victim.poll();
        while let Ok(count) = stream.read(handshake.input()) {
            if let Some(session) = handshake.received(count, |_| true).unwrap() {
                return (own, stream, session);
            }
        }
    }
    panic!("the handshake does not finish");
}

/// Why the victim, which has asked for `asked`, gives up on a peer that sends `records` and reads nothing.
fn failure_after(asked: Option<Op>, records: &[Record]) -> Option<Cause> {
    let world = world(1);
    world.borrow_mut().capacity = 100_000;
    let victim = node(&world, 0, Suite::default(), Settings::default());
    let (own, mut stream, mut session) = shake_hands(&world, &victim);
    asked.map(|op| victim.submit(victim.link.peer(own, Vec::new()), op));
    for &(kind, inline, body) in records {
        let mut record = vec![0; HEAD + body.len()];
        session.sealer.seal(kind, 0, inline, Body::From(body), &mut record).unwrap();
        write_all(&mut stream, &record);
    }
    run(&world, &[&victim], Duration::from_millis(1), Duration::from_secs(1), || !victim.failures.borrow().is_empty());
    victim.failures.take().pop().map(|failure| failure.cause)
}

#[test]
fn a_record_that_was_not_asked_for_or_has_the_wrong_shape_ends_the_connection() {
    let get = Some(Op::Get { into: Span { address: WRITABLE, len: 4 }, from: 0 });
    assert_eq!(failure_after(get, &[(RecordKind::GetData, b"", b"four")]), None);
    let cases: [(Option<Op>, Record); _] = [
        (None, (RecordKind::GetData, b"", b"four")),
        (None, (RecordKind::Flushed, b"", b"")),
        (get, (RecordKind::GetData, b"", b"five!")),
        (get, (RecordKind::Flushed, b"", b"")),
        (None, (RecordKind::Put, b"short", b"data")),
        (None, (RecordKind::Get, &[0; 16], b"")),
        (None, (RecordKind::Flush, b"x", b"")),
        (None, (RecordKind::Close, b"", b"x")),
    ];
    for (asked, record) in cases {
        assert_eq!(failure_after(asked, &[record]), Some(Cause::Record(RecordError::Malformed)), "{record:?}");
    }
}

#[test]
fn a_peer_may_leave_only_so_many_requests_unanswered() {
    let long = [0, WRITABLE].map(u64::to_le_bytes).concat();
    let gets = |count| failure_after(None, &vec![(RecordKind::Get, &long[..], &[][..]); count]);
    assert_eq!([gets(256), gets(257)], [None, Some(Cause::Record(RecordError::Malformed))]);
}

#[test]
fn strangers_that_stall_in_the_handshake_keep_no_peer_out_and_are_dropped() {
    let world = world(1);
    world.borrow_mut().capacity = 10_000;
    let [a, b] = [0, 1].map(|number| node(&world, number, Suite::default(), Settings::default()));
    let (outsider, mut client_hello) = (credentials(3, Suite::default()), Vec::new());
    Handshake::initiate(outsider.clone(), outsider.new_interface(None), b.interface).unwrap().output(&mut client_hello);
    let mut flood: Vec<_> = (0..200).map(|_| Port::new(&world, 3).dial(&1).unwrap()).collect();
    for stranger in &mut flood {
        write_all(stranger, &Call { from: a.interface.id, to: a.interface.id }.encode());
    }
    for stranger in &mut flood {
        await_invitation(&world, &b, stranger);
        write_all(stranger, &client_hello);
    }
    let (held, second) = (|| flood.iter().filter(|stranger| !stranger.is_hung_up()).count(), Duration::from_secs(1));

    a.submit(a.peer(&b), Op::Message { len: 8, packed: false });
    assert!(run(&world, &[&a, &b], second / 1000, 5 * second, || b.heard.borrow().len() == 1));
    assert!(!run(&world, &[&b], second / 10, 3000 * second, || held() == 0));
    assert!(held() <= 128 && run(&world, &[&b], second / 10, 601 * second, || held() == 0));
    assert!(b.failures.borrow().is_empty());
}
