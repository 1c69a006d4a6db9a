//! Waking the other side of a port. That costs a system call only if it has said that it sleeps.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use crate::layout::{CARRIER_SLEEPS, RANK_SLEEPS};
use crate::shared::SharedMemory;

/// What a sleeper can be woken for. Each is one bit of its word.
#[derive(Clone, Copy)]
pub enum News {
    Frames = 1,
    Room = 2,
}

pub struct Doorbell {
    memory: Rc<SharedMemory>,
    /// The connection between the rank and the carrier. Its end tells the carrier that the port is closed.
    socket: OwnedFd,
    own_word: usize,
    other_word: usize,
}

impl Doorbell {
    pub fn of_rank(memory: Rc<SharedMemory>, socket: OwnedFd) -> Self {
        Self { memory, socket, own_word: RANK_SLEEPS, other_word: CARRIER_SLEEPS }
    }

    pub fn of_carrier(memory: Rc<SharedMemory>, socket: OwnedFd) -> Self {
        Self { memory, socket, own_word: CARRIER_SLEEPS, other_word: RANK_SLEEPS }
    }

    /// Call this after changing a ring.
    #[inline]
    pub fn ring(&self, news: News) {
        // With the fence in `announce_sleep`: either the sleeper sees the change, or this sees the sleeper.
        fence(SeqCst);
        let word = self.memory.word(self.other_word);
        if word.load(Relaxed) & news as u64 != 0 {
            word.store(0, Relaxed);
            // If the socket is full, the sleeper has been woken already. If it is closed, there is no sleeper.
            let _ = rustix::net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// Asks to be woken for new frames, and perhaps for room. Look at the rings once more after this, and then sleep.
    pub fn announce_sleep(&self, wants_room: bool) {
        let room = if wants_room { News::Room as u64 } else { 0 };
        self.memory.word(self.own_word).store(News::Frames as u64 | room, Relaxed);
        fence(SeqCst);
    }

    pub fn announce_waking(&self) {
        self.memory.word(self.own_word).store(0, Relaxed);
    }

    /// Reads what has rung. Returns whether the other side is still there.
    pub fn silence(&self) -> bool {
        match rustix::net::recv(&self.socket, &mut [0; 64], RecvFlags::DONTWAIT) {
            Ok((count, _)) => count > 0,
            Err(errno) => matches!(errno, Errno::AGAIN | Errno::INTR),
        }
    }
}

/// Readable once the bell has rung.
impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
