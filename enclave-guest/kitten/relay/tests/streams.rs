//! The reliable stream through real relays, over a stand-in mailbox.

mod stand_in;

use secmpi_stream::{Address, Stack, Stream};
use stand_in::{World, lossy};
use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant};

const A: Address = Address { node: 1, vm: 0 };
const NEIGHBOUR: Address = Address { node: 1, vm: 1 };
const B: Address = Address { node: 2, vm: 1 };
const PORT: u8 = 7;

fn until<T>(stacks: &[&Stack], mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "the stream hangs");
        stacks.iter().for_each(|stack| stack.wait().unwrap());
    }
}

fn pattern(length: u32) -> Vec<u8> {
    (0..length).map(|index| (index.wrapping_mul(2654435761) >> 24) as u8).collect()
}

/// Writes `data` and closes the stream. Gives what its peer read up to the end.
fn transfer(from: &Stack, stream: Stream, to: &Stack, mut data: &[u8]) -> Vec<u8> {
    let (mut writer, mut got) = (Some(stream), Vec::new());
    let mut reader = until(&[from, to], || to.accept(PORT));
    until(&[from, to], || {
        let written = writer.as_mut().and_then(|writer| writer.write(data).ok());
        data = &data[written.unwrap_or(0)..];
        writer.take_if(|_| data.is_empty());
        reader.read_to_end(&mut got).ok()
    });
    got
}

#[test]
fn data_and_its_end_arrive_although_frames_are_lost_repeated_and_reordered() {
    for (one_in, length) in [(1000, 2_000_000), (30, 600_000), (5, 20_000), (3, 0)] {
        let world = World::new(lossy(one_in));
        let (a, b, data) = (world.stack(A), world.stack(B), pattern(length));
        assert!(transfer(&a, a.connect(B, PORT), &b, &data) == data);
    }
}

#[test]
fn a_stream_waits_for_a_peer_that_starts_late() {
    let world = World::new(|frame| vec![frame]);
    let (a, b) = (world.stack(A), world.stack(B));
    let (stream, start) = (a.connect(B, PORT), Instant::now());
    until(&[&a, &b], || (start.elapsed() > Duration::from_millis(250)).then_some(()));
    assert_eq!(transfer(&a, stream, &b, b"early"), b"early");
}

#[test]
fn a_damaged_header_is_a_loss() {
    let mut count = 0;
    let world = World::new(move |mut frame| {
        count += 1;
        if count % 7 == 0 {
            frame[20 + count % 34] ^= 0x10;
        }
        vec![frame]
    });
    let (a, b, data) = (world.stack(A), world.stack(B), pattern(100_000));
    assert!(transfer(&a, a.connect(B, PORT), &b, &data) == data);
}

#[test]
fn a_reader_that_stalls_stops_the_writer_and_loses_nothing() {
    let world = World::new(lossy(40));
    let (a, b, data) = (world.stack(A), world.stack(B), pattern(1 << 20));
    let (mut stream, mut written) = (a.connect(B, PORT), 0);
    b.listen(PORT);
    until(&[&a, &b], || {
        written += stream.write(&data[written..]).unwrap_or(0);
        (written == 512 << 10).then_some(())
    });
    (0..50).for_each(|_| [&a, &b].iter().for_each(|stack| stack.wait().unwrap()));
    assert_eq!(stream.write(b"x").unwrap_err().kind(), ErrorKind::WouldBlock);
    assert!(transfer(&a, stream, &b, &data[written..]) == data);
}

#[test]
fn a_crashed_or_absent_vm_fails_its_streams_and_its_neighbour_runs_on() {
    let world = World::new(|frame| vec![frame]);
    let (neighbour, b) = (world.stack(NEIGHBOUR), world.stack(B));
    world.crash(A);
    for peer in [A, Address { node: 1, vm: 9 }] {
        let mut stream = b.connect(peer, PORT);
        let failure =
            until(&[&b], || stream.read(&mut [0]).err().filter(|error| error.kind() != ErrorKind::WouldBlock));
        assert_eq!(failure.kind(), ErrorKind::HostUnreachable);
    }
    assert_eq!(transfer(&b, b.connect(NEIGHBOUR, PORT), &neighbour, b"alive"), b"alive");
}

#[test]
fn a_peer_that_has_restarted_resets_the_stream() {
    let world = World::new(|frame| vec![frame]);
    let (a, b) = (world.stack(A), world.stack(B));
    let mut stream = a.connect(B, PORT);
    stream.write_all(b"one").unwrap();
    let _accepted = until(&[&a, &b], || b.accept(PORT));
    until(&[&a, &b], || a.is_settled().then_some(()));
    let failure = until(&[&a, &world.stack(B)], || stream.write(b"x").err());
    assert_eq!(failure.kind(), ErrorKind::ConnectionReset);
}
