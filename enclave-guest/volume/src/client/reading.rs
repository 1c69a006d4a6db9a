//! Reads that take several calls: of a file through its windows, and of a directory page by page.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};

use fuser::{INodeNo, ReplyDirectory};

use super::ahead::Read;
use super::link::{Link, locked};
use super::replies::{expect_reply, file_type};
use crate::messages::{Handle, Ino, Kind, Name, Reply, Request};

pub(super) type Listing = Arc<Mutex<Vec<(Name, Ino, Kind)>>>;

pub(super) fn read_from_server(
    link: &mut Link,
    ino: Ino,
    Read { offset, size, reply }: Read,
    may_be_mapped: bool,
) -> u64 {
    link.call(
        Request::Read { ino, offset, size, may_be_mapped },
        |_, answer| expect_reply!(answer, reply, Reply::Data(data) => reply.data(&data)),
    )
}

/// Serves a handle's reads from its windows, after one has perhaps `arrived`.
pub(super) fn read_from_windows(link: &mut Link, ino: Ino, handle: Handle, arrived: Option<(u64, Option<Vec<u8>>)>) {
    let ahead = link.handles.get_mut(&handle).and_then(|opened| opened.ahead.as_mut());
    let Some((ahead, file)) = ahead.zip(link.files.get(&ino)) else { return };
    if let Some((index, data)) = arrived {
        ahead.arrived(index, data.map(|data| (file.version, data)));
    }
    ahead.serve(file.version).into_iter().for_each(|read| _ = read_from_server(link, ino, read, false));
}

pub(super) fn list_rest(
    link: &mut Link,
    ino: Ino,
    after: Name,
    listing: Listing,
    offset: u64,
    reply: ReplyDirectory,
) -> u64 {
    link.call(Request::List(ino, after), move |link, answer| {
        expect_reply!(answer, reply, Reply::Entries { parent, entries, is_last } => {
            let mut all = locked(&listing);
            if all.is_empty() {
                all.extend([(".", ino), ("..", parent)].map(|(name, ino)| (Name::from(name), ino, Kind::Directory)));
            }
            let last = entries.last().filter(|_| !is_last).map(|entry| entry.0.clone());
            all.extend(entries);
            drop(all);
            match last {
                Some(last) => _ = list_rest(link, ino, last, listing, offset, reply),
                None => show(&listing, offset, reply),
            }
        })
    })
}

pub(super) fn show(listing: &Listing, offset: u64, mut reply: ReplyDirectory) {
    for (index, (name, ino, kind)) in locked(listing).iter().enumerate().skip(offset as usize) {
        if reply.add(INodeNo(*ino), index as u64 + 1, file_type(*kind), OsStr::from_bytes(name)) {
            break;
        }
    }
    reply.ok();
}
