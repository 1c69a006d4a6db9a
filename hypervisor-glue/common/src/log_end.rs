//! The end of a log that a guest or an emulator writes, and that may therefore have any size.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

const MAX_BYTES: u64 = 4 << 20;

/// The last 4 MiB of a log. One that cannot be read, as before its writer has started, counts as empty.
pub fn log_end(path: &Path) -> Vec<u8> {
    read_end(path).unwrap_or_default()
}

fn read_end(path: &Path) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let start = file.metadata()?.len().saturating_sub(MAX_BYTES);
    file.seek(SeekFrom::Start(start))?;
    let mut end = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut end)?;
    Ok(end)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn only_the_end_of_a_huge_log_is_read() {
        let log = tempfile::NamedTempFile::new().unwrap();
        log.as_file().write_all_at(b"first words", 0).unwrap();
        assert_eq!(log_end(log.path()), b"first words");
        log.as_file().write_all_at(b"last words", 64 << 30).unwrap();
        let end = log_end(log.path());
        assert_eq!(end.len(), 4 << 20);
        assert!(end.ends_with(b"last words"));
    }
}
