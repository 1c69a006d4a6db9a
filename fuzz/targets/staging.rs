//! Results from a node that lies. Nothing may be written, or linked to, outside the tree that was asked for.
#![no_main]

use std::cell::RefCell;
use std::ffi::OsString;
use std::fs;
use std::io::Cursor;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use arbitrary::Arbitrary;
use secmpi_proto::frame::encode;
use secmpi_stage::protocol::{Answer, Entry, EntryKind, Piece, Time};
use secmpi_stage::{Fetch, File, Nodes, State, fetch};
use tokio::io::{AsyncRead, AsyncWrite};

/// With few entries, short paths and a deep sandbox, even an escape stays in the fuzzer's own directory.
const MOST_ENTRIES: usize = 6;
const DEPTH: usize = 4 * MOST_ENTRIES + 4;

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Part {
    Tree,
    A,
    B,
    Up,
    Here,
    Empty,
}

#[derive(Arbitrary, Debug)]
struct Name {
    absolute: bool,
    parts: [Option<Part>; 4],
}

#[derive(Arbitrary, Debug)]
enum Step {
    Directory(Name, u16),
    File(Name, u16, bool),
    Link(Name, Name),
}

impl Name {
    fn text(&self, base: &Path) -> OsString {
        let parts = self.parts.iter().flatten().map(|&part| ["tree", "a", "b", "..", ".", ""][part as usize]);
        let relative = parts.collect::<Vec<_>>().join("/");
        let relative = relative.trim_start_matches('/');
        if self.absolute { base.join(relative).into() } else { relative.into() }
    }
}

/// Nodes that give these answers, whatever they are asked: first a survey, then empty files.
struct Liars(RefCell<[Option<Vec<u8>>; 2]>);

impl Nodes for Liars {
    fn count(&self) -> usize {
        2
    }

    fn name(&self, node: usize) -> &str {
        ["x", "y"][node]
    }

    async fn open(&self, node: usize) -> anyhow::Result<impl AsyncRead + AsyncWrite + Unpin> {
        let answers = self.0.borrow_mut()[node].take().unwrap_or_else(|| encode(&Piece::End).repeat(MOST_ENTRIES));
        Ok(tokio::io::join(Cursor::new(answers), tokio::io::sink()))
    }

    fn note(&self, _: &str) {}
}

fn survey(steps: &[Step], base: &Path) -> Vec<u8> {
    let entry = |path, kind, mode: u16| {
        // The owner keeps its access, so that the sandbox can be inspected and removed.
        encode(&Some(Entry { path, kind, mode: (mode | 0o700).into(), modified: Time { seconds: 1, nanoseconds: 0 } }))
    };
    let (mut entries, mut digests) = (entry("tree".into(), EntryKind::Directory, 0), Vec::new());
    for step in steps.iter().take(MOST_ENTRIES) {
        entries.extend(match step {
            Step::Directory(name, mode) => entry(name.text(base), EntryKind::Directory, *mode),
            Step::File(name, mode, which) => {
                digests.extend(encode(&Answer::Ok(File { path: String::new(), size: 0, sha256: which.to_string() })));
                entry(name.text(base), EntryKind::File { size: 0, stored: 0 }, *mode)
            }
            Step::Link(name, target) => entry(name.text(base), EntryKind::Link(target.text(base)), 0),
        });
    }
    [entries, encode(&None::<Entry>), digests].concat()
}

fn inspect(directory: &Path, tree: &Path) {
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        assert!(path.starts_with(tree) || tree.starts_with(&path), "{path:?} was written");
        let metadata = path.symlink_metadata().unwrap();
        assert_eq!(metadata.permissions().mode() & 0o7000, 0, "{path:?} has special bits");
        if metadata.is_dir() {
            inspect(&path, tree);
        } else if let Ok(target) = path.canonicalize() {
            assert!(target.starts_with(tree), "{path:?} leads to {target:?}");
        }
    }
}

libfuzzer_sys::fuzz_target!(|steps: [Vec<Step>; 2]| {
    let sandbox = tempfile::tempdir().unwrap();
    let top = sandbox.path().canonicalize().unwrap();
    let base = top.join("d/".repeat(DEPTH));
    fs::create_dir_all(&base).unwrap();
    let liars = Liars(RefCell::new(steps.map(|steps| Some(survey(&steps, &base)))));
    let (from, patterns) = (&[0, 1], &[PathBuf::from("tree")]);
    let asked = Fetch {
        from,
        patterns,
        inputs: &[],
        earlier: &[],
        into: &base,
        check_directory: &|_| Ok(()),
        label: "job",
        state: State::Unsettled,
    };
    let outcome = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(fetch(&liars, asked));
    assert!(!format!("{outcome:?}").contains("broke off"), "this target's encoding is out of date");
    inspect(&top, &base.join("tree"));
});
