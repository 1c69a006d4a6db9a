//! What `secmpi volume ls` and `snapshots` print.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use secmpi_store::history::Snapshot;
use secmpi_store::{Entry, Kind, Timestamp};

/// In quotes and with escapes, if it could otherwise be misread or would control a terminal.
fn text(bytes: &[u8]) -> String {
    let quoted = format!("{:?}", OsStr::from_bytes(bytes));
    let plain = str::from_utf8(bytes).ok().filter(|plain| quoted[1..quoted.len() - 1] == **plain);
    plain.map_or(quoted.clone(), str::to_owned)
}

pub(super) fn entry(entry: &Entry) -> String {
    let (kind, after) = match &entry.kind {
        Kind::File(_) => ('-', String::new()),
        Kind::Directory(_) => ('d', "/".into()),
        Kind::Symlink(target) => ('l', format!(" -> {}", text(target))),
        Kind::Fifo => ('p', String::new()),
        Kind::Socket => ('s', String::new()),
    };
    let bits = "rwxrwxrwx".chars().zip((0..9).rev());
    let mode: String = bits.map(|(letter, bit)| if entry.mode >> bit & 1 == 1 { letter } else { '-' }).collect();
    let time = Timestamp::try_from(entry.modified).unwrap_or_default();
    format!("{kind}{mode} {:>13} {time:.0} {}{after}", entry.size(), text(&entry.name))
}

pub(super) fn snapshot(snapshot: &Snapshot) -> String {
    let Snapshot { id, number, time, .. } = snapshot;
    let remark = match (snapshot.is_aside, snapshot.is_commit) {
        (true, _) => " (set aside)",
        (false, true) => " (fsync)",
        (false, false) => "",
    };
    let directory = snapshot.directory.as_ref().map(|path| format!(" in {}", text(path.as_os_str().as_bytes())));
    let directory = directory.unwrap_or_default();
    format!("{id:.8}  {number:>5}  {time:.0}  {}{directory}{remark}", text(snapshot.name.as_bytes()))
}
