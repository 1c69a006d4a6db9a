//! The only program in a Kitten secondary's image. Usage: `kitten-agent POOL_BYTES[:NEIGHBOURS]`. The colon is there in
//! a VM that owns a core, before the others that do, as in `0,2`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read, Write};

use anyhow::{Context as _, Result, ensure};
use secmpi_attest::{HafniumAttester, HafniumBoot};
use secmpi_boot::handover::{self, Handover};
use secmpi_kitten::{Context, Core, Hardware, Pool};
use secmpi_stream::device::{self, FIRST_SECONDARY, Mailbox};
use secmpi_wire::{PublicKey, SigningKey};
use zeroize::Zeroizing;

/// What a job's data has passed through is wiped, like the pages that it has lain in.
struct Wiping;

// SAFETY: the system's allocator does the work, and a block is still the caller's when it is wiped.
unsafe impl GlobalAlloc for Wiping {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe {
            libc::explicit_bzero(block.cast(), layout.size());
            System.dealloc(block, layout);
        }
    }
}

#[global_allocator]
static ALLOCATOR: Wiping = Wiping;

/// `/dev/secmpi-rank`.
struct Driver(File);

#[derive(Default)]
#[repr(C)]
struct Description {
    address: u64,
    memory_type: u64,
    features: u64,
}

#[repr(C)]
struct Pages {
    address: u64,
    handle: u64,
    count: u32,
    vm: u16,
}

impl Driver {
    fn trade(&self, request: u32, vm: u16, [address, handle]: [u64; 2], count: usize) -> io::Result<Pages> {
        let mut pages = Pages { address, handle, count: count as u32, vm: FIRST_SECONDARY + vm };
        // SAFETY: both requests take this.
        unsafe { device::request(&self.0, request, (&raw mut pages).cast()) }.map(|_| pages)
    }
}

impl Core for Driver {
    unsafe fn enter(&self, context: &mut Context) -> io::Result<bool> {
        // SAFETY: this request takes a `Context`. The caller vouches for its page tables, and the driver keeps the
        // registers that a function must.
        unsafe { device::request(&self.0, device::ENTER, (&raw mut *context).cast()) }.map(|reason| reason != 0)
    }

    fn offer(&self, vm: u16, physical: u64, pages: usize) -> io::Result<u64> {
        self.trade(device::OFFER, vm, [physical, 0], pages).map(|pages| pages.handle)
    }

    fn accept(&self, vm: u16, handle: u64, pages: usize) -> io::Result<u64> {
        self.trade(device::ACCEPT, vm, [0, handle], pages).map(|pages| pages.address)
    }
}

fn main() {
    let Err(error) = start();
    // In one write, since Kitten puts a prefix before each.
    let _ = io::stderr().write_all(format!("secmpi-agent: failed: {error:#}\n").as_bytes());
    std::process::exit(1)
}

fn start() -> Result<Infallible> {
    // SAFETY: the process has one thread. Kitten never reuses unmapped memory.
    unsafe { libc::mallopt(libc::M_MMAP_MAX, 0) };
    let (mailbox, driver) = (Mailbox::open()?, Driver(device::open("/dev/secmpi-rank")?));
    #[cfg(target_arch = "aarch64")]
    check_vector_registers()?;
    check_entropy()?;
    let (owner, attester) = take_handover()?;

    let argument = std::env::args().next_back().unwrap_or_default();
    let mut arguments = argument.split(':');
    let size: usize = arguments.next().context("it was given no memory")?.parse()?;
    let neighbours = arguments.next().map(|list| list.split(',').filter_map(|vm| vm.parse().ok()).collect());
    // SAFETY: the heap's new end is nobody else's, and Kitten's heap is one piece of physical memory.
    let memory = unsafe { libc::sbrk(size as isize) };
    ensure!(memory as isize != -1, "Kitten's heap is smaller than its arguments ask");
    let mut description = Description { address: memory as u64, ..Description::default() };
    // SAFETY: the request takes this, and the memory is as above.
    let memory = unsafe {
        device::request(&driver.0, device::DESCRIBE, (&raw mut description).cast())?;
        std::slice::from_raw_parts_mut(memory.cast(), size)
    };
    // The supervisor reads this on the console.
    io::stderr().write_all(b"secmpi-agent: ready\n")?;
    mailbox.seal_log()?;
    let hardware = Hardware {
        core: Box::new(driver),
        mailbox: Box::new(mailbox),
        pool: Pool::new(memory, description.address),
        memory_type: description.memory_type,
        capabilities: capabilities(description.features),
        neighbours,
    };
    secmpi_kitten::serve(hardware, owner, Box::new(move |session, request| attester.answer(session, request)))
}

/// Linux's `AT_HWCAP` for this ID_AA64ISAR0_EL1: floating point and SIMD, then AES, PMULL, SHA-1, SHA-256 and CRC32.
fn capabilities(features: u64) -> u64 {
    let fields = [(4, 1), (4, 2), (8, 1), (12, 1), (16, 1)];
    (3..).zip(fields).fold(0b11, |all, (bit, (shift, least))| all | u64::from(features >> shift & 15 >= least) << bit)
}

fn check_entropy() -> io::Result<()> {
    let mut bytes = [0u8; 16];
    // SAFETY: the call writes at most the buffer's length.
    let length = unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) };
    let missing = || io::Error::other("the processor has no random numbers (RNDR); choose another, such as --cpu max");
    (length == 16 && bytes != [0; 16]).then_some(()).ok_or_else(missing)
}

/// Fills every SIMD register with 0xa5, runs the instructions, and gives the registers' 512 bytes.
#[cfg(target_arch = "aarch64")]
macro_rules! vector_registers_after {
    ([$($instruction:literal),*], $($operands:tt)*) => {{
        let mut registers = [0u8; 512];
        std::arch::asm!(
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
            "movi v\\n\\().16b, #0xa5",
            ".endr",
            $($instruction,)*
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
            "str q\\n, [x9], #16",
            ".endr",
            in("x9") registers.as_mut_ptr(),
            $($operands)*,
            clobber_abi("C"),
        );
        registers
    }};
}

/// Kitten does not save a program's SIMD registers when it enters the kernel, so a kernel that uses them corrupts
/// keys and results. This holds values in them across three system calls and a tick.
#[cfg(target_arch = "aarch64")]
fn check_vector_registers() -> io::Result<()> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    let mut random = [0u8; 8];
    // SAFETY: the calls get valid pointers, and what they write fits in `time` and `random`.
    let seen = unsafe {
        [
            vector_registers_after_call(libc::SYS_clock_gettime, 0, (&raw mut time) as usize),
            vector_registers_after_call(libc::SYS_openat, libc::AT_FDCWD as usize, c"/absent".as_ptr() as usize),
            vector_registers_after_call(libc::SYS_getrandom, random.as_mut_ptr() as usize, random.len()),
            vector_registers_after_tick(),
        ]
    };
    if seen.iter().any(|registers| *registers != [0xa5; 512]) {
        return Err(io::Error::other(
            "Kitten uses SIMD registers, which would corrupt a job's results; build it with -mgeneral-regs-only",
        ));
    }
    Ok(())
}

/// # Safety
///
/// The system call must be sound with these two arguments, and a third of 0.
#[cfg(target_arch = "aarch64")]
unsafe fn vector_registers_after_call(call: libc::c_long, first: usize, second: usize) -> [u8; 512] {
    // SAFETY: the caller vouches for the call, the stores fill the macro's array exactly, and the clobbers are declared.
    unsafe { vector_registers_after!(["svc #0"], in("x8") call, in("x0") first, in("x1") second, in("x2") 0) }
}

/// Spins on the virtual counter for 1/16 s, which is longer than the slowest tick. It must not sleep instead: Kitten's
/// `nanosleep` starts its timer before it marks the task as asleep, and never returns if the timer fires in between.
#[cfg(target_arch = "aarch64")]
fn vector_registers_after_tick() -> [u8; 512] {
    // SAFETY: our drivers let programs read the counter, the stores fill the macro's array exactly, and the clobbers
    // are declared.
    unsafe {
        vector_registers_after!(
            [
                "mrs x0, cntfrq_el0",
                "mrs x1, cntvct_el0",
                "add x1, x1, x0, lsr #4",
                "2:",
                "mrs x0, cntvct_el0",
                "cmp x0, x1",
                "b.lo 2b"
            ],
            out("x0") _,
            out("x1") _
        )
    }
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
