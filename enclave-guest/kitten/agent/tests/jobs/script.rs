//! Programs that are lists of system calls, and a processor that runs them through the agent's page tables.

use std::io;

use secmpi_kitten::{Context, Core};

use crate::numbers as sys;

const BASE: u64 = 0x40_0000;
const DATA: u64 = BASE + 0x4000;
/// In place of a call's number.
pub const COMPUTE: u64 = u64::MAX;
pub const STORE: u64 = u64::MAX - 1;
/// In place of a result.
pub const ANY: i64 = i64::MIN;
pub const HERE: u64 = libc::AT_FDCWD as u64;

#[derive(Default)]
pub struct Script {
    steps: Vec<u64>,
    data: Vec<u8>,
}

impl Script {
    /// The address of a copy, which a NUL follows.
    pub fn text(&mut self, text: &str) -> u64 {
        self.bytes(text.as_bytes())
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> u64 {
        let address = DATA + self.data.len() as u64;
        self.data.extend(bytes.iter().chain(&[0]));
        address
    }

    /// The program exits with the step's number if the result is another.
    pub fn call(&mut self, number: u64, arguments: &[u64], result: i64) -> &mut Self {
        self.steps.extend([result as u64, number].iter().chain(arguments).chain(&[0; 6]).take(8));
        self
    }

    pub fn write(&mut self, descriptor: u64, text: &str) -> &mut Self {
        let address = self.text(text);
        self.call(sys::WRITE, &[descriptor, address, text.len() as u64], text.len() as i64)
    }

    pub fn open(&mut self, path: &str, flags: i32, result: i64) -> &mut Self {
        let path = self.text(path);
        self.call(sys::OPENAT, &[HERE, path, flags as u64, 0o644], result)
    }

    /// Copies `length` bytes from one descriptor to another.
    pub fn copy(&mut self, from: u64, to: u64, length: usize) -> &mut Self {
        let (buffer, length) = (self.text(&" ".repeat(length)), length as u64);
        self.call(sys::READ, &[from, buffer, length], length as i64).call(
            sys::WRITE,
            &[to, buffer, length],
            length as i64,
        )
    }

    /// A static arm64 executable with one segment, which ends with this status.
    pub fn exits(&mut self, status: u64) -> Vec<u8> {
        self.call(sys::EXIT_GROUP, &[status], ANY);
        let mut file = vec![0; 4096];
        file.extend(self.steps.iter().flat_map(|word| word.to_le_bytes()));
        file.resize((DATA - BASE) as usize, 0);
        file.extend(&self.data);
        file[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
        [(16, 2), (18, 183), (54, 56), (56, 1), (64, 1), (68, 7)].into_iter().for_each(|(at, value)| file[at] = value);
        let size = file.len() as u64;
        for (at, value) in [(24, BASE + 4096), (32, 64), (80, BASE), (96, size), (104, size)] {
            file[at..at + 8].copy_from_slice(&value.to_le_bytes());
        }
        file
    }
}

/// Its physical addresses are this process's.
pub struct Processor;

/// # Safety
/// `table` is the top page table of a rank that still exists.
unsafe fn translate(table: u64, address: u64) -> Option<*mut u64> {
    let step = |table: u64, shift: u32| {
        // SAFETY: a valid entry leads to a page of the pool.
        let entry = unsafe { *(table as *const u64).add((address >> shift) as usize % 512) };
        (entry & 3 == 3).then_some(entry & 0xffff_ffff_f000)
    };
    [30, 21, 12].into_iter().try_fold(table, step).map(|page| (page + address % 4096) as *mut u64)
}

impl Core for Processor {
    unsafe fn enter(&self, context: &mut Context) -> io::Result<bool> {
        // SAFETY: the caller vouches for the page table, and a step lies within one page.
        let step = unsafe { *translate(context.table, context.pc).unwrap().cast::<[u64; 8]>() };
        // SAFETY: as above.
        let would_fault = step[1] == STORE && unsafe { translate(context.table, step[2]) }.is_none();
        let (count, expected) = (context.x[20], context.x[21]);
        context.syndrome = 0x15 << 26;
        if count > 0 && expected != ANY as u64 && context.x[0] != expected {
            eprintln!("step {count} gave {}", context.x[0] as i64);
            (context.x[8], context.x[0]) = (sys::EXIT_GROUP, count);
        } else if step[1] == COMPUTE {
            std::thread::sleep(std::time::Duration::from_millis(5));
            return Ok(true);
        } else if would_fault {
            (context.syndrome, context.fault_address) = (0x24 << 26, step[2]);
        } else {
            context.x[..6].copy_from_slice(&step[2..]);
            (context.x[8], context.x[20], context.x[21], context.pc) = (step[1], count + 1, step[0], context.pc + 64);
        }
        Ok(false)
    }

    fn offer(&self, _: u16, _: u64, _: usize) -> io::Result<u64> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn accept(&self, _: u16, _: u64, _: usize) -> io::Result<u64> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
