//! Staged files from a sender that lies. Nothing may be written, or linked to, outside the tree that was asked for.
#![no_main]

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use arbitrary::Arbitrary;
use secmpi_proto::frame::encode;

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
    File(Name, u16, u8),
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

/// The frames of the stream, each led by the number of its variant.
fn encode(steps: &[Step], base: &Path) -> Vec<u8> {
    let entry = |step: &Step| match step {
        // The owner keeps its access, so that the sandbox can be inspected and removed.
        Step::Directory(name, mode) => encode(&(0u32, name.text(base), u32::from(mode | 0o700))),
        Step::File(name, mode, size) => {
            [encode(&(1u32, name.text(base), u32::from(*mode), u64::from(*size))), vec![0; (*size).into()]].concat()
        }
        Step::Link(name, target) => encode(&(2u32, name.text(base), target.text(base))),
    };
    steps.iter().take(MOST_ENTRIES).flat_map(entry).chain(encode(&5u32)).collect()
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

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let sandbox = tempfile::tempdir().unwrap();
    let top = sandbox.path().canonicalize().unwrap();
    let base = top.join("d/".repeat(DEPTH));
    fs::create_dir_all(&base).unwrap();
    let (stream, roots) = (encode(&steps, &base), [PathBuf::from("tree")]);
    let mut input = stream.as_slice();
    let unpack = secmpi_channel::stage::unpack(&mut input, &base, &roots, |_| {}, |_, name| Some(name));
    let outcome = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(unpack);
    assert!(!matches!(outcome, Err(secmpi_channel::stage::Error::Stream(_))), "this target's encoding is out of date");
    inspect(&top, &base.join("tree"));
});
