//! A job's private directory: its sockets, Open MPI's files and the working directory, in memory where possible.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, StatVfsMountFlags, access, statvfs};
use secmpi_wire::JobId;

use crate::user::User;

const PRELOADS: [&str; 2] = ["libsecmpi_guard.so", "libuct_sectcp.so"];
/// Leaves room for the names below it within the 108 bytes of a socket's path.
const MAX_PARENT: usize = 64;

pub(crate) struct Directory(PathBuf);

/// Staged programs run from there, and its path goes into lists that are split at spaces and colons.
fn is_usable(parent: &Path) -> bool {
    let plain =
        |text: &str| text.len() <= MAX_PARENT && !text.contains(|c: char| !c.is_alphanumeric() && !"/._-+".contains(c));
    parent.to_str().is_some_and(plain)
        && access(parent, Access::WRITE_OK).is_ok()
        && statvfs(parent).is_ok_and(|found| !found.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

impl Directory {
    pub fn choose(configured: Option<&Path>) -> Result<Self> {
        let usual =
            [Some("/dev/shm".into()), std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from), Some("/tmp".into())];
        let candidates = configured.map_or_else(|| usual.into_iter().flatten().collect(), |path| vec![path.to_owned()]);
        let parent = candidates.iter().filter_map(|path| path.canonicalize().ok()).find(|path| is_usable(path));
        let parent = parent.with_context(|| {
            format!(
                "none of {candidates:?} can hold a job: it needs a short, plain path, writable and not mounted noexec"
            )
        })?;
        // Not the job's own ID: nodes may share this file system.
        Ok(Self(parent.join(format!("secmpi-{:.16}", JobId::random()))))
    }

    pub fn create(&self) -> Result<()> {
        for path in [self.0.clone(), self.work(), self.session(), self.0.join("ports")] {
            DirBuilder::new().mode(0o700).create(&path).with_context(|| format!("cannot make {}", path.display()))?;
        }
        // Links, because the installation's own path may hold spaces or colons.
        let agent = std::env::current_exe()?;
        let libraries = agent.ancestors().nth(2).context("secmpi-agent is not in a bin directory")?.join("lib/secmpi");
        for name in PRELOADS {
            let library = libraries.join(name);
            ensure!(library.is_file(), "{} is missing: run `make`, or install secmpi again", library.display());
            symlink(library, self.0.join(name))?;
        }
        Ok(symlink(agent, self.agent())?)
    }

    /// Gives the directory to the job's user. From then on the agent makes nothing in it.
    pub fn hand_to(&self, user: &User) -> Result<()> {
        if user.is_another() {
            for entry in fs::read_dir(&self.0)? {
                lchown(entry?.path(), Some(user.uid), Some(user.gid))?;
            }
            lchown(&self.0, Some(user.uid), Some(user.gid))?;
        }
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn work(&self) -> PathBuf {
        self.0.join("work")
    }

    /// Where Open MPI keeps its session's files.
    pub fn session(&self) -> PathBuf {
        self.0.join("session")
    }

    pub fn agent(&self) -> PathBuf {
        self.0.join("secmpi-agent")
    }

    pub fn preloads(&self) -> [PathBuf; 2] {
        PRELOADS.map(|name| self.0.join(name))
    }
}
