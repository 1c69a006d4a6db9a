//! Memory for keys: never swapped, left out of core dumps, zero in a forked child, wiped on release.
//!
//! One guarded allocation costs four pages, too much for each of a thousand connections, so keys share chunks.

use super::sodium;
use std::io;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

/// libsodium puts a 16-byte canary before the memory; this keeps a chunk to two pages and its start aligned.
const CHUNK: usize = 8192 - ALIGN;
const ALIGN: usize = 64;

/// The kernel would not protect the memory for a key.
#[derive(Debug, thiserror::Error)]
pub enum KeyMemoryError {
    #[error("cannot lock memory for keys: {0}; raise the limit that `ulimit -l` shows to 8192 or more")]
    Lock(#[source] io::Error),
    #[error("cannot keep keys from forked children: {0}; let this process call madvise")]
    Fork(#[source] io::Error),
}

/// Size and address of each free slot. Chunks are never returned to the system.
static FREE: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

/// `N` bytes of key memory, aligned to 64 bytes and zero at first.
pub(crate) struct Locked<const N: usize>(NonNull<Slot<N>>);

#[repr(C, align(64))]
struct Slot<const N: usize> {
    bytes: [u8; N],
    /// False in a forked child, whose copy is all zero: an all-zero key must never seal or sign.
    live: bool,
}

// SAFETY: a `Locked` owns its slot, as a `Box` would.
unsafe impl<const N: usize> Send for Locked<N> {}
// SAFETY: shared references give read access only.
unsafe impl<const N: usize> Sync for Locked<N> {}

impl<const N: usize> Locked<N> {
    const SIZE: usize = size_of::<Slot<N>>();

    pub(crate) fn new() -> Result<Self, KeyMemoryError> {
        let mut free = FREE.lock().unwrap_or_else(PoisonError::into_inner);
        let address = match free.iter().rposition(|&(size, _)| size == Self::SIZE) {
            Some(index) => free.swap_remove(index).1,
            None => {
                let chunk = new_chunk()?;
                free.extend((1..CHUNK / Self::SIZE).map(|index| (Self::SIZE, chunk + index * Self::SIZE)));
                chunk
            }
        };
        let slot = NonNull::new(address as *mut Slot<N>).expect("chunks are not null");
        // SAFETY: the slot is aligned, large enough and in no one else's hands.
        unsafe { slot.write(Slot { bytes: [0; N], live: true }) };
        Ok(Self(slot))
    }

    /// The bytes, or `None` in a child that was forked after they were made.
    #[inline]
    pub(crate) fn get(&self) -> Option<&[u8; N]> {
        // SAFETY: the slot is ours, and valid both as written and as all zero.
        let slot = unsafe { self.0.as_ref() };
        slot.live.then_some(&slot.bytes)
    }

    pub(crate) fn get_mut(&mut self) -> &mut [u8; N] {
        // SAFETY: as in `get`, and `&mut self` makes the access exclusive.
        unsafe { &mut self.0.as_mut().bytes }
    }
}

impl<const N: usize> Drop for Locked<N> {
    fn drop(&mut self) {
        // SAFETY: the slot is ours and SIZE bytes long.
        unsafe { sodium::sodium_memzero(self.0.as_ptr().cast(), Self::SIZE) };
        FREE.lock().unwrap_or_else(PoisonError::into_inner).push((Self::SIZE, self.0.as_ptr() as usize));
    }
}

fn new_chunk() -> Result<usize, KeyMemoryError> {
    sodium::init();
    let chunk = sodium::sodium_malloc(CHUNK);
    if chunk.is_null() {
        return Err(KeyMemoryError::Lock(io::ErrorKind::OutOfMemory.into()));
    }
    // SAFETY: `chunk` came from `sodium_malloc`, and after a failure it is not used again.
    unsafe { protect(chunk as usize).inspect_err(|_| sodium::sodium_free(chunk)) }.map(|()| chunk as usize)
}

/// # Safety
/// `chunk` must be CHUNK bytes from `sodium_malloc`.
unsafe fn protect(chunk: usize) -> Result<(), KeyMemoryError> {
    // `sodium_malloc` locks too, but hides a failure. A kernel without the call has no swap either.
    // SAFETY: `chunk` is CHUNK bytes long.
    if unsafe { sodium::sodium_mlock(chunk as *mut _, CHUNK) } != 0 {
        let error = io::Error::last_os_error();
        if error.raw_os_error() != Some(libc::ENOSYS) {
            return Err(KeyMemoryError::Lock(error));
        }
    }
    // SAFETY: the chunk ends on a page boundary, and its first page belongs to the same allocation.
    let advise = |advice| unsafe {
        let first_page = chunk & !(libc::sysconf(libc::_SC_PAGESIZE) as usize - 1);
        libc::madvise(first_page as *mut _, chunk + CHUNK - first_page, advice) == 0
    };
    // Before Linux 4.14 a child can only be denied the pages.
    if !advise(libc::MADV_WIPEONFORK) && !advise(libc::MADV_DONTFORK) {
        return Err(KeyMemoryError::Fork(io::Error::last_os_error()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forked_child_has_no_keys() {
        let mut key = Locked::<32>::new().unwrap();
        key.get_mut().fill(7);
        // SAFETY: the child only reads memory and exits.
        let status = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::_exit(i32::from(key.get().is_some() || key.get_mut() != &[0; 32]));
            }
            let mut status = -1;
            libc::waitpid(child, &mut status, 0);
            status
        };
        assert_eq!(status, 0);
        assert_eq!(key.get(), Some(&[7; 32]));
    }

    #[test]
    fn there_is_no_key_memory_where_a_child_would_inherit_it() {
        let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut steps = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_madvise as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        ];
        let without_madvise = move || {
            let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
            // SAFETY: the kernel copies the filter, which binds only this thread.
            unsafe {
                assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
                assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
            }
            new_chunk()
        };
        assert!(matches!(std::thread::spawn(without_madvise).join().unwrap(), Err(KeyMemoryError::Fork(_))));
    }

    #[test]
    fn key_memory_is_locked_and_left_out_of_core_dumps() {
        let key = Locked::<32>::new().unwrap();
        let address = key.0.as_ptr() as usize;
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let holds_key = |line: &str| {
            let mut bounds = line.split(['-', ' ']).map(|text| usize::from_str_radix(text, 16));
            matches!((bounds.next(), bounds.next()), (Some(Ok(start)), Some(Ok(end))) if (start..end).contains(&address))
        };
        let flags = maps.lines().skip_while(|line| !holds_key(line)).find(|line| line.starts_with("VmFlags")).unwrap();
        assert!(flags.contains(" lo") && flags.contains(" dd"), "{flags}");
    }

    #[test]
    fn a_released_slot_is_wiped() {
        let mut key = Locked::<300>::new().unwrap();
        key.get_mut().fill(7);
        let slot = key.0;
        drop(key);
        // SAFETY: chunks stay mapped, and no other test uses this size of slot.
        assert_eq!(unsafe { slot.as_ref().bytes }, [0; 300]);
    }
}
