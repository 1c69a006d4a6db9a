//! Small writes to a stored chunk, kept apart from it.
//!
//! A changed chunk is stored anew, whole. If each small write made a whole chunk dirty, scattered writes would fill the
//! memory at once, and each would cost the store a chunk. Patches are small, so they can wait for the next snapshot.

/// More would make reading slow.
const MAX_PATCHES: usize = 64;
/// What keeping a patch costs beyond its bytes.
const OVERHEAD: usize = 64;

/// Each with its offset in the chunk, oldest first.
#[derive(Clone, Default)]
pub(super) struct Patches(Vec<(usize, Vec<u8>)>);

impl Patches {
    pub fn cost(&self) -> usize {
        self.0.iter().map(|(_, bytes)| bytes.len() + OVERHEAD).sum()
    }

    /// Whether they would still be much smaller than their chunk with `length` bytes more.
    pub fn have_room_for(&self, length: usize, chunk_length: usize) -> bool {
        self.0.len() < MAX_PATCHES && self.cost() + length <= chunk_length / 4
    }

    pub fn add(&mut self, offset: usize, bytes: &[u8]) {
        let is_covered = |start: usize, length: usize| offset <= start && start + length <= offset + bytes.len();
        self.0.retain(|(start, old)| !is_covered(*start, old.len()));
        self.0.push((offset, bytes.to_vec()));
    }

    /// Lays them over `part`, which holds the chunk's bytes from `offset` on.
    pub fn apply(&self, offset: usize, part: &mut [u8]) {
        for (start, bytes) in &self.0 {
            let from = offset.max(*start);
            let to = (offset + part.len()).min(start + bytes.len());
            if from < to {
                part[from - offset..to - offset].copy_from_slice(&bytes[from - start..to - start]);
            }
        }
    }
}
