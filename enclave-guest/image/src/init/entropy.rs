//! Fresh randomness from the processor, so that no two starts from one saved guest make the same keys.

use std::arch::x86_64::_rdrand64_step;
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};

/// From the kernel's `linux/random.h`.
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

pub(crate) fn refresh() -> Result<()> {
    let mut pool = File::options().write(true).open("/dev/urandom")?;
    pool.write_all(&from_processor()?)?;
    // SAFETY: the descriptor is open, and this request takes no argument.
    let reseeded = unsafe { libc::ioctl(pool.as_raw_fd(), RNDRESEEDCRNG) } == 0;
    ensure!(reseeded, "cannot reseed the kernel's generator: {}", std::io::Error::last_os_error());
    stir_tpm().context("cannot reseed the TPM")
}

fn from_processor() -> Result<Vec<u8>> {
    const WORDS: usize = 8;
    ensure!(is_x86_feature_detected!("rdrand"), "the processor has no RDRAND");
    let draw = |_| {
        let mut word = 0;
        // SAFETY: the processor has the instruction.
        (unsafe { _rdrand64_step(&mut word) } == 1).then_some(word)
    };
    let words: Vec<u64> = (0..10 * WORDS).filter_map(draw).take(WORDS).collect();
    ensure!(
        words.len() == WORDS && words.windows(2).all(|pair| pair[0] != pair[1]),
        "the processor's RDRAND is broken"
    );
    Ok(words.into_iter().flat_map(u64::to_le_bytes).collect())
}

/// A saved guest includes its software TPM's generator. TPM 2.0 Library, part 3, 16.2: TPM2_StirRandom.
fn stir_tpm() -> Result<()> {
    let mut tpm = match File::options().read(true).write(true).open("/dev/tpmrm0") {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        opened => opened?,
    };
    // No sessions, 76 bytes in all, the command's code, and 64 bytes of data.
    let header = [0x80, 0x01, 0, 0, 0, 76, 0, 0, 0x01, 0x46, 0, 64];
    tpm.write_all(&[&header[..], &from_processor()?].concat())?;
    let mut response = [0; 10];
    tpm.read_exact(&mut response)?;
    ensure!(response[6..] == [0; 4], "it answered {:02x?}", &response[6..]);
    Ok(())
}
