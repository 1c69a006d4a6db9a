//! Writes the packets that enter the bridge to a pcap file.
//!
//! It reads a TPACKET_V3 ring: without root a plain socket's buffer is capped at a few packets, and would lose most.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{ptr, slice};

use anyhow::{Context, Result, anyhow};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, eth, socket_with};
use secmpi_glue::Pcap;
use secmpi_glue::supervisor::CaptureSummary;

use crate::network::BRIDGE_INDEX;

const BLOCK_SIZE: usize = 256 << 10;
const BLOCKS: usize = 512;
/// The kernel hands over a block that is not full after this long.
const BLOCK_TIMEOUT: Duration = Duration::from_millis(20);

/// A capture that a thread writes. If that fails, as on a full disk, the job goes on, and `finish` tells the cause.
pub struct Capture {
    /// Closing this tells the thread to finish.
    stop: PipeWriter,
    thread: JoinHandle<Result<CaptureSummary>>,
}

impl Capture {
    pub fn start(path: &Path) -> Result<Self> {
        let ring = Ring::open().context("cannot capture packets")?;
        let recorder = Recorder { ring, file: Pcap::create(path)?, packets: 0 };
        let (stopped, stop) = io::pipe()?;
        Ok(Self { stop, thread: thread::spawn(move || recorder.run(&stopped)) })
    }

    /// Writes the last packets. The nodes must have stopped.
    pub fn finish(self) -> Result<CaptureSummary> {
        drop(self.stop);
        self.thread.join().map_err(|_| anyhow!("the capture's thread has panicked"))?
    }
}

struct Recorder {
    ring: Ring,
    file: Pcap,
    packets: u64,
}

impl Recorder {
    fn run(mut self, stopped: &PipeReader) -> Result<CaptureSummary> {
        loop {
            let mut fds = [PollFd::new(stopped, PollFlags::IN), PollFd::new(&self.ring.socket, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
            let must_stop = !fds[0].revents().is_empty();
            if must_stop {
                break;
            }
            self.drain()?;
        }
        // The kernel may still hold a block that is not full.
        thread::sleep(3 * BLOCK_TIMEOUT);
        self.drain()?;
        self.file.flush()?;
        Ok(CaptureSummary { packets: self.packets, dropped: self.ring.dropped()? })
    }

    fn drain(&mut self) -> io::Result<()> {
        while self.ring.read_block(|header, packet| {
            self.packets += 1;
            self.file.record(Duration::new(header.tp_sec.into(), header.tp_nsec), packet, header.tp_len)
        })? {}
        Ok(())
    }
}

/// The kernel's packet ring. It stays mapped until the process ends.
struct Ring {
    socket: OwnedFd,
    memory: *mut u8,
    next: usize,
}

// SAFETY: only this value refers to the mapping, and neither that nor the socket belongs to a thread.
unsafe impl Send for Ring {}

impl Ring {
    fn open() -> io::Result<Self> {
        let socket = socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, Some(eth::ALL))?;
        set_option(&socket, libc::PACKET_VERSION, &(libc::tpacket_versions::TPACKET_V3 as libc::c_int))?;
        // Each packet enters by one port and leaves by another: keep one copy.
        set_option(&socket, libc::PACKET_IGNORE_OUTGOING, &1)?;
        let request = libc::tpacket_req3 {
            tp_block_size: BLOCK_SIZE as u32,
            tp_block_nr: BLOCKS as u32,
            tp_frame_size: BLOCK_SIZE as u32,
            tp_frame_nr: BLOCKS as u32,
            tp_retire_blk_tov: BLOCK_TIMEOUT.as_millis() as u32,
            tp_sizeof_priv: 0,
            tp_feature_req_word: 0,
        };
        set_option(&socket, libc::PACKET_RX_RING, &request)?;
        let (length, access) = (BLOCKS * BLOCK_SIZE, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: a new mapping, at an address of the kernel's choice, of the ring that was just made.
        match unsafe { libc::mmap(ptr::null_mut(), length, access, libc::MAP_SHARED, socket.as_raw_fd(), 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            memory => Ok(Self { socket, memory: memory.cast(), next: 0 }),
        }
    }

    /// Passes the packets of the next block to `each`, or returns false if the kernel still fills it.
    fn read_block(&mut self, mut each: impl FnMut(&libc::tpacket3_hdr, &[u8]) -> io::Result<()>) -> io::Result<bool> {
        // SAFETY: the block lies in the mapping. While its status says "user" the kernel leaves it alone, and the
        // counts and offsets that the kernel wrote stay within it, with each header aligned and followed by its address.
        unsafe {
            let block = self.memory.add(self.next * BLOCK_SIZE);
            let head = &raw mut (*block.cast::<libc::tpacket_block_desc>()).hdr.bh1;
            let status = AtomicU32::from_ptr(&raw mut (*head).block_status);
            if status.load(Ordering::Acquire) & libc::TP_STATUS_USER == 0 {
                return Ok(false);
            }
            let mut frame = block.add((*head).offset_to_first_pkt as usize);
            for _ in 0..(*head).num_pkts {
                let header = &*frame.cast::<libc::tpacket3_hdr>();
                let source =
                    &*frame.add(libc::TPACKET3_HDRLEN - size_of::<libc::sockaddr_ll>()).cast::<libc::sockaddr_ll>();
                // A broadcast shows a second time on the bridge itself.
                if source.sll_ifindex as usize != BRIDGE_INDEX {
                    each(header, slice::from_raw_parts(frame.add(header.tp_mac.into()), header.tp_snaplen as usize))?;
                }
                frame = frame.add(header.tp_next_offset as usize);
            }
            status.store(libc::TP_STATUS_KERNEL, Ordering::Release);
        }
        self.next = (self.next + 1) % BLOCKS;
        Ok(true)
    }

    fn dropped(&self) -> io::Result<u64> {
        let mut stats = libc::tpacket_stats_v3 { tp_packets: 0, tp_drops: 0, tp_freeze_q_cnt: 0 };
        let (fd, mut length) = (self.socket.as_raw_fd(), size_of_val(&stats) as libc::socklen_t);
        // SAFETY: the pointer and length describe `stats`.
        match unsafe {
            libc::getsockopt(fd, libc::SOL_PACKET, libc::PACKET_STATISTICS, (&raw mut stats).cast(), &mut length)
        } {
            0 => Ok(stats.tp_drops.into()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn set_option<T>(socket: &OwnedFd, option: libc::c_int, value: &T) -> io::Result<()> {
    let (fd, length) = (socket.as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the pointer and length describe `value`.
    match unsafe { libc::setsockopt(fd, libc::SOL_PACKET, option, ptr::from_ref(value).cast(), length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
