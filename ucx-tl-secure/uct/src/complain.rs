//! Messages for the user.

use std::io::Write;

/// Tells the user why sectcp cannot go on. UCX's own log may be silenced, and would lose the cause.
pub(crate) fn complain(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("sectcp: {message}\n").as_bytes());
}
