//! The devices of secmpi's Kitten drivers. `../drivers/secmpi.h` holds the same numbers.

use crate::frame::{self, Address, MAILBOX_SIZE};
use crate::stack::Carrier;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;

const WAIT: u32 = 0x5301;
const SEAL: u32 = 0x5302;
const RUN: u32 = 0x5303;
const DELIVER: u32 = 0x5304;
const MAC: u32 = 0x5305;
const PAUSE: u32 = 0x5306;
pub const ENTER: u32 = 0x5307;
pub const DESCRIBE: u32 = 0x5308;
pub const OFFER: u32 = 0x5309;
pub const ACCEPT: u32 = 0x530a;
/// Hafnium's number for the first secondary.
pub const FIRST_SECONDARY: u16 = 2;

/// Opens a device, and says what its absence means.
pub fn open(path: &str) -> io::Result<File> {
    File::options().read(true).write(true).open(path).map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("cannot open {path} ({error}); this runs only on Kitten with secmpi's drivers"),
        )
    })
}

/// # Safety
/// `argument` must be what the driver expects with `request`.
pub unsafe fn request(device: &File, request: u32, argument: *mut u8) -> io::Result<u32> {
    // SAFETY: the caller vouches for the argument.
    let result = unsafe { libc::ioctl(device.as_raw_fd(), request as _, argument) };
    u32::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn plain_request(device: &File, number: u32) -> io::Result<()> {
    // SAFETY: WAIT and SEAL, the only requests that come here, take no argument.
    unsafe { request(device, number, std::ptr::null_mut()) }.map(drop)
}

fn unless_busy<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

/// A secondary's mailbox.
pub struct Mailbox {
    device: File,
    frame: [u8; MAILBOX_SIZE],
}

impl Mailbox {
    pub fn open() -> io::Result<Self> {
        Ok(Self { device: open("/dev/secmpi-mailbox")?, frame: [0; _] })
    }

    /// Mutes the VM's debug log, which the host reads, for good.
    pub fn seal_log(&self) -> io::Result<()> {
        plain_request(&self.device, SEAL)
    }
}

impl Carrier for Mailbox {
    fn send(&mut self, to: Address, payload: &[u8]) -> io::Result<()> {
        unless_busy(self.device.write(&frame::to_mailbox(to, payload))).map(drop)
    }

    fn receive(&mut self) -> io::Result<Option<(Address, &[u8])>> {
        Ok(unless_busy(self.device.read(&mut self.frame))?
            .and_then(|length| frame::from_mailbox(&self.frame[..length])))
    }

    fn wait(&mut self) -> io::Result<()> {
        plain_request(&self.device, WAIT)
    }
}

/// Why a secondary's core gave the processor back.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Runnable,
    Asleep,
    /// It sent a frame of this length.
    Sent(usize),
    Down,
    /// As `Sent`, and more frames wait in its ring.
    SentOfMany(usize),
}

#[repr(C)]
struct Transfer {
    buffer: u64,
    length: u32,
    vm: u16,
    vcpu: u8,
    /// The core that the VM has to itself, or 0.
    core: u8,
}

/// The primary's hold on the secondaries.
pub struct Vms(File);

impl Vms {
    pub fn open() -> io::Result<Self> {
        open("/dev/secmpi-vms").map(Self)
    }

    /// Runs a VM's processor `vcpu` here, or sees to it that `core` does if that is not 0.
    pub fn run(&self, vm: u16, [vcpu, core]: [u8; 2], frame: &mut [u8; MAILBOX_SIZE]) -> io::Result<Outcome> {
        let (buffer, length) = (frame.as_mut_ptr() as u64, MAILBOX_SIZE as u32);
        let mut transfer = Transfer { buffer, length, vm: FIRST_SECONDARY + vm, vcpu, core };
        // SAFETY: the driver writes to `transfer`, and at most `length` bytes to `frame`.
        Ok(match unsafe { request(&self.0, RUN, (&raw mut transfer).cast()) }? {
            0 => Outcome::Runnable,
            1 => Outcome::Asleep,
            2 => Outcome::Sent(transfer.length as usize),
            4 => Outcome::SentOfMany(transfer.length as usize),
            _ => Outcome::Down,
        })
    }

    /// Tells whether the VM's mailbox had room.
    pub fn deliver(&self, vm: u16, frame: &[u8]) -> io::Result<bool> {
        let mut transfer = Transfer {
            buffer: frame.as_ptr() as u64,
            length: frame.len() as u32,
            vm: FIRST_SECONDARY + vm,
            vcpu: 0,
            core: 0,
        };
        // SAFETY: the driver only reads `transfer` and `frame`.
        Ok(unless_busy(unsafe { request(&self.0, DELIVER, (&raw mut transfer).cast()) })?.is_some())
    }

    /// Keeps a VM off the core that it owns, or lets it on again.
    pub fn pause(&self, vm: u16, is_paused: bool) -> io::Result<()> {
        let mut transfer = Transfer { buffer: 0, length: is_paused.into(), vm: FIRST_SECONDARY + vm, vcpu: 0, core: 0 };
        // SAFETY: the driver only reads `transfer`.
        unsafe { request(&self.0, PAUSE, (&raw mut transfer).cast()) }.map(drop)
    }
}

/// The primary's network card.
pub struct Card(File);

impl Card {
    pub fn open() -> io::Result<Self> {
        open("/dev/secmpi-net").map(Self)
    }

    pub fn mac(&self) -> io::Result<[u8; 6]> {
        let mut mac = [0; 6];
        // SAFETY: the driver writes six bytes.
        unsafe { request(&self.0, MAC, mac.as_mut_ptr()) }.map(|_| mac)
    }

    /// A full card drops the frame.
    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        unless_busy((&self.0).write(frame)).map(drop)
    }

    pub fn receive(&self, frame: &mut [u8]) -> io::Result<Option<usize>> {
        unless_busy((&self.0).read(frame))
    }

    /// Sleeps until a frame or the next tick.
    pub fn wait(&self) -> io::Result<()> {
        plain_request(&self.0, WAIT)
    }
}
