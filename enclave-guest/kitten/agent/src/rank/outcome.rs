//! How a system call ends, and how a rank does.

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum End {
    Exit(u8),
    /// With what the user is told: "has crashed", for one.
    Signal(i32, String),
}

/// Why a system call gives no result.
pub(super) enum CallError {
    Errno(i32),
    /// It is made again later.
    Blocked,
    ThreadEnded,
    Ended(End),
}

pub(super) type CallResult = Result<u64, CallError>;

impl From<i32> for CallError {
    fn from(errno: i32) -> Self {
        Self::Errno(errno)
    }
}
