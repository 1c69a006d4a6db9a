//! What an Arm VM and its loader parse before anything is authenticated: frames, segments, bundles and handover pages.
#![no_main]

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};

use arbitrary::Arbitrary;
use secmpi_boot::bundle::{self, Bundle};
use secmpi_boot::handover::Handover;
use secmpi_stream::frame::Packet;
use secmpi_stream::{Address, Carrier, Stack};

const PEER: Address = Address { node: 1, vm: 0 };
const PORT: u8 = 1;

#[derive(Arbitrary, Debug)]
enum Step {
    /// The relay sends a segment whose header has a true checksum.
    Segment {
        flags: u8,
        number: bool,
        positions: [Position; 3],
        data: u16,
    },
    Raw(Vec<u8>),
    Write(u16),
    Read(u16),
    Close,
}

#[derive(Arbitrary, Debug)]
enum Position {
    Near(u16),
    Any(u64),
}

#[derive(Clone, Default)]
struct Relay(Arc<Mutex<VecDeque<Vec<u8>>>>, Vec<u8>);

impl Carrier for Relay {
    fn send(&mut self, _to: Address, payload: &[u8]) -> io::Result<()> {
        assert!(payload.len() <= secmpi_stream::frame::MAX_PAYLOAD);
        Ok(())
    }

    fn receive(&mut self) -> io::Result<Option<(Address, &[u8])>> {
        let Some(next) = self.0.lock().unwrap().pop_front() else { return Ok(None) };
        self.1 = next;
        Ok(Some((PEER, &self.1)))
    }

    fn wait(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn segment(flags: u8, number: bool, positions: &[Position; 3], data: u16) -> Vec<u8> {
    let mut header = vec![flags, PORT, 0, 0, 0, number.into()];
    header.extend(positions.iter().flat_map(|position| match *position {
        Position::Near(near) => u64::from(near).to_be_bytes(),
        Position::Any(any) => any.to_be_bytes(),
    }));
    [&header[..], &crc32fast::hash(&header).to_be_bytes(), &vec![7; usize::from(data) % 4059]].concat()
}

fn parse_formats(bytes: &[u8]) {
    if let Some(packet) = Packet::from_ethernet(bytes) {
        assert_eq!(Packet::from_ethernet(&packet.to_ethernet()), Some(packet));
    }
    let _ = (bundle::split(&[&bundle::MAGIC, bytes].concat()), Handover::parse(&[b"secmpiH1", bytes].concat()));
    let Ok(bundle) = Bundle::parse(bytes) else { return };
    let loader = secmpi_boot::board::LOADER..secmpi_boot::board::LOADER + secmpi_boot::board::LOADER_SIZE;
    assert!(
        bundle.segments().all(|(address, data)| address >= loader.end || address + data.len() as u64 <= loader.start)
    );
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let relay = Relay::default();
    let stack = Stack::new(relay.clone(), 0);
    let mut streams = VecDeque::from([stack.connect(PEER, PORT)]);
    for step in &steps {
        streams.extend(stack.accept(PORT));
        match step {
            Step::Segment { flags, number, positions, data } => {
                relay.0.lock().unwrap().push_back(segment(*flags, *number, positions, *data))
            }
            Step::Raw(bytes) => {
                parse_formats(bytes);
                relay.0.lock().unwrap().push_back(bytes.clone());
            }
            Step::Write(length) => streams.iter_mut().for_each(|stream| drop(stream.write(&vec![1; (*length).into()]))),
            Step::Read(length) => {
                streams.iter_mut().for_each(|stream| drop(stream.read(&mut vec![0; (*length).into()])))
            }
            Step::Close => drop(streams.pop_front()),
        }
        stack.poll().unwrap();
    }
});
