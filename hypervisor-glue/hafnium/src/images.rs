//! The binaries that go into a bundle, and the checks that catch a wrong one before it hangs a boot.

use elf::abi::{EM_AARCH64, ET_EXEC, PT_INTERP, PT_LOAD};
use elf::{ElfBytes, endian::LittleEndian};
use secmpi_proto::text;

/// `enclave-guest/kitten/drivers/secmpi.h` puts this text in a kernel.
const DRIVER_INTERFACE: &str = "secmpi-kitten-interface-2";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImageError {
    #[error("this is not a flat arm64 image; give the .bin file, not the ELF file")]
    NotFlat,
    #[error(
        "this kernel lacks secmpi's drivers, or has another version of them than {DRIVER_INTERFACE}; build it with \
         those in enclave-guest/kitten/drivers, as docs/guides/arm.md says"
    )]
    NoDrivers,
    #[error("secmpi's program for Kitten is not a static arm64 executable; build it again with `make arm`")]
    NotStatic,
    #[error(
        "{what} takes {}, and a node has room for {}; give a smaller build",
        text::size(*size),
        text::size(*room)
    )]
    TooLarge { what: &'static str, size: u64, room: u64 },
    #[error("VM {0} has no room for a job; give it memory_mib = {1} or more")]
    VmTooSmall(String, u64),
}

/// What a node runs.
#[derive(Clone, Copy)]
pub struct Images<'a> {
    pub hafnium: &'a [u8],
    pub primary_kernel: &'a [u8],
    /// For a Linux primary, the initramfs that holds it.
    pub relay: &'a [u8],
    pub secondary_kernel: &'a [u8],
    /// What every secondary runs.
    pub agent: &'a [u8],
}

pub fn check_hafnium(image: &[u8]) -> Result<(), ImageError> {
    (image.get(56..60) == Some(b"ARM\x64")).then_some(()).ok_or(ImageError::NotFlat)
}

pub fn check_kitten(image: &[u8]) -> Result<(), ImageError> {
    check_hafnium(image)?;
    let has_drivers = image.windows(DRIVER_INTERFACE.len()).any(|text| text == DRIVER_INTERFACE.as_bytes());
    has_drivers.then_some(()).ok_or(ImageError::NoDrivers)
}

/// The memory that a program's segments take once loaded.
pub(crate) fn loaded_size(program: &[u8]) -> Result<u64, ImageError> {
    let file = ElfBytes::<LittleEndian>::minimal_parse(program).map_err(|_| ImageError::NotStatic)?;
    let segments = file.segments().ok_or(ImageError::NotStatic)?;
    if (file.ehdr.e_machine, file.ehdr.e_type) != (EM_AARCH64, ET_EXEC)
        || segments.iter().any(|s| s.p_type == PT_INTERP)
    {
        return Err(ImageError::NotStatic);
    }
    // Capped far above any VM, so that later sums cannot overflow.
    Ok(segments.iter().filter(|segment| segment.p_type == PT_LOAD).map(|segment| segment.p_memsz.min(1 << 44)).sum())
}

pub(crate) fn check_room(what: &'static str, data: &[u8], room: u64) -> Result<(), ImageError> {
    let size = data.len() as u64;
    (size <= room).then_some(()).ok_or(ImageError::TooLarge { what, size, room })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_files_are_refused() {
        let native = std::fs::read("/bin/sh").unwrap();
        assert_eq!(check_hafnium(&native), Err(ImageError::NotFlat));
        assert_eq!(loaded_size(&native), Err(ImageError::NotStatic));
        assert_eq!(loaded_size(b"#!/bin/sh"), Err(ImageError::NotStatic));
        let flat = [&[0; 56][..], b"ARM\x64"].concat();
        assert_eq!(check_kitten(&flat), Err(ImageError::NoDrivers));
        assert_eq!(check_kitten(&[&flat, DRIVER_INTERFACE.as_bytes()].concat()), Ok(()));
    }
}
