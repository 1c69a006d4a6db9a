//! The handshake and its switch to records: from a stranger, through a meddler, and from a member that breaks the rules.
#![no_main]

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;

use arbitrary::Arbitrary;
use secmpi_fuzz::{JOB, feed, key, nodes};
use secmpi_wire::handshake::Handshake;
use secmpi_wire::record::{Body, HEAD, RecordKind};
use secmpi_wire::{Suite, tls};

#[derive(Arbitrary, Debug)]
enum Case {
    Stranger { to_initiator: bool, piece: u16, bytes: Vec<u8> },
    Meddler { piece: u16, edits: Vec<Edit> },
    Member { right_job: bool, right_interface: bool, rest: Vec<u8> },
}

#[derive(Arbitrary, Debug)]
struct Edit {
    flight: u8,
    at: u16,
    remove: u8,
    insert: Vec<u8>,
}

fn sides() -> [Handshake; 2] {
    let [first, second] = nodes(0);
    let (own, peer) = (first.new_interface(Some(0)), second.new_interface(Some(1)));
    [Handshake::initiate(first, own, peer).unwrap(), Handshake::respond(second, peer).unwrap()]
}

/// Whatever is done to the stream, two sides that both finish have the same keys; and left alone, they finish.
fn meddle(piece: usize, edits: &[Edit]) {
    let (mut sides, mut sessions) = (sides(), [None, None]);
    for flight in 0..4 {
        let (from, to, mut bytes) = (flight % 2, 1 - flight % 2, Vec::new());
        sides[from].output(&mut bytes);
        for edit in edits.iter().filter(|edit| usize::from(edit.flight) % 4 == flight) {
            let at = usize::from(edit.at).min(bytes.len());
            bytes.splice(at..bytes.len().min(at + usize::from(edit.remove)), edit.insert.iter().copied());
        }
        if sessions[to].is_none() {
            match feed(&mut sides[to], &mut bytes.into(), piece) {
                Ok(session) => sessions[to] = session,
                Err(error) => return assert!(!edits.is_empty(), "{error}"),
            }
        }
    }
    let [Some(mut initiator), Some(mut responder)] = sessions else { return assert!(!edits.is_empty()) };
    let mut record = [0; HEAD];
    initiator.sealer.seal(RecordKind::Message, 1, b"ping", Body::NONE, &mut record).unwrap();
    assert_eq!(responder.opener.open_head(&record).unwrap().inline(), b"ping");
}

/// A member's hello is accepted only if it has the right length, job and interface.
fn greet(right_job: bool, right_interface: bool, rest: &[u8]) {
    let [_, second] = nodes(0);
    let own = second.new_interface(None);
    let mut responder = Handshake::respond(second, own).unwrap();
    let alpn = format!("sectcp/1+{}", Suite::ALL[0].name());
    let config = tls::client_config(Arc::new(key(0)), alpn.as_bytes(), |_| true);
    let mut client = rustls::ClientConnection::new(config, tls::server_name()).unwrap();

    let mut hello = rest.to_vec();
    for (wanted, at, field) in [(right_job, 0, JOB.0), (right_interface, 32, own.id.0)] {
        if let Some(place) = hello.get_mut(at..at + 16).filter(|_| wanted) {
            place.copy_from_slice(&field);
        }
    }
    client.writer().write_all(&hello).unwrap();
    let mut accepted = false;
    for _ in 0..2 {
        let (mut sent, mut answer) = (VecDeque::new(), Vec::new());
        while client.write_tls(&mut sent).unwrap() > 0 {}
        match feed(&mut responder, &mut sent, usize::MAX) {
            Ok(session) => accepted = session.is_some(),
            Err(_) => break,
        }
        responder.output(&mut answer);
        client.read_tls(&mut answer.as_slice()).unwrap();
        client.process_new_packets().unwrap();
    }
    assert_eq!(accepted, hello.len() == 52 && hello[..16] == JOB.0 && hello[32..48] == own.id.0);
}

libfuzzer_sys::fuzz_target!(|case: Case| match case {
    Case::Stranger { to_initiator, piece, bytes } => {
        let outcome = feed(&mut sides()[usize::from(!to_initiator)], &mut bytes.into(), piece.into());
        assert!(!matches!(outcome, Ok(Some(_))), "a stranger got a session");
    }
    Case::Meddler { piece, edits } => meddle(piece.into(), &edits),
    Case::Member { right_job, right_interface, rest } => greet(right_job, right_interface, &rest),
});
