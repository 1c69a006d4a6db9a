//! PE32+ files, as far as a unified kernel image needs them (Microsoft's "PE Format" and "Authenticode PE" documents).

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest;

// Offsets from the PE signature.
const SECTION_COUNT: usize = 6;
const SYMBOL_TABLE: usize = 12;
const OPTIONAL_HEADER_SIZE: usize = 20;
const OPTIONAL_HEADER: usize = 24;
const FILE_ALIGNMENT: usize = OPTIONAL_HEADER + 36;
const IMAGE_SIZE: usize = OPTIONAL_HEADER + 56;
const HEADERS_SIZE: usize = OPTIONAL_HEADER + 60;
const CHECKSUM: usize = OPTIONAL_HEADER + 64;
const CERTIFICATE_ENTRY: usize = OPTIONAL_HEADER + 144;

const SECTION_HEADER_SIZE: usize = 40;
const READ_ONLY_DATA: usize = 0x4000_0040;
const PAGE: usize = 4096;

pub(crate) struct Pe<'a> {
    file: &'a [u8],
    signature: usize,
    sections: Vec<Section<'a>>,
}

struct Section<'a> {
    name: &'a [u8],
    size: usize,
    /// With its padding.
    in_file: Range<usize>,
}

fn slice(file: &[u8], range: Range<usize>) -> Result<&[u8]> {
    file.get(range).context("the EFI program is truncated")
}

fn number(file: &[u8], offset: usize, width: usize) -> Result<usize> {
    Ok(slice(file, offset..offset + width)?.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

fn put(file: &mut [u8], offset: usize, value: usize) -> Result<()> {
    let value = u32::try_from(value).context("an EFI program cannot exceed 4 GiB")?;
    file[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
    Ok(())
}

impl<'a> Pe<'a> {
    pub(crate) fn parse(file: &'a [u8]) -> Result<Self> {
        let signature = number(file, 0x3c, 4)?;
        ensure!(
            slice(file, signature..signature + 4)? == b"PE\0\0"
                && number(file, signature + OPTIONAL_HEADER, 2)? == 0x20b,
            "not a 64-bit EFI program"
        );
        let mut pe = Self { file, signature, sections: Vec::new() };
        for index in 0..number(file, signature + SECTION_COUNT, 2)? {
            let header = slice(file, pe.section_header(index)?..pe.section_header(index + 1)?)?;
            let start = number(header, 20, 4)?;
            pe.sections.push(Section {
                name: header[..8].split(|&byte| byte == 0).next().unwrap_or_default(),
                size: number(header, 8, 4)?,
                in_file: start..start + number(header, 16, 4)?,
            });
        }
        Ok(pe)
    }

    fn field(&self, offset: usize) -> Result<usize> {
        number(self.file, self.signature + offset, 4)
    }

    fn section_header(&self, index: usize) -> Result<usize> {
        let optional = number(self.file, self.signature + OPTIONAL_HEADER_SIZE, 2)?;
        Ok(self.signature + OPTIONAL_HEADER + optional + index * SECTION_HEADER_SIZE)
    }

    pub(crate) fn section(&self, name: &str) -> Result<&'a [u8]> {
        let section = self.sections.iter().find(|section| section.name == name.as_bytes());
        let section = section.with_context(|| format!("the EFI program has no {name} section"))?;
        slice(self.file, section.in_file.start..section.in_file.start + section.size)
    }

    /// A copy with more sections, without the symbols and signatures that followed the old ones.
    pub(crate) fn with_sections(&self, added: &[(&str, &[u8])]) -> Result<Vec<u8>> {
        let count = self.sections.len() + added.len();
        ensure!(self.section_header(count)? <= self.field(HEADERS_SIZE)?, "the EFI stub has no room for sections");
        let end = self.sections.iter().map(|section| section.in_file.end).max().context("the EFI stub is empty")?;
        let alignment = self.field(FILE_ALIGNMENT)?.max(1);
        let mut file = slice(self.file, 0..end)?.to_vec();
        let mut address = self.field(IMAGE_SIZE)?.next_multiple_of(PAGE);
        for (index, (name, content)) in added.iter().enumerate() {
            let header = self.section_header(self.sections.len() + index)?;
            let start = file.len().next_multiple_of(alignment);
            let padded = content.len().next_multiple_of(alignment);
            file.resize(start + padded, 0);
            file[start..start + content.len()].copy_from_slice(content);
            file[header..header + SECTION_HEADER_SIZE].fill(0);
            file[header..header + name.len()].copy_from_slice(name.as_bytes());
            for (offset, value) in [(8, content.len()), (12, address), (16, padded), (20, start), (36, READ_ONLY_DATA)]
            {
                put(&mut file, header + offset, value)?;
            }
            address = (address + padded).next_multiple_of(PAGE);
        }
        file[self.signature + SECTION_COUNT..][..2].copy_from_slice(&u16::try_from(count)?.to_le_bytes());
        put(&mut file, self.signature + IMAGE_SIZE, address)?;
        for offset in [SYMBOL_TABLE, SYMBOL_TABLE + 4, CHECKSUM, CERTIFICATE_ENTRY, CERTIFICATE_ENTRY + 4] {
            put(&mut file, self.signature + offset, 0)?;
        }
        Ok(file)
    }

    /// What firmware measures when it loads the program: all but the checksum and the signatures.
    pub(crate) fn authenticode(&self, algorithm: &'static digest::Algorithm) -> Result<digest::Digest> {
        let (checksum, entry) = (self.signature + CHECKSUM, self.signature + CERTIFICATE_ENTRY);
        let headers = self.field(HEADERS_SIZE)?;
        let mut bodies: Vec<_> = self.sections.iter().map(|section| section.in_file.clone()).collect();
        bodies.sort_by_key(|body| body.start);
        let covered = headers + bodies.iter().map(Range::len).sum::<usize>();
        let unsigned_end = self.file.len().saturating_sub(self.field(CERTIFICATE_ENTRY + 4)?);

        let mut hash = digest::Context::new(algorithm);
        let header_parts = [0..checksum, checksum + 4..entry, entry + 8..headers];
        for part in header_parts.into_iter().chain(bodies).chain(Some(covered..unsigned_end)) {
            if !part.is_empty() {
                hash.update(slice(self.file, part)?);
            }
        }
        Ok(hash.finish())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIGNATURE: usize = 0x80;

    /// Headers and one section of 512 bytes.
    fn stub() -> Vec<u8> {
        let mut file = vec![0; 0x600];
        file[SIGNATURE..][..2].copy_from_slice(b"PE");
        let header = OPTIONAL_HEADER + 240;
        put(&mut file, 0x3c, SIGNATURE).unwrap();
        for (offset, value) in [
            (SECTION_COUNT, 1),
            (OPTIONAL_HEADER_SIZE, 240),
            (OPTIONAL_HEADER, 0x20b),
            (FILE_ALIGNMENT, 0x200),
            (IMAGE_SIZE, 0x1200),
            (HEADERS_SIZE, 0x400),
            (header + 16, 0x200),
            (header + 20, 0x400),
        ] {
            put(&mut file, SIGNATURE + offset, value).unwrap();
        }
        file
    }

    fn hash(file: &[u8]) -> Vec<u8> {
        Pe::parse(file).unwrap().authenticode(&digest::SHA256).unwrap().as_ref().into()
    }

    #[test]
    fn added_sections_read_back() {
        let file = Pe::parse(&stub()).unwrap().with_sections(&[(".cmdline", b"quiet"), (".linux", &[7; 513])]).unwrap();
        let pe = Pe::parse(&file).unwrap();
        assert_eq!(pe.section(".cmdline").unwrap(), b"quiet");
        assert_eq!(pe.section(".linux").unwrap(), [7; 513]);
        assert!(pe.section(".initrd").is_err());
    }

    #[test]
    fn a_signature_leaves_the_measurement_alone_and_content_does_not() {
        let mut file = stub();
        put(&mut file, SIGNATURE + CHECKSUM, 99).unwrap();
        put(&mut file, SIGNATURE + CERTIFICATE_ENTRY, 0x600).unwrap();
        put(&mut file, SIGNATURE + CERTIFICATE_ENTRY + 4, 16).unwrap();
        file.extend([1; 16]);
        assert_eq!(hash(&file), hash(&stub()));
        file[0x5ff] ^= 1;
        assert_ne!(hash(&file), hash(&stub()));
    }

    #[test]
    fn a_truncated_program_is_an_error() {
        let file = stub();
        for length in 0..file.len() {
            assert!(Pe::parse(&file[..length]).and_then(|pe| pe.authenticode(&digest::SHA256)).is_err(), "{length}");
        }
    }
}
