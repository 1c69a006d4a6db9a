//! The names in a cluster's state directory. Each node has a directory there, in which its QEMU runs.

use std::path::Path;

use secmpi_glue::log_end;

pub(crate) const SPEC: &str = "spec.json";
pub(crate) const SUPERVISOR_LOG: &str = "supervisor.log";

// As in the image directory.
pub(crate) const FIRMWARE: &str = "firmware.fd";
pub(crate) const HASHES: &str = "hashes";
pub(crate) const DISK: &str = "disk.img";
pub(crate) const KERNEL: &str = "vmlinuz";
pub(crate) const INITRD: &str = "initrd";
pub(crate) const CMDLINE: &str = "cmdline";

// In a node's directory.
pub(crate) const CONSOLE_LOG: &str = "console.log";
pub(crate) const QEMU_LOG: &str = "qemu.log";
pub(crate) const SNAPSHOT: &str = "snapshot";

/// The last lines of a log, safe to print: a guest must not control the user's terminal.
pub(crate) fn tail(path: &Path) -> Vec<String> {
    last_lines(&log_end(path))
}

/// The same, without a line that is still being written.
pub(crate) fn finished_tail(path: &Path) -> Vec<String> {
    let log = log_end(path);
    let end = log.iter().rposition(|&byte| byte == b'\n').unwrap_or(0);
    last_lines(&log[..end])
}

fn last_lines(log: &[u8]) -> Vec<String> {
    const LINES: usize = 15;
    let mut lines: Vec<_> =
        log.rsplit(|&byte| byte == b'\n').map(printable).filter(|l| !l.is_empty()).take(LINES).collect();
    lines.reverse();
    lines
}

fn printable(line: &[u8]) -> String {
    const WIDTH: usize = 400;
    let mut text = String::new();
    let mut bytes = line.iter();
    while let Some(&byte) = bytes.next() {
        match byte {
            // An escape sequence ends at its first letter.
            0x1b => drop(bytes.find(|byte| byte.is_ascii_alphabetic())),
            b' '..=b'~' if text.len() < WIDTH => text.push(byte.into()),
            _ => {}
        }
    }
    text.trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_line_that_is_still_being_written_is_left_out() {
        let log = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&log, "booting\r\nverification fai").unwrap();
        assert_eq!(super::finished_tail(log.path()), ["booting"]);
        std::fs::write(&log, "booting\r\nverification failed\r\n").unwrap();
        assert_eq!(super::finished_tail(log.path()), ["booting", "verification failed"]);
    }

    #[test]
    fn control_codes_do_not_reach_the_terminal() {
        assert_eq!(super::printable(b"\x1b[2J\x1b[01;01Hboot\x07 failed\x9b\r"), "boot failed");
    }
}
