//! Pieces of messages for the user.

use std::path::Path;

pub(crate) fn cannot(verb: &str, path: &Path) -> String {
    format!("cannot {verb} {}", path.display())
}

/// The first of `lines`, and how many more there are.
pub(crate) fn shortened(mut lines: Vec<String>) -> Vec<String> {
    const MOST: usize = 20;
    if lines.len() > MOST {
        let more = lines.split_off(MOST - 1).len();
        lines.push(format!("and {more} more"));
    }
    lines
}
