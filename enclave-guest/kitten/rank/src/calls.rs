//! The calls into the agent.

use std::io;

use secmpi_proto::frame;
use secmpi_stream::calls;
use serde::Serialize;
use zeroize::Zeroizing;

/// # Safety
/// The arguments are what `number` takes.
unsafe fn call(number: u64, first: usize, second: usize) -> io::Result<usize> {
    // SAFETY: by the contract.
    usize::try_from(unsafe { libc::syscall(number as _, first, second) }).map_err(|_| io::Error::last_os_error())
}

/// The calls that only read their buffer.
#[derive(Clone, Copy)]
#[repr(u64)]
pub(crate) enum Give {
    Report = calls::REPORT,
    Send = calls::SEND,
    Wait = calls::WAIT,
    Offer = calls::OFFER,
}

/// The calls that fill their buffer.
#[derive(Clone, Copy)]
#[repr(u64)]
pub(crate) enum Take {
    Grant = calls::GRANT,
    Receive = calls::RECEIVE,
    Collect = calls::COLLECT,
}

pub(crate) fn give(number: Give, data: &[u8]) -> io::Result<()> {
    // SAFETY: these calls only read their buffer.
    unsafe { call(number as u64, data.as_ptr() as usize, data.len()) }.map(drop)
}

pub(crate) fn give_message(number: Give, message: &impl Serialize) -> io::Result<()> {
    give(number, &frame::encode(message))
}

/// The length of what there is, which may be more than `buffer`'s; `None` if there is nothing yet.
pub(crate) fn take(number: Take, buffer: &mut [u8]) -> io::Result<Option<usize>> {
    // SAFETY: none of these calls writes beyond its buffer.
    match unsafe { call(number as u64, buffer.as_mut_ptr() as usize, buffer.len()) } {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        length => length.map(Some),
    }
}

pub(crate) fn take_all(number: Take) -> io::Result<Option<Zeroizing<Vec<u8>>>> {
    let mut buffer = Zeroizing::new(vec![0; 16 << 10]);
    while let Some(length) = take(number, &mut buffer)? {
        if length <= buffer.len() {
            buffer.truncate(length);
            return Ok(Some(buffer));
        }
        buffer = vec![0; 2 * length].into();
    }
    Ok(None)
}

pub(crate) fn outbox(neighbour: u16, handle: u64) -> io::Result<usize> {
    // SAFETY: it takes two numbers.
    unsafe { call(calls::OUTBOX, neighbour.into(), handle as usize) }
}
