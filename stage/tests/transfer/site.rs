//! An owner's directory and some nodes.

use std::cell::{Cell, RefCell};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use secmpi_stage::{Fetch, File, Nodes, Paths, Results, State, fetch, serve, stage_in};
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

pub struct Site {
    pub top: TempDir,
    names: Vec<String>,
    pub notes: RefCell<String>,
    pub inputs: Vec<File>,
    pub earlier: Vec<File>,
    pub from: Vec<usize>,
    pub state: State,
    /// The last node's streams break after this many bytes.
    pub cut: Cell<u64>,
}

impl Nodes for Site {
    fn count(&self) -> usize {
        self.names.len()
    }

    fn name(&self, node: usize) -> &str {
        &self.names[node]
    }

    async fn open(&self, node: usize) -> Result<impl AsyncRead + AsyncWrite + Unpin> {
        let ((ours, theirs), base) = (tokio::io::duplex(1 << 16), self.top.path().join(self.name(node)));
        tokio::spawn(async move { serve(&base, theirs).await });
        let (input, output) = tokio::io::split(ours);
        Ok(tokio::io::join(input.take(if node + 1 == self.count() { self.cut.get() } else { u64::MAX }), output))
    }

    fn note(&self, message: &str) {
        *self.notes.borrow_mut() += &format!("{message}\n");
    }
}

impl Site {
    /// The nodes are `n0`, `n1` and so on, and the owner's directory is `here`.
    pub fn new(count: usize) -> Self {
        let (top, names) = (TempDir::new().unwrap(), Vec::from_iter((0..count).map(|node| format!("n{node}"))));
        names.iter().chain([&"here".into()]).for_each(|name| fs::create_dir(top.path().join(name)).unwrap());
        let (notes, from, cut) = (RefCell::default(), (0..count).collect(), Cell::new(u64::MAX));
        Self { top, names, notes, inputs: Vec::new(), earlier: Vec::new(), from, state: State::Succeeded, cut }
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.top.path().join(path)
    }

    /// Runs `script` in each of `places`, with its name in `$0`, and gives what it prints.
    pub fn sh(&self, places: &str, script: &str) -> String {
        let run = |place| {
            let done = Command::new("sh").args(["-ec", script, place]).current_dir(self.path(place)).output().unwrap();
            assert!(done.status.success(), "{script}: {}", String::from_utf8_lossy(&done.stderr));
            String::from_utf8_lossy(&done.stdout).into_owned()
        };
        places.split(' ').map(run).collect()
    }

    /// Every file of the owner's as `NAME=TEXT`, and every link as `NAME>TARGET`.
    pub fn here(&self) -> String {
        let list = r#"find . -type l -printf '%P>%l\n' -o -type f -printf '%P=' -exec sh -c 'echo $(cat "$0")' {} \;"#;
        let mut lines: Vec<String> = self.sh("here", list).lines().map(Into::into).collect();
        lines.sort();
        lines.join(" ")
    }

    pub async fn stage_in(&mut self, names: &str) {
        let inputs = Vec::from_iter(names.split(' ').map(|name| (self.path("here").join(name), name.into())));
        self.inputs = stage_in(self, &inputs).await.unwrap();
    }

    pub async fn try_fetch(&mut self, patterns: &str) -> Result<Results> {
        let patterns = &Paths::check(&[], &Vec::from_iter(patterns.split_whitespace().map(PathBuf::from)))?.outputs;
        let Self { from, inputs, earlier, state, .. } = &*self;
        let into: &Path = &self.path("here");
        let results = fetch(
            self,
            Fetch { from, patterns, inputs, earlier, into, check_directory: &|_| Ok(()), label: "J", state: *state },
        );
        let results = results.await?;
        results.files.iter().for_each(|file| file.check(into).unwrap());
        self.earlier.clone_from(&results.files);
        Ok(results)
    }

    /// Fetches twice: the second time must change nothing.
    pub async fn fetch(&mut self, patterns: &str) -> Results {
        let (first, here) = (self.try_fetch(patterns).await.unwrap(), self.here());
        let second = self.try_fetch(patterns).await.unwrap();
        assert_eq!((&first.files, here), (&second.files, self.here()));
        first
    }

    #[track_caller]
    pub fn says(&self, text: &str) {
        assert!(self.notes.borrow().contains(text), "{}", self.notes.borrow());
    }
}
