//! The Ethernet switch between emulated machines. On a cable, QEMU puts each frame after its length, in four big-endian
//! bytes.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, RwLock};
use std::thread;
use std::time::SystemTime;

use crate::capture::Pcap;

/// QEMU's own limit.
const MAX_FRAME: u32 = 69_632;
/// A machine that does not read loses frames, and delays nobody.
const QUEUE: usize = 1024;

pub type Mac = [u8; 6];
type Frame = Arc<[u8]>;

pub struct Switch {
    ports: RwLock<Vec<(Mac, SyncSender<Frame>)>>,
    capture: Mutex<Option<Pcap>>,
}

impl Switch {
    pub fn new(capture: Option<Pcap>) -> Arc<Self> {
        Arc::new(Self { ports: RwLock::default(), capture: Mutex::new(capture) })
    }

    /// Gives the frames for `mac` to the caller, in place of any earlier taker.
    pub fn listen(&self, mac: Mac) -> Receiver<Frame> {
        let (queue, frames) = sync_channel(QUEUE);
        let mut ports = self.ports.write().expect("no thread panics");
        ports.retain(|(known, _)| *known != mac);
        ports.push((mac, queue));
        frames
    }

    /// Connects a cable to the card `mac`.
    pub fn plug(self: &Arc<Self>, mac: Mac, cable: UnixStream) -> io::Result<()> {
        let (frames, mut writer, switch) = (self.listen(mac), cable.try_clone()?, Arc::clone(self));
        thread::spawn(move || frames.iter().try_for_each(|frame| writer.write_all(&on_cable(&frame))));
        thread::spawn(move || {
            let mut reader = BufReader::with_capacity(1 << 16, cable);
            while let Some(frame) = read_frame(&mut reader) {
                switch.forward(mac, &frame);
            }
        });
        Ok(())
    }

    pub fn forward(&self, from: Mac, frame: &Frame) {
        let Some(destination) = frame.first_chunk() else { return };
        self.record(frame);
        let to_all = frame[0] & 1 == 1;
        for (mac, queue) in &*self.ports.read().expect("no thread panics") {
            if *mac != from && (to_all || mac == destination) {
                let _ = queue.try_send(Arc::clone(frame));
            }
        }
    }

    fn record(&self, frame: &[u8]) {
        let mut capture = self.capture.lock().expect("no thread panics");
        let Some(pcap) = &mut *capture else { return };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        // The file is read while the machines run.
        if let Err(error) = pcap.record(now, frame, frame.len() as u32).and_then(|()| pcap.flush()) {
            eprintln!("{error}; the capture ends here");
            *capture = None;
        }
    }
}

fn on_cable(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}

fn read_frame(cable: &mut impl Read) -> Option<Frame> {
    let mut length = [0; 4];
    cable.read_exact(&mut length).ok()?;
    let length = Some(u32::from_be_bytes(length)).filter(|&length| length <= MAX_FRAME)?;
    let mut frame = vec![0; length as usize];
    cable.read_exact(&mut frame).ok()?;
    Some(frame.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(destination: Mac, size: usize) -> Vec<u8> {
        [&destination[..], &vec![7; size - 6]].concat()
    }

    #[test]
    fn frames_reach_only_their_port_and_a_deaf_guest_blocks_nobody() {
        let switch = Switch::new(None);
        let [mut sender, _deaf, mut listener] = [2, 4, 6].map(|byte| {
            let (own, theirs) = UnixStream::pair().unwrap();
            switch.plug([byte; 6], theirs).unwrap();
            own
        });
        for _ in 0..3 * QUEUE {
            sender.write_all(&on_cable(&frame([4; 6], 1500))).unwrap();
        }
        for expected in [frame([6; 6], 60), frame([0xff; 6], 64)] {
            sender.write_all(&on_cable(&expected)).unwrap();
            assert_eq!(*read_frame(&mut listener).unwrap(), *expected);
        }
    }

    #[test]
    fn a_frame_is_in_the_capture_at_once() {
        let file = tempfile::NamedTempFile::new().unwrap();
        Switch::new(Some(Pcap::create(file.path()).unwrap())).forward([2; 6], &frame([4; 6], 60).into());
        let capture = std::fs::read(file.path()).unwrap();
        assert_eq!(capture[32..], [&[60, 0, 0, 0, 60, 0, 0, 0], &frame([4; 6], 60)[..]].concat());
    }
}
