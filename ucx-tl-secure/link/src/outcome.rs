//! What comes of starting an operation.

/// Why an operation did not start. Nothing of it was sent or kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Try again after [`crate::Handler::writable`].
    Busy,
    /// [`crate::Handler::failed`] has been called for the peer, or is about to be.
    Down,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Started {
    /// Complete, and no ticket was taken.
    Done,
    /// The operation's memory is in use until its ticket comes back.
    Pending,
}
