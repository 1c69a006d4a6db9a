//! A rank's address space, and its page tables: 39 bits, in three levels. A page is made when it is first used.

use std::collections::BTreeMap;
use std::ops::Range;

use libc::{EFAULT, ENOMEM, PROT_EXEC, PROT_READ, PROT_WRITE};
use rangemap::RangeMap;

use crate::files::{Outcome, require};
use crate::pool::{PAGE, Page, Pool, parts};

pub(super) const END: u64 = 1 << 39;
/// Where mappings go that may be anywhere.
const FREE: Range<u64> = 1 << 38..END - (1 << 30);
/// A fault makes all the pages of an aligned block of this size.
const BLOCK: u64 = 256 << 10;

// A descriptor's bits.
const TABLE_OR_PAGE: u64 = 0b11;
const FOR_PROGRAMS: u64 = 1 << 6;
const READ_ONLY: u64 = 1 << 7;
const SHAREABLE_AND_USED: u64 = 0b111 << 8;
const NOT_KERNELS_CODE: u64 = 1 << 53;
const NOT_CODE: u64 = 1 << 54;

pub(super) struct Memory {
    pool: &'static Pool,
    memory_type: u64,
    /// With the protection of each.
    regions: RangeMap<u64, i32>,
    pages: BTreeMap<u64, Page>,
    /// By the size and the number of the part that each maps.
    tables: BTreeMap<(u32, u64), Page>,
}

pub(super) fn whole_pages(start: u64, length: u64) -> Outcome<Range<u64>> {
    let end = start.checked_add(length).and_then(|end| end.checked_next_multiple_of(PAGE as u64));
    let range = start - start % PAGE as u64..end.filter(|&end| end <= END).ok_or(ENOMEM)?;
    require(!range.is_empty(), libc::EINVAL).map(|()| range)
}

impl Memory {
    pub fn new(pool: &'static Pool, memory_type: u64) -> Outcome<Self> {
        let tables = BTreeMap::from([((39, 0), pool.take().ok_or(ENOMEM)?)]);
        Ok(Self { pool, memory_type, regions: RangeMap::new(), pages: BTreeMap::new(), tables })
    }

    pub fn top_table(&self) -> u64 {
        self.tables[&(39, 0)].physical()
    }

    fn set_entry(&mut self, bits: u32, address: u64, entry: u64) -> Outcome<()> {
        if !self.tables.contains_key(&(bits, address >> bits)) {
            let table = self.pool.take().ok_or(ENOMEM)?;
            self.set_entry(bits + 9, address, table.physical() | TABLE_OR_PAGE)?;
            self.tables.insert((bits, address >> bits), table);
        }
        let table = self.tables.get_mut(&(bits, address >> bits)).expect("it was just made");
        table.bytes_mut().as_chunks_mut().0[(address >> (bits - 9)) as usize % 512] = entry.to_le_bytes();
        Ok(())
    }

    fn show(&mut self, address: u64, physical: u64, protection: i32) -> Outcome<()> {
        let unless = |wanted, bit| if protection & wanted == 0 { bit } else { 0 };
        let access = FOR_PROGRAMS | NOT_KERNELS_CODE | unless(PROT_WRITE, READ_ONLY) | unless(PROT_EXEC, NOT_CODE);
        let entry = physical | TABLE_OR_PAGE | self.memory_type << 2 | SHAREABLE_AND_USED | access;
        self.set_entry(21, address, if protection == 0 { 0 } else { entry })
    }

    pub fn find_room(&self, length: u64) -> Outcome<Range<u64>> {
        let length = whole_pages(0, length)?.end;
        let gap = self.regions.gaps(&FREE).find(|gap| gap.end - gap.start >= length).ok_or(ENOMEM)?;
        Ok(gap.start..gap.start + length)
    }

    pub fn is_free(&self, range: &Range<u64>) -> bool {
        !self.regions.overlaps(range)
    }

    /// Replaces what was there by zeros. As on Linux, only what can never fit is refused.
    pub fn map(&mut self, range: Range<u64>, protection: i32) -> Outcome<()> {
        require(protection == 0 || range.end - range.start <= self.pool.free_bytes(), ENOMEM)?;
        self.clear(range.clone())?;
        self.regions.insert(range, protection);
        Ok(())
    }

    /// Maps pages that another VM uses too. To the agent they are out of bounds, so that it never takes them for its own.
    pub fn map_shared(&mut self, physical: u64, pages: usize) -> Outcome<u64> {
        let range = self.find_room((pages * PAGE) as u64)?;
        self.regions.insert(range.clone(), 0);
        for offset in (0..range.end - range.start).step_by(PAGE) {
            self.show(range.start + offset, physical + offset, PROT_READ | PROT_WRITE)?;
        }
        Ok(range.start)
    }

    /// Its pages read as zeros again.
    pub fn clear(&mut self, range: Range<u64>) -> Outcome<()> {
        let dropped = Vec::from_iter(self.pages.extract_if(range, |_, _| true));
        dropped.iter().try_for_each(|(address, _)| self.show(*address, 0, 0))
    }

    pub fn unmap(&mut self, range: Range<u64>) -> Outcome<()> {
        self.regions.remove(range.clone());
        self.clear(range)
    }

    pub fn protect(&mut self, range: Range<u64>, protection: i32) -> Outcome<()> {
        require(self.regions.gaps(&range).next().is_none(), ENOMEM)?;
        self.regions.insert(range.clone(), protection);
        let present = Vec::from_iter(self.pages.range(range).map(|(&address, page)| (address, page.physical())));
        present.into_iter().try_for_each(|(address, physical)| self.show(address, physical, protection))
    }

    fn page(&mut self, address: u64, access: i32) -> Outcome<&mut Page> {
        let protection = *self.regions.get(&address).filter(|&&protection| protection & access != 0).ok_or(EFAULT)?;
        if !self.pages.contains_key(&address) {
            let page = self.pool.take().ok_or(ENOMEM)?;
            self.show(address, page.physical(), protection)?;
            self.pages.insert(address, page);
        }
        Ok(self.pages.get_mut(&address).expect("it was just made"))
    }

    /// Mends a fault, unless the rank had no right to that address, or there is no memory left.
    pub fn fault(&mut self, address: u64) -> Outcome<()> {
        let address = address - address % PAGE as u64;
        require(!self.pages.contains_key(&address), EFAULT)?;
        self.page(address, !0)?;
        let block = address - address % BLOCK;
        (block..block + BLOCK).step_by(PAGE).for_each(|near| _ = self.page(near, !0));
        Ok(())
    }

    pub fn read(&mut self, address: u64, length: usize) -> Outcome<Vec<u8>> {
        let mut data = Vec::with_capacity(length);
        for (page, within, _) in parts(address, length) {
            data.extend(&self.page(page, !0)?.bytes()[within]);
        }
        Ok(data)
    }

    pub fn write(&mut self, address: u64, data: &[u8]) -> Outcome<()> {
        for (page, within, part) in parts(address, data.len()) {
            self.page(page, PROT_WRITE)?.bytes_mut()[within].copy_from_slice(&data[part]);
        }
        Ok(())
    }

    pub fn read_words<const N: usize>(&mut self, address: u64) -> Outcome<[u64; N]> {
        let bytes = self.read(address, 8 * N)?;
        Ok(std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index])))
    }

    pub fn write_words(&mut self, address: u64, words: &[u64]) -> Outcome<()> {
        self.write(address, &Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())))
    }

    pub fn read_string(&mut self, address: u64) -> Outcome<Vec<u8>> {
        let mut text = Vec::new();
        for (page, within, _) in parts(address, libc::PATH_MAX as usize) {
            let part = &self.page(page, !0)?.bytes()[within];
            let end = part.iter().position(|&byte| byte == 0);
            text.extend(&part[..end.unwrap_or(part.len())]);
            if end.is_some() {
                return Ok(text);
            }
        }
        Err(libc::ENAMETOOLONG)
    }
}
