//! The board: memory, console, entropy and power.

use core::arch::asm;
use core::fmt::{self, Write};
use secmpi_boot::board::{BUNDLE, BUNDLE_LIMIT, LOADER, OWNER_OFFSET, UART};

pub fn owner() -> [u8; 32] {
    // SAFETY: the start-up code keeps these bytes of the image for the key.
    unsafe { ((LOADER as usize + OWNER_OFFSET) as *const [u8; 32]).read_volatile() }
}

pub fn bundle_area() -> &'static [u8] {
    // SAFETY: the area is RAM on every node, and nothing writes to it while the loader runs.
    unsafe { core::slice::from_raw_parts(BUNDLE as *const u8, BUNDLE_LIMIT as usize) }
}

/// # Safety
/// The destination must be RAM outside the loader and the bundle area.
pub unsafe fn write(address: u64, data: &[u8]) {
    // SAFETY: the caller vouches for the destination, and `data` lies in the loader or the bundle area.
    unsafe { core::ptr::copy_nonoverlapping(data.as_ptr(), address as *mut u8, data.len()) }
}

pub fn random() -> Option<[u8; 32]> {
    let features: u64;
    // SAFETY: reading an identification register has no effect.
    unsafe { asm!("mrs {}, id_aa64isar0_el1", out(reg) features) };
    if features >> 60 == 0 {
        return None;
    }
    let mut bytes = [0; 32];
    for chunk in bytes.chunks_mut(8) {
        chunk.copy_from_slice(&(0..100).find_map(|_| reseeded_word())?.to_ne_bytes());
    }
    Some(bytes)
}

fn reseeded_word() -> Option<u64> {
    let (word, good): (u64, u64);
    // SAFETY: the caller has seen that RNDRRS exists. It sets the Z flag when it has no entropy.
    unsafe { asm!("mrs {}, s3_3_c2_c4_1", "cset {}, ne", out(reg) word, out(reg) good) };
    (good != 0).then_some(word)
}

struct Uart;

impl Write for Uart {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            // SAFETY: this is the data register of the board's PL011.
            unsafe { (UART as *mut u32).write_volatile(byte.into()) };
        }
        Ok(())
    }
}

pub fn say(message: fmt::Arguments) {
    let _ = writeln!(Uart, "secmpi-loader: {message}");
}

pub fn power_off() -> ! {
    const PSCI_SYSTEM_OFF: u64 = 0x8400_0008;
    // SAFETY: the call does not return; if the firmware lacks it, the core waits for ever.
    unsafe { asm!("smc #0", "2: wfi", "b 2b", in("x0") PSCI_SYSTEM_OFF, options(noreturn)) }
}
