//! Hostfiles: their encodings, line ends and comments.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::entry::{Entry, Flaw};
use super::error::Error;
use super::host::Host;
use super::list::Hosts;
use crate::console::size;

const MAX_BYTES: u64 = 64 << 20;

pub(crate) fn from_file(path: &Path) -> Result<Vec<Host>, Error> {
    Some(from_site(path)?).filter(|hosts| !hosts.is_empty()).ok_or_else(|| Error::Empty(path.into()))
}

/// A site's default hostfile often holds only comments.
pub(crate) fn from_site(path: &Path) -> Result<Vec<Host>, Error> {
    let bytes = read(path).map_err(|cause| Error::Read { path: path.into(), cause })?;
    parse(&bytes).map_err(|(line, flaw)| Error::Line { path: path.into(), line, flaw })
}

/// Another file that names hosts, in any of a hostfile's encodings and line ends.
pub(crate) fn read_text(path: &Path) -> io::Result<String> {
    Ok(lines(&read(path)?))
}

fn lines(bytes: &[u8]) -> String {
    // Joined files have byte order marks in the middle. Malformed bytes do no harm in a comment, and are refused in a name.
    secmpi_config::decode(bytes).0.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n")
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other(format!("it is larger than {}", size(MAX_BYTES))));
    }
    Ok(bytes)
}

/// An error comes with the number of its line.
fn parse(bytes: &[u8]) -> Result<Vec<Host>, (usize, Flaw)> {
    let mut hosts = Hosts::default();
    let mut open_comment = None;
    for (number, line) in (1..).zip(lines(bytes).lines()) {
        let entry = Entry::from_line(&without_comments(line, number, &mut open_comment));
        entry.and_then(|entry| entry.map_or(Ok(()), |entry| hosts.add(entry))).map_err(|flaw| (number, flaw))?;
    }
    open_comment.map_or(Ok(hosts.list), |number| Err((number, Flaw::OpenComment)))
}

/// Open MPI knows `#`, `//` and `/* */`. `open` holds the line on which a comment began that has not ended yet.
fn without_comments(mut line: &str, number: usize, open: &mut Option<usize>) -> String {
    let mut kept = String::new();
    while let Some(letter) = line.chars().next() {
        let mut length = letter.len_utf8();
        match open {
            Some(_) if line.starts_with("*/") => (*open, length) = (None, 2),
            Some(_) => {}
            None if line.starts_with('#') || line.starts_with("//") => break,
            None if line.starts_with("/*") => {
                (*open, length) = (Some(number), 2);
                kept.push(' ');
            }
            None => kept.push(letter),
        }
        line = &line[length..];
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::super::hostfile_line;
    use super::*;

    fn read_as(bytes: impl AsRef<[u8]>) -> String {
        parse(bytes.as_ref()).unwrap().iter().map(hostfile_line).collect()
    }

    #[test]
    fn every_dialect_is_read() {
        for (written, meant) in [
            (
                "a slots=4 max_slots=8\nb cpu=2\nc max-slots=3\nd",
                "a slots=4 max_slots=8\nb slots=2\nc slots=3 max_slots=3\nd\n",
            ),
            ("a:4\nb\na:2\nB\nb", "a slots=6\nb slots=3\n"),
            ("\ta\tslots = 4 # four\n// b\n/* c\nd */ e /**/ Slots= 2", "a slots=4\ne slots=2\n"),
            ("ada@a:2\nb user=bo\nada@example.org@c", "ada@a slots=2\nbo@b\nada@example.org@c\n"),
            ("fd00::1:4\n[fd00::2]:4\nfd00:0::2\nal@[::1] slots=2", "fd00::1:4\nfd00::2 slots=5\nal@::1 slots=2\n"),
            ("fe80::1%eth0 slots=2\n10.0.0.1:3", "fe80::1%eth0 slots=2\n10.0.0.1 slots=3\n"),
            ("n1.east.example\nn1.west.example\nn1", "n1.east.example\nn1.west.example\nn1\n"),
        ] {
            assert_eq!(read_as(written), meant);
        }
    }

    #[test]
    fn encodings_and_line_ends_make_no_difference() {
        let windows = "\u{feff}a slots=2\r\nb\r\n";
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in
            [windows.as_bytes(), &utf16, b"a slots=2\rb", b"a slots=2 # caf\xe9\nb", "a\u{a0}slots=2\nb".as_bytes()]
        {
            assert_eq!(read_as(bytes), "a slots=2\nb\n");
        }
    }

    #[test]
    fn an_ambiguous_line_is_refused_with_its_number_and_cause() {
        for (line, cause) in [
            ("b 4", "write slots=4"),
            ("b c", "one host"),
            ("b,c", "several hosts"),
            ("b[1-4]", "several hosts"),
            ("b:2 slots=4", "twice"),
            ("b slots=0", "from 1 to"),
            ("b slots=", "from 1 to"),
            ("b slots=99999999999", "from 1 to"),
            ("b slots=4 max_slots=2", "more than max_slots"),
            ("b slot=4", "unknown setting"),
            ("b port=22", "--rsh"),
            ("a slots=2", "named before"),
            ("bo@a", "another user"),
            ("slots=4", "not a host name"),
            ("-oProxyCommand", "not a host name"),
            ("/* b", "never closed"),
        ] {
            let (number, flaw) = parse(format!("# hosts\r\na\r\n{line}\r\n").as_bytes()).unwrap_err();
            assert!(number == 3 && flaw.to_string().contains(cause), "{line}: {number}: {flaw}");
        }
    }
}
