//! Kitten alone on an emulated board, with no hypervisor. The benchmark compares VMs with this.
//!
//! It is the same binary that runs in the VMs. QEMU answers the drivers' calls to Hafnium with "not supported", so they
//! make no mailbox, and the program is Kitten's first task.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use secmpi_boot::board::{MIB, RAM};
use secmpi_glue::Child;

use crate::images::{ImageError, check_kitten, check_room, loaded_size};
use crate::layout::Partition;
use crate::machine::{
    CONSOLE, COUNT_INSTRUCTIONS, ERRORS, MachineError, QEMU, check_board, cpu_argument, files, read_log,
};
use crate::pack::{KERNEL_LIMIT, with_trampoline};
use crate::trees;

const IMAGE: &str = "bare.bin";
/// QEMU keeps the start of RAM for a device tree of its own.
const BASE: u64 = RAM + 2 * MIB;
const MEMORY: u64 = 256 * MIB;
const HEAP: u64 = 160 * MIB;
const PROGRAM_LIMIT: u64 = 16 * MIB;
/// Kitten puts this before each line that its first task prints.
const PROGRAM_PREFIX: &str = "(init_task) ";

/// What a board without Hafnium boots: Kitten, a device tree and one program, laid out as in a secondary VM.
pub struct BareImage(Vec<u8>);

impl BareImage {
    /// `arguments` are the program's, separated by spaces.
    pub fn new(kitten: &[u8], program: &[u8], arguments: &str) -> Result<Self, ImageError> {
        check_kitten(kitten)?;
        check_room("Kitten", kitten, KERNEL_LIMIT)?;
        check_room("the program", program, PROGRAM_LIMIT)?;
        loaded_size(program)?;
        let program_start = BASE + Partition::KERNEL_ROOM;
        let program_place = program_start..program_start + program.len() as u64;

        let mut image = with_trampoline(kitten);
        image.resize(Partition::DEVICE_TREE_OFFSET as usize, 0);
        image.extend(trees::bare(BASE..RAM + MEMORY, program_place, HEAP, arguments));
        image.resize(Partition::KERNEL_ROOM as usize, 0);
        image.extend(program);
        Ok(Self(image))
    }
}

/// A board whose clock counts instructions. It runs until this is dropped, or the thread that booted it ends.
pub struct BareMachine {
    directory: PathBuf,
    qemu: Child,
}

impl BareMachine {
    /// Powers on a board that keeps its files in `directory`.
    pub fn boot(directory: &Path, image: &BareImage) -> Result<Self, MachineError> {
        for (name, content) in [(IMAGE, &image.0[..]), (CONSOLE, &[]), (ERRORS, &[])] {
            fs::write(directory.join(name), content).map_err(files(directory))?;
        }
        let arguments = format!(
            "-nodefaults -no-user-config -display none -no-reboot -accel tcg -m {memory_mib}
             -machine virt,gic-version=3 -serial file:{CONSOLE}
             -device loader,file={IMAGE},addr={BASE:#x},force-raw=on,cpu-num=0",
            memory_mib = MEMORY / MIB
        );
        let mut command = Command::new(QEMU);
        command.args(arguments.split_whitespace()).args(COUNT_INSTRUCTIONS);
        command.arg("-cpu").arg(cpu_argument(None)?);
        let no_sockets: &[&fs::File] = &[];
        let qemu = Child::spawn(&mut command, &directory.join(ERRORS), no_sockets).map_err(MachineError::Qemu)?;
        Ok(Self { directory: directory.to_owned(), qemu })
    }

    /// Fails, with the reason, if the board is off or Kitten has panicked.
    pub fn check(&mut self) -> Result<(), MachineError> {
        check_board(&self.directory, &mut self.qemu)
    }

    /// The whole lines that the program has printed so far.
    pub fn output(&self) -> Vec<String> {
        let console = read_log(&self.directory, CONSOLE);
        let (whole_lines, _) = console.rsplit_once('\n').unwrap_or_default();
        let printed = whole_lines.lines().filter_map(|line| line.split_once(PROGRAM_PREFIX));
        printed.map(|(_, text)| text.trim_end().to_owned()).collect()
    }
}
