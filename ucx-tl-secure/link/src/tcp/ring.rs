//! Pages that the kernel sends from where they are, which saves it from clearing others and copying into them.
//!
//! It refers to them until the peer has read them, and a retransmission may show them even later. So they only ever
//! hold sealed bytes: the worst that a reuse can do is to fail a tag.

use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use rustix::pipe::{IoSliceRaw, PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice, vmsplice};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

/// Room for a record of the default size, behind the tail of the one before.
const SLOT: usize = 136 << 10;
const HUGE_PAGE: usize = 2 << 20;

/// The slots of one interface, which are made on first use.
pub(super) struct Ring {
    size: usize,
    /// `None` on a system that cannot splice.
    parts: OnceLock<Option<Parts>>,
}

struct Parts {
    mapping: (usize, usize),
    /// The addresses of the slots that nobody holds. The last was used last, and is likeliest to be in the cache.
    free: Mutex<Vec<usize>>,
    /// Empty between two writes.
    pipe: (OwnedFd, OwnedFd),
}

pub(super) struct Slot {
    ring: Arc<Ring>,
    address: usize,
    /// Whether the kernel may refer to its pages.
    is_lent: bool,
}

impl Ring {
    pub(super) fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, parts: OnceLock::new() })
    }

    pub(super) fn take(self: &Arc<Self>, length: usize) -> Option<Slot> {
        if length > SLOT || self.size < SLOT {
            return None;
        }
        let address = self.parts.get_or_init(|| Parts::new(self.size).ok()).as_ref()?.free().pop()?;
        Some(Slot { ring: self.clone(), address, is_lent: false })
    }
}

impl Parts {
    fn new(size: usize) -> io::Result<Self> {
        let pipe = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        fcntl_setpipe_size(&pipe.1, SLOT)?;
        // SAFETY: the byte is static. Some container engines forbid the call.
        unsafe { vmsplice(&pipe.1, &[IoSliceRaw::from_slice(b"?")], SpliceFlags::empty())? };
        rustix::io::read(&pipe.0, &mut [0])?;

        let (length, access) = (size + HUGE_PAGE, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new, and the advice changes no content.
        let start = unsafe {
            let start = mmap_anonymous(std::ptr::null_mut(), length, access, MapFlags::PRIVATE)?;
            // Neighbouring pages travel as one fragment.
            let _ = madvise(start, length, Advice::LinuxHugepage);
            start.expose_provenance()
        };
        let free = (0..size / SLOT).rev().map(|index| start.next_multiple_of(HUGE_PAGE) + index * SLOT).collect();
        Ok(Self { mapping: (start, length), free: Mutex::new(free), pipe })
    }

    fn free(&self) -> MutexGuard<'_, Vec<usize>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        // SAFETY: every slot is gone. The kernel keeps the pages that it still needs.
        let _ = unsafe { munmap(std::ptr::with_exposed_provenance_mut(self.mapping.0), self.mapping.1) };
    }
}

impl Slot {
    fn parts(&self) -> &Parts {
        self.ring.parts.get().and_then(Option::as_ref).expect("a slot comes from its ring's parts")
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the slot lies in its ring's mapping, and has one holder.
        unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(self.address), SLOT) }
    }

    /// Gives `socket` as much of these bytes as it takes.
    pub(super) fn write(&mut self, socket: BorrowedFd<'_>, range: std::ops::Range<usize>) -> io::Result<usize> {
        self.is_lent = true;
        let (ring, bytes) = (self.ring.clone(), IoSliceRaw::from_slice(&self.bytes()[range]));
        let (from, to) = &ring.parts.get().and_then(Option::as_ref).expect("it has given out a slot").pipe;
        // SAFETY: the kernel only reads the pages, and holds them for as long as it does.
        let piped = unsafe { vmsplice(to, &[bytes], SpliceFlags::empty())? };
        let sent = without_sigpipe(piped, || splice(from, None, socket, None, piped, SpliceFlags::NONBLOCK));
        let left = piped - sent.unwrap_or(0);
        if left > 0 {
            rustix::io::read(from, rustix::buffer::spare_capacity(&mut Vec::with_capacity(left)))?;
        }
        Ok(sent?)
    }

    /// The peer has read all that was written from it.
    pub(super) fn was_read(mut self) {
        self.is_lent = false;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let start = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: nothing refers to the slot's bytes. It gets new pages, and the kernel keeps the old.
        if !self.is_lent || unsafe { madvise(start, SLOT, Advice::LinuxDontNeed) }.is_ok() {
            self.parts().free().push(self.address);
        }
    }
}

/// `splice` has no `MSG_NOSIGNAL`, and may raise the signal also when it has moved a part of `length`.
fn without_sigpipe(length: usize, splice: impl FnOnce() -> Result<usize, Errno>) -> Result<usize, Errno> {
    // SAFETY: the sets are plain memory, and this thread's mask is restored.
    unsafe {
        let (mut only, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigemptyset(&mut only);
        libc::sigaddset(&mut only, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &only, &mut before);
        let sent = splice();
        if sent != Ok(length) && sent != Err(Errno::AGAIN) {
            libc::sigtimedwait(&only, std::ptr::null_mut(), &std::mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        sent
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;

    fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        near.set_nonblocking(true).unwrap();
        (near, listener.accept().unwrap().0)
    }

    #[test]
    fn what_a_closed_connection_had_lent_arrives_although_its_slot_is_used_again() {
        let (ring, (near, mut far)) = (Ring::new(SLOT), pair());
        let mut sent = Vec::new();
        for round in 1.. {
            let mut slot = ring.take(SLOT).unwrap();
            assert!(ring.take(SLOT).is_none());
            slot.bytes().fill(round);
            let Ok(count) = slot.write(near.as_fd(), 0..SLOT) else { break };
            sent.resize(sent.len() + count, round);
        }
        drop(near);
        let mut arrived = Vec::new();
        far.read_to_end(&mut arrived).unwrap();
        assert!(arrived.len() > SLOT && arrived == sent);
    }

    #[test]
    fn a_write_to_a_broken_connection_raises_no_signal() {
        static RAISED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        extern "C" fn note(_: libc::c_int) {
            RAISED.store(true, std::sync::atomic::Ordering::SeqCst);
        }
        // SAFETY: the handler only sets a flag.
        unsafe { libc::signal(libc::SIGPIPE, note as *const () as usize) };
        let (near, _far) = pair();
        near.shutdown(std::net::Shutdown::Write).unwrap();
        let written = Ring::new(SLOT).take(SLOT).unwrap().write(near.as_fd(), 0..SLOT);
        assert_eq!(written.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        assert!(!RAISED.load(std::sync::atomic::Ordering::SeqCst));
    }
}
