//! Ethernet packets in a pcap file.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

const LONGEST_PACKET: u32 = 256 << 10;

/// Its errors name the file.
pub struct Pcap {
    path: PathBuf,
    file: BufWriter<File>,
}

impl Pcap {
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        let file = BufWriter::with_capacity(LONGEST_PACKET as usize, file.map_err(naming(path))?);
        let mut pcap = Self { path: path.into(), file };
        // Magic for nanosecond times, version 2.4, two unused fields, the longest packet, Ethernet.
        pcap.write([0xa1b2_3c4d, 0x0004_0002, 0, 0, LONGEST_PACKET, 1].map(u32::to_le_bytes).as_flattened())?;
        pcap.flush().map(|()| pcap)
    }

    /// `time` counts from 1970, and `packet` is the start of one that was `length` bytes long.
    pub fn record(&mut self, time: Duration, packet: &[u8], length: u32) -> io::Result<()> {
        let header = [time.as_secs() as u32, time.subsec_nanos(), packet.len() as u32, length];
        self.write(header.map(u32::to_le_bytes).as_flattened())?;
        self.write(packet)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush().map_err(naming(&self.path))
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes).map_err(naming(&self.path))
    }
}

fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot write the capture {}: {error}", path.display()))
}
