//! The name of a peer within one link.

/// One other interface. IDs count up from zero and are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerId(pub(crate) usize);

impl PeerId {
    pub fn index(self) -> usize {
        self.0
    }
}
