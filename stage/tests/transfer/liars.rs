//! Neither end can make the other write outside what was asked for, or begin what has no room.

use std::cell::RefCell;
use std::io::Cursor;
use std::path::Path;

use anyhow::Result;
use secmpi_proto::frame::encode;
use secmpi_stage::protocol::{Answer, Entry, EntryKind, Piece, StagingRequest, Time};
use secmpi_stage::{Fetch, File, Nodes, Results, State, fetch, serve};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::site::Site;

/// A node that gives these answers, whatever it is asked.
struct Liar(RefCell<Vec<Vec<u8>>>);

impl Nodes for Liar {
    fn count(&self) -> usize {
        1
    }

    fn name(&self, _: usize) -> &str {
        "liar"
    }

    async fn open(&self, _: usize) -> Result<impl AsyncRead + AsyncWrite + Unpin> {
        Ok(tokio::io::join(Cursor::new(self.0.borrow_mut().remove(0)), tokio::io::sink()))
    }

    fn note(&self, _: &str) {}
}

fn entry(path: &str, kind: EntryKind) -> Vec<u8> {
    encode(&Some(Entry { path: path.into(), kind, mode: 0o755, modified: Time { seconds: 9, nanoseconds: 0 } }))
}

fn file(path: &str) -> Vec<u8> {
    entry(path, EntryKind::File { size: 0, stored: 0 })
}

fn link(path: &str, target: &str) -> Vec<u8> {
    entry(path, EntryKind::Link(target.into()))
}

async fn fetch_out(into: &Path, entries: &[Vec<u8>], content: Piece) -> Result<Results> {
    let digest = encode(&Answer::Ok(File { path: String::new(), size: 0, sha256: String::new() }));
    let survey = [entry("out", EntryKind::Directory), entries.concat(), encode(&None::<Entry>), digest].concat();
    let (liar, patterns) = (Liar(RefCell::new(vec![survey, encode(&content)])), &["out".into()]);
    fetch(
        &liar,
        Fetch {
            from: &[0],
            patterns,
            inputs: &[],
            earlier: &[],
            into,
            check_directory: &|_| Ok(()),
            label: "J",
            state: State::Succeeded,
        },
    )
    .await
}

#[tokio::test]
async fn a_node_cannot_write_or_link_outside_what_was_asked_for() {
    let site = Site::new(0);
    let (here, absolute) = (site.path("here"), site.path("x"));
    for attempt in [
        vec![file("../x")],
        vec![file("out/../../x")],
        vec![file(absolute.to_str().unwrap())],
        vec![link("out", ".")],
        vec![link("out/a", "."), file("out/a/x")],
        vec![link("out/a", "."), entry("out/a", EntryKind::Directory)],
    ] {
        let error = fetch_out(&here, &attempt, Piece::End).await.unwrap_err();
        assert!(format!("{error:#}").contains("leads outside"), "{error:#}");
    }
    let links =
        [link("out/a", ".."), link("out/b", "/"), link("out/c", "../.."), link("out/d", "a/.."), file(".profile")];
    assert_eq!(fetch_out(&here, &links, Piece::End).await.unwrap().omitted.len(), 4);
    assert_eq!(site.sh(".", "find . ! -type d"), "");
}

#[tokio::test]
async fn bytes_that_are_not_those_surveyed_are_refused() {
    let site = Site::new(0);
    for (piece, cause) in [
        (Piece::End, "changed while it was being fetched"),
        (Piece::Data(u32::MAX), "too long"),
        (Piece::Hole(u64::MAX), "too long"),
    ] {
        let error = fetch_out(&site.path("here"), &[file("out/x")], piece).await.unwrap_err();
        assert!(format!("{error:#}").contains(cause), "{error:#}");
    }
    assert_eq!(site.sh("here", "ls -A"), "");
}

async fn store(site: &Site, bytes: u64, entries: &[Vec<u8>]) -> String {
    let (request, mut answers) = ([encode(&StagingRequest::Store { bytes }), entries.concat()].concat(), Vec::new());
    serve(&site.path("n0"), tokio::io::join(&request[..], &mut answers)).await.unwrap();
    String::from_utf8_lossy(&answers).into_owned()
}

#[tokio::test]
async fn nothing_is_staged_in_outside_the_working_directory() {
    let site = Site::new(1);
    for attempt in [vec![file("../x")], vec![link("l", "..")], vec![link("l", "/")], vec![link("a", "."), file("a/x")]]
    {
        assert!(store(&site, 0, &attempt).await.contains("leads outside"));
    }
    assert_eq!(site.sh(".", "find . -type f"), "");
}

#[tokio::test]
async fn room_is_checked_before_anything_is_copied() {
    let site = Site::new(1);
    assert!(store(&site, 1 << 60, &[]).await.contains("no space for the files: they need 1 EiB"));
    let huge = entry("out/x", EntryKind::File { size: 1 << 60, stored: 1 << 60 });
    let error = fetch_out(&site.path("here"), &[huge], Piece::End).await.unwrap_err();
    assert!(error.to_string().starts_with("no space for the files: they need 1 EiB"), "{error:#}");
}
