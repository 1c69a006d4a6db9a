//! The start of a program on Kitten: checks what the kernel offers, takes the loader's key, and joins the job.

use crate::Agent;
use secmpi_attest::{HafniumAttester, HafniumBoot};
use secmpi_boot::handover::{self, Handover};
use secmpi_stream::Stack;
use secmpi_stream::device::{self, Mailbox};
use secmpi_wire::{PublicKey, SigningKey, random};
use std::io::{self, Read, Write};
use zeroize::Zeroizing;

/// Begins the agent's lines on the console. The launcher also knows by it a program that holds the agent.
pub const MARK: &str = "secmpi-kitten-agent-1: ";

impl Agent {
    /// Returns when the job starts. If it cannot, this says why on the console, and ends the VM.
    pub fn boot() -> Self {
        start().unwrap_or_else(|error| {
            // In one write, since Kitten puts a prefix before each.
            let _ = io::stderr().write_all(format!("{}{error}\n", std::hint::black_box(MARK)).as_bytes());
            Self::halt()
        })
    }

    /// Ends the VM without a word to the owner, who hears from the relay that it is down.
    pub fn halt() -> ! {
        loop {
            // SAFETY: ending the process is always sound. `_exit` would come back to the agent.
            unsafe { libc::syscall(libc::SYS_exit_group, 1) };
        }
    }
}

fn start() -> io::Result<Agent> {
    let mailbox = Mailbox::open()?;
    check_entropy()?;
    #[cfg(target_arch = "aarch64")]
    check_vector_registers()?;
    let (owner, attester) = take_handover()?;
    mailbox.seal_log()?;
    let stack = Stack::new(mailbox, u32::from_ne_bytes(random()));
    Agent::join(stack, owner, |session, request| attester.answer(session, request), Agent::halt)
}

fn check_entropy() -> io::Result<()> {
    let mut bytes = [0u8; 16];
    // SAFETY: the call writes at most the buffer's length.
    let length = unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) };
    let missing = || io::Error::other("the kernel lacks getrandom, which needs secmpi's entropy driver and RNDR");
    (length == 16 && bytes != [0; 16]).then_some(()).ok_or_else(missing)
}

/// Kitten does not save a program's SIMD registers when it enters the kernel, so a kernel that uses them corrupts
/// keys and results. This holds values in them across a few system calls and ticks.
#[cfg(target_arch = "aarch64")]
fn check_vector_registers() -> io::Result<()> {
    let (pause, mut scratch) = (libc::timespec { tv_sec: 0, tv_nsec: 20_000_000 }, [0u8; 512]);
    let calls = [
        (libc::SYS_nanosleep, (&raw const pause) as usize, 0),
        (libc::SYS_clock_gettime, 0, scratch.as_mut_ptr() as usize),
        (libc::SYS_openat, libc::AT_FDCWD as usize, c"/absent".as_ptr() as usize),
    ];
    for (call, first, second) in calls {
        let mut after = [0u8; 512];
        // SAFETY: the calls get valid pointers, the stores fill `after` exactly, and the clobbers are declared.
        unsafe {
            std::arch::asm!(
                ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
                "movi v\\n\\().16b, #0xa5",
                ".endr",
                "svc #0",
                ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
                "str q\\n, [x9], #16",
                ".endr",
                in("x8") call, in("x0") first, in("x1") second, in("x2") 0, in("x9") after.as_mut_ptr(),
                clobber_abi("C"),
            );
        }
        if after != [0xa5; 512] {
            return Err(io::Error::other("the kernel overwrites SIMD registers; it must keep to the general ones"));
        }
    }
    Ok(())
}

fn take_handover() -> io::Result<(PublicKey, HafniumAttester)> {
    let mut page = Zeroizing::new(vec![0; handover::SIZE]);
    device::open("/dev/secmpi-handover")?.read_exact(&mut page)?;
    let page = Handover::parse(&page).ok_or_else(|| io::Error::other("this VM was not started by secmpi's loader"))?;
    let Handover { seed, owner, bundle, keys, attestation_key, quote, signature } = page;
    let key = SigningKey::from_seed(seed).map_err(io::Error::other)?;
    let boot = HafniumBoot { owner: PublicKey(owner), bundle, keys, attestation_key, quote, signature };
    Ok((boot.owner, HafniumAttester::new(key, boot)))
}
