//! Asks a host's secure processor for the versions of its SEV-SNP firmware.

use std::fs::File;
use std::io;

use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

/// Linux's `struct sev_issue_cmd`.
#[repr(C, packed)]
struct Command {
    number: u32,
    data: u64,
    error: u32,
}

const SEV_ISSUE_CMD: Opcode = opcode::read_write::<Command>(b'S', 0);
const SNP_PLATFORM_STATUS: u32 = 9;

/// Linux's `struct sev_user_data_snp_status`.
#[repr(C)]
#[derive(Default)]
struct Status {
    _state_and_guests: [u8; 16],
    _current_tcb: [u8; 8],
    reported_tcb: [u8; 8],
}

/// The TCB_VERSION that the host's reports will state. It is never above the committed or the current one.
pub(crate) fn reported_tcb(device: &File) -> io::Result<[u8; 8]> {
    let mut status = Status::default();
    let address = (&raw mut status).expose_provenance() as u64;
    let mut command = Command { number: SNP_PLATFORM_STATUS, data: address, error: 0 };
    // SAFETY: this request takes a `Command`. For this number the kernel writes one `Status` at `data`, where `status`
    // outlives the call, and any bytes are valid in both.
    unsafe { ioctl(device, Updater::<SEV_ISSUE_CMD, Command>::new(&mut command)) }?;
    Ok(status.reported_tcb)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The numbers are those of Linux's `psp-sev.h`.
    #[test]
    fn the_request_is_laid_out_as_linux_expects() {
        assert_eq!(SEV_ISSUE_CMD, 0xc010_5300);
        assert_eq!((size_of::<Status>(), std::mem::offset_of!(Status, reported_tcb)), (32, 24));
    }
}
