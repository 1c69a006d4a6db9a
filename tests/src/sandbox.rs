//! One test's user: a home, a working directory and a clean environment.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use crate::{Mpi, Run, built, eventually, is_root};

pub struct Sandbox {
    root: TempDir,
    /// The installation under test.
    tree: PathBuf,
    pub(crate) uid: Option<u32>,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self::new()
    }
}

/// A job outlives its command, so one that a failed test leaves behind would run for ever.
impl Drop for Sandbox {
    fn drop(&mut self) {
        for record in fs::read_dir(self.home().join(".config/secmpi/jobs")).into_iter().flatten().flatten() {
            let _ = self.secmpi("stop --force").args(record.path().file_stem()).output();
        }
    }
}

impl Sandbox {
    /// Who root becomes in [`Sandbox::unprivileged`]: nobody.
    pub const ORDINARY_UID: u32 = 65534;

    /// For the user who runs the tests.
    pub fn new() -> Self {
        let root = tempfile::Builder::new().prefix("secmpi-test-").tempdir().unwrap();
        for directory in ["home", "tmp", "work"] {
            fs::create_dir(root.path().join(directory)).unwrap();
        }
        Self { root, tree: built(""), uid: None }
    }

    /// For an ordinary user, even if root runs the tests. That user gets a copy of the installation.
    pub fn unprivileged() -> Self {
        Self::unprivileged_with(built(""))
    }

    /// The same, with the programs that can make and trust synthetic evidence.
    pub fn synthetic() -> Self {
        Self::unprivileged_with(built("tests/synthetic"))
    }

    fn unprivileged_with(tree: PathBuf) -> Self {
        let mut sandbox = Self::new();
        sandbox.tree = tree.clone();
        if is_root() {
            sandbox.tree = sandbox.root.path().join("secmpi");
            fs::create_dir(&sandbox.tree).unwrap();
            let parts = ["bin", "lib", "libexec", "share"].map(|part| tree.join(part));
            Command::new("cp").arg("-r").args(parts).arg(&sandbox.tree).run().succeeds();
            Command::new("chown")
                .words(&format!("-R {0}:{0}", Self::ORDINARY_UID))
                .arg(sandbox.root.path())
                .run()
                .succeeds();
            sandbox.uid = Some(Self::ORDINARY_UID);
        }
        sandbox
    }

    /// A path in the working directory.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join("work").join(relative)
    }

    pub fn home(&self) -> PathBuf {
        self.root.path().join("home")
    }

    /// A path in the installation.
    pub fn installed(&self, relative: &str) -> PathBuf {
        self.tree.join(relative)
    }

    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Writes a shell script.
    pub fn script(&self, relative: &str, body: &str) -> PathBuf {
        self.put_program(&self.write(&format!("{relative}.text"), format!("#!/bin/sh\n{body}\n")), relative)
    }

    /// Makes `tests/mpi/SOURCE` available as `./NAME`, which is the source's name without its extension.
    pub fn with_program(self, source: &str) -> Self {
        self.add_program(&Mpi::system(), source);
        self
    }

    pub fn add_program(&self, mpi: &Mpi, source: &str) {
        self.put_program(&mpi.compile(source), source.split('.').next().unwrap());
    }

    /// Another process copies it: a file that this one has open for writing while another test forks cannot be run.
    fn put_program(&self, from: &Path, relative: &str) -> PathBuf {
        let path = self.path(relative);
        Command::new("cp").arg(from).arg(&path).run().succeeds();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    /// `secmpi` with arguments that hold no spaces.
    pub fn secmpi(&self, words: &str) -> Command {
        let mut command = self.command(self.installed("bin/secmpi"));
        command.words(words);
        command
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.adopt(Command::new(program));
        if let Some(uid) = self.uid {
            command.uid(uid).gid(uid);
        }
        command
    }

    /// Gives a command this sandbox's directory and environment.
    pub fn adopt(&self, mut command: Command) -> Command {
        let path = format!("{}:/usr/local/bin:/usr/bin:/bin:/usr/sbin", self.installed("bin").display());
        command.current_dir(self.path("")).env_clear().env("PATH", path);
        command.env("HOME", self.home()).env("TMPDIR", self.root.path().join("tmp"));
        command
    }

    /// Checks that no process that was started here still runs, and that no temporary file remains.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        eventually(Duration::from_secs(30), || self.leftovers().is_empty());
        assert_eq!(self.leftovers(), [""; 0]);
    }

    fn leftovers(&self) -> Vec<String> {
        let entries = |directory: &Path| fs::read_dir(directory).unwrap().flatten().map(|entry| entry.path());
        let root = self.root.path().to_string_lossy();
        let read = |process: &Path, file| {
            String::from_utf8_lossy(&fs::read(process.join(file)).unwrap_or_default()).into_owned()
        };
        let processes = entries(Path::new("/proc")).filter(|process| read(process, "environ").contains(&*root));
        let files = entries(&self.root.path().join("tmp")).map(|file| file.display().to_string());
        processes.map(|process| read(&process, "cmdline").replace('\0', " ")).chain(files).collect()
    }
}
