//! Writes and signs the format that `secmpi_boot::bundle` reads.

use secmpi_boot::bundle::{HEADER_SIZE, MAGIC, SEGMENT_SIZE, SIGNATURE_PURPOSE, VERSION};
use secmpi_wire::{PublicKey, SigningKey, sha256};

/// What a node boots.
pub struct SignedBundle {
    pub bytes: Vec<u8>,
    /// What the loader measures, and a policy names.
    pub digest: [u8; 32],
    pub(crate) owner: PublicKey,
}

pub(crate) struct Contents<'a> {
    pub entry: u64,
    pub argument: u64,
    pub segments: Vec<(u64, &'a [u8])>,
    pub handovers: Vec<u64>,
}

impl Contents<'_> {
    pub fn sign(&self, owner: &SigningKey) -> SignedBundle {
        let mut bytes = self.body();
        let digest = sha256(&bytes);
        bytes.extend(owner.sign(SIGNATURE_PURPOSE, &digest).0);
        SignedBundle { bytes, digest, owner: owner.public() }
    }

    fn body(&self) -> Vec<u8> {
        let tables_end = HEADER_SIZE + SEGMENT_SIZE * self.segments.len() + 8 * self.handovers.len();
        let (mut body, mut tables) = (vec![0; tables_end], Vec::new());
        let mut stored = Vec::<(&[u8], usize)>::new();
        for &(address, data) in &self.segments {
            // The VMs' common agent is stored once. Aligned data is quicker for the loader to copy.
            let offset = stored.iter().find(|(other, _)| *other == data).map(|found| found.1).unwrap_or_else(|| {
                body.resize(body.len().next_multiple_of(16), 0);
                body.extend(data);
                body.len() - data.len()
            });
            stored.push((data, offset));
            tables.extend(address.to_be_bytes());
            tables.extend([offset as u32, data.len() as u32].iter().flat_map(|field| field.to_be_bytes()));
        }
        tables.extend(self.handovers.iter().flat_map(|address| address.to_be_bytes()));
        let head: [&[u8]; _] = [
            &MAGIC,
            &VERSION.to_be_bytes(),
            &(body.len() as u32).to_be_bytes(),
            &self.entry.to_be_bytes(),
            &self.argument.to_be_bytes(),
            &(self.segments.len() as u16).to_be_bytes(),
            &(self.handovers.len() as u16).to_be_bytes(),
            &tables,
        ];
        body[..tables_end].copy_from_slice(&head.concat());
        body
    }
}
