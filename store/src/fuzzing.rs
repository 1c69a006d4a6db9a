//! The way in for the fuzz targets `store`, `s3` and `volume`.

use std::collections::HashSet;
use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use bytes::Bytes;

use crate::entry::{self, Kind, Tree};
use crate::history::History;
use crate::id::Id;
use crate::key::Key;
use crate::lock::{self, Holder};
use crate::objects::{Class, Name, Objects, s3_reply};
use crate::pack::{Blob, BlobType, Listing};
use crate::prune::Prune;
use crate::repository::Repository;
use crate::store::{Store, Writer};
use crate::{index, upkeep};

/// A repository in memory that has no snapshot yet.
pub fn empty_repository() -> Repository {
    let key = Key::from_bytes([7; 64]);
    let objects = Objects::in_memory();
    objects.write(Name::CONFIG, key.seal(b"{}").into()).expect("memory takes any file");
    Repository::unchecked(objects, &key)
}

/// Tries `bytes` as a page of a list, and as the body of an error.
pub fn s3(bytes: &[u8]) {
    if let Ok(page) = s3_reply::parse_page(bytes) {
        assert_ne!(page.next_token.as_deref(), Some(""), "an empty token would ask for the first page again");
    }
    for status in [301, 400, 404, 507] {
        let reply = ureq::http::Response::builder().status(status).body(bytes.to_vec()).expect("a valid status");
        let message = s3_reply::body(reply).expect_err("the status is that of an error").to_string();
        let is_plain = message.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic());
        assert!(is_plain && message.len() < 300, "the server wrote this message: {message:?}");
    }
}

/// Makes a store with one file for each line of `input`, and then uses it as the commands do.
///
/// A line's first letter says what the rest is: see [`add_file`]. Each file is sealed with the true key and stored under
/// its true hash. No fuzzer could guess a hash, so `@0` to `@9` stand for the IDs of the first ten lines.
///
/// Returns how many files of the volume's newest state were read.
pub fn store(input: &[u8]) -> usize {
    let repository = empty_repository();
    let mut ids = Vec::new();
    for line in input.split(|&byte| byte == b'\n').take(16) {
        let Some((&letter, contents)) = line.split_first() else { continue };
        let id = add_file(&repository, letter, &with_ids(contents, &ids));
        ids.push(id.expect("memory takes any file"));
    }

    for (_, holder) in lock::all(&repository).expect("an unreadable lock is somebody's") {
        std::hint::black_box(holder.to_string());
    }
    let Ok(history) = History::read(&repository, &[]) else { return 0 };
    let files_read = read_newest(&repository, &history).unwrap_or(0);
    // Each of these may refuse the store.
    let _ = upkeep::check(&repository, &history.snapshots);
    let _ = save_another(&repository, &history);
    let forget = history.older_than_newest(NonZeroUsize::MIN, &[]);
    let _ = Prune { repository: &repository, history: &history, forget: &forget, jobs: &[] }.run();
    files_read
}

fn with_ids(contents: &[u8], ids: &[Id]) -> Vec<u8> {
    let mut result = Vec::new();
    let mut rest = contents;
    while let Some((&byte, after)) = rest.split_first() {
        let id = match rest {
            [b'@', digit @ b'0'..=b'9', ..] => ids.get(usize::from(digit - b'0')),
            _ => None,
        };
        if let Some(id) = id {
            result.extend(id.to_string().bytes());
            rest = &after[1..];
        } else {
            result.push(byte);
            rest = after;
        }
    }
    result
}

fn add_file(repository: &Repository, letter: u8, contents: &[u8]) -> Result<Id> {
    let add_sealed = |class| repository.objects.add(class, repository.key.seal(contents).into());
    match letter {
        b'd' => add_blob(repository, BlobType::Data, contents),
        b't' => add_blob(repository, BlobType::Tree, contents),
        b'i' => add_sealed(Class::Index),
        b's' => add_sealed(Class::Snapshot),
        b'l' => add_sealed(Class::Lock),
        b'g' => add_sealed(Class::Lineage),
        // A pack that only a line with `i` can list.
        b'p' => add_sealed(Class::Pack),
        // What somebody without the key can leave there.
        _ => repository.objects.add(Class::Lock, Bytes::copy_from_slice(contents)),
    }
}

/// Puts a blob into a pack of its own, which lacks its header, and lists that in the index.
fn add_blob(repository: &Repository, kind: BlobType, clear: &[u8]) -> Result<Id> {
    let id = Id::of(clear);
    let mut pack = repository.key.seal(clear);
    let blob = Blob { id, kind, offset: 0, length: pack.len() as u32, uncompressed_length: None };
    let mut listing = Listing::new(Id::default(), vec![blob]);
    pack.resize(listing.size() as usize, 0);
    listing.id = repository.objects.add(Class::Pack, pack.into())?;
    index::write_all(repository, &[listing])?;
    Ok(id)
}

fn read_newest(repository: &Repository, history: &History) -> Result<usize> {
    let first = history.snapshots.first().context("there is no snapshot")?;
    let store = Store::at(repository, history.newest(&[first.pin()])?, None)?;
    let mut files_read = 0;
    let mut seen = HashSet::new();
    let mut directories: Vec<Tree> = vec![store.root()];
    while let Some(tree) = directories.pop() {
        if !seen.insert(tree.id) {
            continue;
        }
        let entries = store.list(tree)?;
        let written_again = entry::encode(&entries).expect("what was listed can be stored");
        let read_again = entry::decode(&written_again, |_| Ok(1)).expect("what was stored can be listed");
        assert!(entries.iter().map(|entry| &entry.name).eq(read_again.iter().map(|entry| &entry.name)));

        for entry in entries {
            let leaves_its_directory = entry.name == b".." || entry.name.contains(&b'/');
            assert!(!leaves_its_directory, "{:?} was listed", entry.name);
            directories.extend(entry.tree());
            let Kind::File(chunks) = entry.kind else { continue };
            for chunk in chunks {
                let data = store.read(&chunk)?;
                assert_eq!(Id::of(&data), chunk.id, "a chunk is not the one that was asked for");
            }
            files_read += 1;
        }
    }
    Ok(files_read)
}

fn save_another(repository: &Repository, history: &History) -> Result<Id> {
    let newest = history.unchecked_newest().context("there is no snapshot")?;
    let lock = lock::add(repository, &Holder::default())?;
    Store::at(repository, newest, Some(Writer { lock, name: "fuzzer".into() }))?.settle()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    fn inputs(target: &str) -> impl Iterator<Item = Vec<u8>> {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/inputs").join(target);
        std::fs::read_dir(directory).unwrap().map(|entry| std::fs::read(entry.unwrap().path()).unwrap())
    }

    /// The targets hold their own assertions. The counts show that the seeds reach the code behind them.
    #[test]
    fn the_seeds_and_the_findings_of_both_targets_pass() {
        assert_eq!(inputs("store").map(|input| super::store(&input)).max(), Some(2));
        inputs("s3").for_each(|input| super::s3(&input));
        let pages = inputs("s3").filter_map(|input| super::s3_reply::parse_page(&input).ok());
        assert_eq!(pages.map(|page| page.keys.len()).max(), Some(2));
    }
}
