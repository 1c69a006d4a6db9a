//! Puts a static program and its first stack into a rank's memory, as Linux's `execve` does.

use std::os::unix::ffi::OsStrExt;

use anyhow::{Context as _, Result, anyhow, ensure};
use elf::abi::{EM_AARCH64, ET_EXEC, PF_W, PF_X, PT_INTERP, PT_LOAD};
use elf::endian::LittleEndian;
use elf::file::{FileHeader, parse_ident};
use elf::segment::SegmentTable;
use libc::{PROT_EXEC, PROT_READ, PROT_WRITE};
use secmpi_proto::launch::Launch;

use super::memory::{END, Memory, whole_pages};
use crate::files::{Content, Outcome};
use crate::hardware::Context;
use crate::pool::PAGE;

pub(super) const STACK: u64 = 8 << 20;
const HEADER: usize = 64;
const SEGMENT: usize = 56;
const STEP: usize = 1 << 20;

/// Gives the first thread, and where the heap begins.
pub(super) fn load(memory: &mut Memory, file: &Content, launch: &Launch, capabilities: u64) -> Result<(Context, u64)> {
    let unfit = "it is not a static arm64 executable; link it with `secmpi cc --target kitten`";
    let header = header(&file.read(0, HEADER)).context(unfit)?;
    let table = file.read(header.e_phoff, usize::from(header.e_phnum) * SEGMENT);
    let all = Vec::from_iter(SegmentTable::new(LittleEndian, header.class, &table));
    let segments = Vec::from_iter(all.iter().filter(|segment| segment.p_type == PT_LOAD && segment.p_memsz > 0));
    let is_static = all.iter().all(|segment| segment.p_type != PT_INTERP);
    ensure!((header.e_machine, header.e_type) == (EM_AARCH64, ET_EXEC) && is_static && !segments.is_empty(), unfit);
    let is_whole =
        segments.iter().all(|one| one.p_offset.checked_add(one.p_filesz).is_some_and(|end| end <= file.size));
    ensure!(is_whole, "it is cut short");

    let mut fill = || -> Outcome<_> {
        let mut heap = 0;
        for segment in &segments {
            let range = whole_pages(segment.p_vaddr, segment.p_memsz)?;
            memory.map(range.clone(), 0).and_then(|()| memory.protect(range.clone(), PROT_WRITE))?;
            for done in (0..segment.p_filesz).step_by(STEP) {
                let data = file.read(segment.p_offset + done, (segment.p_filesz - done).min(STEP as u64) as usize);
                memory.write(segment.p_vaddr + done, &data)?;
            }
            let has = |flag, protection| if segment.p_flags & flag == 0 { 0 } else { protection };
            memory.protect(range.clone(), PROT_READ | has(PF_W, PROT_WRITE) | has(PF_X, PROT_EXEC))?;
            heap = heap.max(range.end);
        }
        let headers = segments[0].p_vaddr.wrapping_sub(segments[0].p_offset).wrapping_add(header.e_phoff);
        let facts = [
            (libc::AT_PHDR, headers),
            (libc::AT_PHENT, SEGMENT as u64),
            (libc::AT_PHNUM, header.e_phnum.into()),
            (libc::AT_PAGESZ, PAGE as u64),
            (libc::AT_HWCAP, capabilities),
            (libc::AT_CLKTCK, 100),
        ];
        let (sp, table) = (first_stack(memory, launch, &facts)?, memory.top_table());
        Ok((Context { sp, pc: header.e_entry, table, ..Context::default() }, heap))
    };
    fill().map_err(|_| anyhow!("it does not fit in the VM's memory; raise the VM's memory_mib, or --memory"))
}

fn header(bytes: &[u8]) -> Option<FileHeader<LittleEndian>> {
    let (ident, tail) = bytes.split_at_checked(elf::abi::EI_NIDENT)?;
    FileHeader::parse_tail(parse_ident(ident).ok()?, tail).ok()
}

fn first_stack(memory: &mut Memory, launch: &Launch, facts: &[(u64, u64)]) -> Outcome<u64> {
    memory.map(END - STACK..END, 0).and_then(|()| memory.protect(END - STACK..END, PROT_READ | PROT_WRITE))?;
    let mut top = END;
    let mut push = |parts: &[&[u8]]| {
        let bytes = [&parts.concat()[..], b"\0"].concat();
        top -= bytes.len() as u64;
        memory.write(top, &bytes).map(|()| top)
    };
    let mut words = vec![launch.arguments.len() as u64];
    for argument in &launch.arguments {
        words.push(push(&[argument.as_bytes()])?);
    }
    words.push(0);
    for (name, value) in &launch.environment {
        words.push(push(&[name.as_bytes(), b"=", value.as_bytes()])?);
    }
    words.extend([0, libc::AT_RANDOM, push(&[&secmpi_wire::random::<16>()])?]);
    words.extend(facts.iter().flat_map(|&(name, value)| [name, value]).chain([libc::AT_NULL, 0]));
    let sp = (top - 8 * words.len() as u64) & !15;
    memory.write_words(sp, &words).map(|()| sp)
}
