//! The doctor's findings, printed as they are made.

use std::io::Write;

/// Open MPI's complaints run to pages, and begin with what matters.
const MAX_LINES: usize = 12;

#[derive(Default)]
pub(super) struct Report {
    pub has_failed: bool,
}

impl Report {
    pub fn pass(&mut self, check: &str, finding: &str) {
        show("ok", check, finding);
    }

    /// Jobs run, though not with everything.
    pub fn warn(&mut self, check: &str, finding: &str) {
        show("warn", check, finding);
    }

    pub fn fail(&mut self, check: &str, finding: &str, fix: &str) {
        self.has_failed = true;
        show("FAIL", check, finding);
        show("", "fix:", fix);
    }
}

/// The text may come from a node, so control characters are made harmless.
fn show(verdict: &str, check: &str, text: &str) {
    let mut head = format!("{verdict:<5}{check:<14}");
    for line in text.lines().filter(|line| line.contains(char::is_alphanumeric)).take(MAX_LINES) {
        let _ = writeln!(std::io::stdout(), "{head}{}", line.replace(char::is_control, " "));
        head = " ".repeat(head.len());
    }
}
