//! The doctor's findings, printed as they are made.

use std::io::Write;

use serde::Serialize;

/// Open MPI's complaints run to pages, and begin with what matters.
const MAX_LINES: usize = 12;

#[derive(Default)]
pub(super) struct Report {
    /// The findings are only kept, for a command that words its own message.
    pub is_quiet: bool,
    pub findings: Vec<Finding>,
}

#[derive(Serialize)]
pub(super) struct Finding {
    pub check: String,
    pub verdict: Verdict,
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Verdict {
    Ok,
    Warn,
    Fail,
}

impl Report {
    pub fn pass(&mut self, check: &str, finding: &str) {
        self.add(Verdict::Ok, check, finding, None);
    }

    /// Jobs run, though not with everything.
    pub fn warn(&mut self, check: &str, finding: &str) {
        self.add(Verdict::Warn, check, finding, None);
    }

    pub fn fail(&mut self, check: &str, finding: &str, fix: &str) {
        self.add(Verdict::Fail, check, finding, Some(fix));
    }

    pub fn first_failure(&self) -> Option<&Finding> {
        self.findings.iter().find(|finding| finding.verdict == Verdict::Fail)
    }

    pub fn has_failed(&self) -> bool {
        self.first_failure().is_some()
    }

    fn add(&mut self, verdict: Verdict, check: &str, text: &str, fix: Option<&str>) {
        self.findings.push(Finding { check: check.into(), verdict, text: text.into(), fix: fix.map(String::from) });
        if self.is_quiet {
            return;
        }
        let label = match verdict {
            Verdict::Ok => "ok",
            Verdict::Warn => "warn",
            Verdict::Fail => "FAIL",
        };
        show(label, check, text);
        if let Some(fix) = fix {
            show("", "fix:", fix);
        }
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
