//! Memory that another process, or a device, may change at any time. So no reference to its bytes is ever made.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering, compiler_fence};

use rustix::fs::{MemfdFlags, SealFlags};

pub struct SharedMemory {
    base: *mut u8,
    size: usize,
}

impl SharedMemory {
    /// Returns zeroed memory, and the file by which another process can map it.
    pub fn create(name: &CStr, size: usize) -> io::Result<(Self, OwnedFd)> {
        let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, size as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(file.as_fd(), size)?, file))
    }

    /// Refuses a file that is too short or could become so, since touching a missing page raises SIGBUS.
    pub fn map(file: BorrowedFd, size: usize) -> io::Result<Self> {
        let cannot_shrink = rustix::fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let has_room = rustix::fs::fstat(file)?.st_size >= size as i64;
        if !(cannot_shrink && has_room) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the rings are not in a sealed memory file"));
        }
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so the new mapping replaces nothing.
        let base = unsafe { libc::mmap(std::ptr::null_mut(), size, protection, libc::MAP_SHARED, file.as_raw_fd(), 0) };
        if base == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { base: base.cast(), size })
    }

    /// The address of a range. It panics unless all of the range is mapped.
    #[inline]
    pub fn pointer(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= self.size && length <= self.size - offset);
        self.base.wrapping_add(offset)
    }

    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(size_of::<u64>()));
        // SAFETY: the word is aligned, stays mapped for as long as `self` lives, and is valid with any contents.
        unsafe { AtomicU64::from_ptr(self.pointer(offset, size_of::<u64>()).cast()) }
    }

    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: the source is mapped, and no slice can overlap it. A write by the other side only changes the bytes.
        unsafe { std::ptr::copy_nonoverlapping(self.pointer(offset, into.len()), into.as_mut_ptr(), into.len()) };
        // Without this the compiler could read the source again where the caller reads its copy.
        compiler_fence(Ordering::SeqCst);
    }

    #[inline]
    pub fn read_array<const N: usize>(&self, offset: usize) -> [u8; N] {
        let mut bytes = [0; N];
        self.read(offset, &mut bytes);
        bytes
    }

    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the target is mapped, and no slice can overlap it.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), self.pointer(offset, bytes.len()), bytes.len()) };
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: `map` made this mapping, and every reference into it has borrowed `self`.
        unsafe { libc::munmap(self.base.cast(), self.size) };
    }
}
