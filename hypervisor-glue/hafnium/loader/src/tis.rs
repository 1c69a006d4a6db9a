//! The TPM's FIFO interface at locality 0 (TCG PC Client Platform TPM Profile, section 6.5).

use core::arch::asm;
use secmpi_boot::board::TPM;
use secmpi_boot::tpm::{Tpm, TpmError};

const ACCESS: u64 = 0x00;
const STATUS: u64 = 0x18;
const FIFO: u64 = 0x24;

const REQUEST_USE: u8 = 0x02;
const ACTIVE_LOCALITY: u8 = 0x20;
const VALID: u8 = 0x80;
const COMMAND_READY: u8 = 0x40;
const GO: u8 = 0x20;
const DATA_AVAILABLE: u8 = 0x10;

const PATIENCE_SECONDS: u64 = 60;

pub struct Tis;

impl Tis {
    pub fn open() -> Result<Self, TpmError> {
        write(ACCESS, REQUEST_USE);
        wait_for(ACCESS, VALID | ACTIVE_LOCALITY).map(|()| Self)
    }
}

impl Tpm for Tis {
    fn send(&mut self, command: &[u8]) -> Result<(), TpmError> {
        write(STATUS, COMMAND_READY);
        wait_for(STATUS, COMMAND_READY)?;
        command.iter().for_each(|&byte| write(FIFO, byte));
        write(STATUS, GO);
        Ok(())
    }

    fn receive(&mut self, part: &mut [u8]) -> Result<(), TpmError> {
        for byte in part {
            wait_for(STATUS, VALID | DATA_AVAILABLE)?;
            *byte = read(FIFO);
        }
        Ok(())
    }
}

fn wait_for(register: u64, bits: u8) -> Result<(), TpmError> {
    let start = seconds();
    while read(register) & bits != bits {
        if seconds() - start > PATIENCE_SECONDS {
            return Err(TpmError::Silent);
        }
    }
    Ok(())
}

fn seconds() -> u64 {
    let (count, frequency): (u64, u64);
    // SAFETY: reading the generic timer has no effect.
    unsafe { asm!("mrs {}, cntpct_el0", "mrs {}, cntfrq_el0", out(reg) count, out(reg) frequency) };
    count / frequency
}

fn read(register: u64) -> u8 {
    // SAFETY: the offsets above are registers of the board's TPM.
    unsafe { ((TPM + register) as *const u8).read_volatile() }
}

fn write(register: u64, value: u8) {
    // SAFETY: the offsets above are registers of the board's TPM.
    unsafe { ((TPM + register) as *mut u8).write_volatile(value) }
}
