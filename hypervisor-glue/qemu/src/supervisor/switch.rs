//! The Ethernet switch between the guests. QEMU frames each packet with its length, in four big-endian bytes.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::SystemTime;

use anyhow::{Context, Result};

use crate::spec;

const LENGTH: usize = 4;
/// QEMU's own limit.
const MAX_FRAME: u32 = 69_632;
/// A guest that does not read loses frames, and delays nobody.
const QUEUE: usize = 1024;

/// With its length before it.
type Frame = Arc<[u8]>;

pub(super) struct Switch {
    ports: Vec<Mutex<Option<SyncSender<Frame>>>>,
    capture: Mutex<Option<File>>,
}

impl Switch {
    pub(super) fn new(ports: u8, capture: Option<&Path>) -> Result<Self> {
        let create = |path: &Path| {
            // Magic for microsecond times, version 2.4, two unused fields, the longest packet, Ethernet.
            let header = [0xa1b2_c3d4, 0x0004_0002, 0, 0, MAX_FRAME, 1].map(u32::to_le_bytes).concat();
            let file = File::create(path).and_then(|mut file| file.write_all(&header).map(|()| file));
            file.with_context(|| format!("cannot write the capture {}", path.display()))
        };
        let capture = Mutex::new(capture.map(create).transpose()?);
        Ok(Self { ports: (0..ports).map(|_| Mutex::default()).collect(), capture })
    }

    /// Returns QEMU's end of a new cable to this port.
    pub(super) fn plug(self: &Arc<Self>, port: u8) -> io::Result<UnixStream> {
        let (own, theirs) = UnixStream::pair()?;
        let (queue, frames) = sync_channel::<Frame>(QUEUE);
        *self.ports[usize::from(port)].lock().expect("no thread panics") = Some(queue);
        let (mut writer, switch) = (own.try_clone()?, Arc::clone(self));
        thread::spawn(move || frames.iter().try_for_each(|frame| writer.write_all(&frame)));
        thread::spawn(move || {
            let mut reader = BufReader::with_capacity(1 << 16, own);
            while let Some(frame) = read_frame(&mut reader) {
                switch.forward(port, &frame);
            }
        });
        Ok(theirs)
    }

    fn forward(&self, from: u8, frame: &Frame) {
        let Some(destination) = frame.get(LENGTH..LENGTH + 6) else { return };
        self.record(&frame[LENGTH..]);
        let to_all = destination[0] & 1 == 1;
        for (index, port) in (0..).zip(&self.ports) {
            if index != from
                && (to_all || destination == spec::mac(index))
                && let Some(queue) = &*port.lock().expect("no thread panics")
            {
                let _ = queue.try_send(Arc::clone(frame));
            }
        }
    }

    fn record(&self, packet: &[u8]) {
        let mut capture = self.capture.lock().expect("no thread panics");
        let Some(file) = &mut *capture else { return };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let length = packet.len() as u32;
        let header = [now.as_secs() as u32, now.subsec_micros(), length, length].map(u32::to_le_bytes).concat();
        if let Err(error) = file.write_all(&[&header, packet].concat()) {
            eprintln!("the capture ends here: {error}");
            *capture = None;
        }
    }
}

fn read_frame(cable: &mut impl Read) -> Option<Frame> {
    let mut prefix = [0; LENGTH];
    cable.read_exact(&mut prefix).ok()?;
    let length = Some(u32::from_be_bytes(prefix)).filter(|&length| length <= MAX_FRAME)?;
    let mut frame = prefix.to_vec();
    frame.resize(LENGTH + length as usize, 0);
    cable.read_exact(&mut frame[LENGTH..]).ok()?;
    Some(frame.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(destination: [u8; 6], size: u32) -> Vec<u8> {
        [&size.to_be_bytes()[..], &destination, &vec![7; size as usize - 6]].concat()
    }

    #[test]
    fn frames_reach_only_their_port_and_a_deaf_guest_blocks_nobody() {
        let switch = Arc::new(Switch::new(3, None).unwrap());
        let [mut sender, _deaf, mut listener] = [0, 1, 2].map(|port| switch.plug(port).unwrap());
        for _ in 0..3 * QUEUE {
            sender.write_all(&frame(spec::mac(1), 1500)).unwrap();
        }
        for expected in [frame(spec::mac(2), 60), frame([0xff; 6], 64)] {
            sender.write_all(&expected).unwrap();
            assert_eq!(*read_frame(&mut listener).unwrap(), *expected);
        }
    }
}
