//! Every message between launcher, agent, rank and attestation service. What decodes must encode to a stable form.
#![no_main]

use secmpi_proto::{control, frame, peer, plan, rank, request, session, status, stdio};
use serde::Serialize;
use serde::de::DeserializeOwned;

fn check<T: DeserializeOwned + Serialize>(bytes: &[u8]) {
    let read = |mut input: &[u8]| frame::read::<T>(&mut input, 1 << 20);
    let _ = read(bytes);
    let Ok(message) = read(&[&(bytes.len() as u32).to_le_bytes(), bytes].concat()) else { return };
    let encoded = frame::encode(&message);
    assert_eq!(frame::encode(&read(&encoded).unwrap()), encoded);
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, bytes)) = input.split_first() else { return };
    match choice % 11 {
        0 => check::<rank::Report>(bytes),
        1 => check::<rank::Grant>(bytes),
        2 => check::<control::Request>(bytes),
        3 => check::<peer::PeerRequest>(bytes),
        4 => check::<request::Reply<plan::Facts>>(bytes),
        5 => check::<stdio::Output>(bytes),
        6 => check::<status::Status>(bytes),
        7 => check::<session::Opening>(bytes),
        8 => check::<session::Record>(bytes),
        9 => drop(secmpi_attest::Request::from_bytes(bytes)),
        _ => drop(secmpi_attest::Response::from_bytes(bytes)),
    }
});
