//! Reads that take several calls: of a file through its windows or with its neighbours, and of a directory page by page.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};

use fuser::{INodeNo, ReplyDirectory};

use super::ahead::Read;
use super::link::{Link, locked};
use super::replies::{expect_reply, file_type};
use crate::messages::{Handle, Ino, Kind, Name, Reply, Request, SMALL_FILE, Time};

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

/// The version of a file, if it is small and this node has a lease on it.
pub(super) fn version_if_small(link: &Link, ino: Ino) -> Option<Time> {
    link.cache.attributes(ino).filter(|file| file.size <= SMALL_FILE).map(|file| file.changed)
}

/// Serves a read from the small files that were read ahead, or gives it back.
fn read_from_small_files(link: &mut Link, ino: Ino, read: Read) -> Option<Read> {
    let data = version_if_small(link, ino).and_then(|version| link.small_files.get(ino, version));
    let Some(data) = data else { return Some(read) };
    let rest = data.get(read.offset as usize..).unwrap_or_default();
    read.reply.data(&rest[..rest.len().min(read.size as usize)]);
    None
}

/// Reads a small file for `thread`. If that needs the server, its neighbours come along.
pub(super) fn read_small_file(link: &mut Link, ino: Ino, read: Read, thread: u32) {
    let Some(read) = read_from_small_files(link, ino, read) else { return };
    let count = link.small_files.begin_batch();
    let is_wanted =
        |&(ino, version): &(Ino, Time)| !link.small_files.has(ino, version) && !link.has_had_open(ino, version);
    let neighbours = link.cache.small_neighbours(ino).filter(is_wanted).take(count).map(|(ino, _)| ino);
    let inos = [ino].into_iter().chain(neighbours).collect();

    link.call_for(thread, Request::ReadSmallFiles(inos), move |link, answer| {
        let reply = read.reply;
        expect_reply!(answer, reply, Reply::SmallFiles(files) => {
            for (ino, version, data) in files {
                link.small_files.add(ino, version, data.into_vec());
            }
            // If the file has changed or is damaged, an ordinary read gets its bytes or its error.
            if let Some(read) = read_from_small_files(link, ino, Read { reply, ..read }) {
                let call = read_from_server(link, ino, read, false);
                link.set_caller(call, thread);
            }
        })
    });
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

fn dot_entries(ino: Ino, parent: Ino) -> [(Name, Ino, Kind); 2] {
    [(".", ino), ("..", parent)].map(|(name, ino)| (Name::from(name), ino, Kind::Directory))
}

/// Fills an empty listing, and shows it from `offset` on.
pub(super) fn list(link: &mut Link, ino: Ino, listing: Listing, offset: u64, thread: u32, reply: ReplyDirectory) {
    if let Some((parent, entries)) = link.cache.whole_directory(ino) {
        locked(&listing).extend(dot_entries(ino, parent).into_iter().chain(entries));
        return show(&listing, offset, reply);
    }
    let call = list_rest(link, ino, Name::new(), listing, offset, reply);
    link.set_caller(call, thread);
}

fn list_rest(link: &mut Link, ino: Ino, after: Name, listing: Listing, offset: u64, reply: ReplyDirectory) -> u64 {
    link.call(Request::List(ino, after), move |link, answer| {
        expect_reply!(answer, reply, Reply::Entries { listing: page, is_last } => {
            if page.is_whole {
                link.cache.learn_listing(&page);
            }
            let mut all = locked(&listing);
            if all.is_empty() {
                all.extend(dot_entries(ino, page.parent));
            }
            let last = page.entries.last().filter(|_| !is_last).map(|entry| entry.name.clone());
            all.extend(page.entries.into_iter().map(|entry| (entry.name, entry.ino, entry.kind)));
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
