//! Leaving nothing behind: a job's processes carry a mark, and a separate process cleans up even if the agent is killed.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::fs::{Mode, OFlags, openat};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, pidfd_send_signal, setrlimit};
use tokio::process::{Child, Command};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::orphans::{self, Stat};
use crate::process;

/// A process that outlasts these is stuck in the kernel, and will die when it comes out.
const SWEEPS: usize = 100;
const SWEEP_PAUSE: Duration = Duration::from_millis(20);

/// A random value of the limit on file locks, which Linux does not enforce. Unlike a process group or a variable it
/// survives `setsid` and `env -i`, and unlike a control group it needs no privilege.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark(pub u64);

impl Mark {
    /// Refuses under a limit so low that another process might have the same value.
    pub fn new() -> Result<Self> {
        let ceiling = getrlimit(Resource::Locks).maximum.unwrap_or(1 << 62);
        ensure!(ceiling >= 1 << 32, "the limit on file locks is {ceiling}: set `ulimit -Hx` to unlimited on this node");
        Ok(Self(ceiling / 2 + u64::from_le_bytes(secmpi_wire::random()) % (ceiling / 2)))
    }

    /// Marks this process and all that it starts. It may run between `fork` and `exec`.
    pub fn apply(self) -> io::Result<()> {
        Ok(setrlimit(Resource::Locks, Rlimit { current: Some(self.0), maximum: Some(self.0) })?)
    }

    /// Kills the processes that carry the mark or that `also` picks, until none is left.
    fn sweep(self, also: impl Fn(Stat) -> bool) {
        for _ in 0..SWEEPS {
            if orphans::processes().filter(|path| self.kill_if_ours(path, &also).unwrap_or(false)).count() == 0 {
                return;
            }
            std::thread::sleep(SWEEP_PAUSE);
        }
    }

    /// Works on one open directory throughout, so a process that reuses the ID cannot be hit.
    fn kill_if_ours(self, path: &Path, also: impl Fn(Stat) -> bool) -> io::Result<bool> {
        let process = File::open(path)?;
        let read = |name| {
            let mut bytes = Vec::new();
            File::from(openat(&process, name, OFlags::CLOEXEC, Mode::empty())?).read_to_end(&mut bytes)?;
            io::Result::Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        let (limits, stat) = (read("limits")?, Stat::parse(&read("stat")?).ok_or(io::ErrorKind::InvalidData)?);
        let hard = limits.lines().find_map(|line| line.strip_prefix("Max file locks")?.split_whitespace().nth(1));
        if hard != Some(&self.0.to_string()) && !also(stat) {
            return Ok(false);
        }
        pidfd_send_signal(&process, Signal::KILL)?;
        Ok(!stat.is_zombie)
    }
}

/// The process that cleans up when its standard input closes.
pub(crate) struct Keeper {
    pub mark: Mark,
    child: Mutex<Child>,
    /// `None` where `/proc` shows the IDs of another namespace.
    stat: Option<Stat>,
}

impl Keeper {
    pub fn start(directory: &Path) -> Result<Self> {
        let mark = Mark::new()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg0("secmpi-keeper").args(["keep", &mark.0.to_string()]).arg(directory).process_group(0);
        let child = process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()))?;
        let stat = child.id().and_then(|pid| Stat::of(Path::new(&format!("/proc/{pid}"))));
        Ok(Self { mark, child: Mutex::new(child), stat: stat.filter(|stat| stat.parent == std::process::id()) })
    }

    /// Ends the job's processes: the marked ones, and the agent's children since the job began, adopted ones too.
    pub async fn kill_all(&self) {
        // Held throughout, so that no sweep runs once the job is erased, when it would hit the next job's processes.
        let child = self.child.lock().await;
        if child.stdin.is_none() {
            return;
        }
        let (mark, keeper) = (self.mark, self.stat);
        let is_later_sibling = move |other: Stat| {
            keeper.is_some_and(|keeper| {
                other.parent == keeper.parent && other.pid != keeper.pid && other.started >= keeper.started
            })
        };
        let _ = spawn_blocking(move || mark.sweep(is_later_sibling)).await;
    }

    /// Does the keeper's work itself if the keeper was killed.
    pub async fn clean_up(&self, directory: &Path) {
        self.kill_all().await;
        let mut child = self.child.lock().await;
        // `wait` closes its standard input first.
        if !child.wait().await.is_ok_and(|status| status.success()) {
            let (mark, directory) = (self.mark, directory.to_owned());
            let _ = spawn_blocking(move || erase(mark, &directory)).await;
        }
    }
}

/// The keeper's life.
pub(crate) fn keep(mark: Mark, directory: &Path) -> Result<()> {
    // Whoever ends the agent by its name or its group must not end the keeper with it.
    rustix::thread::set_name(c"secmpi-keeper")?;
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // SAFETY: ignoring a signal installs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let _ = io::stdin().read(&mut [0]);
    Ok(erase(mark, directory)?)
}

fn erase(mark: Mark, directory: &Path) -> io::Result<()> {
    mark.sweep(|_| false);
    if !rustix::process::geteuid().is_root() {
        unlock(directory);
    }
    fs::remove_dir_all(directory)
}

/// Only root can empty a read-only directory.
fn unlock(directory: &Path) {
    let _ = fs::set_permissions(directory, Permissions::from_mode(0o700));
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).for_each(|entry| unlock(&entry.path()));
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::{CommandExt, ExitStatusExt};

    use super::*;

    #[test]
    fn only_processes_with_the_mark_are_killed() {
        let start = |mark: Mark| {
            // SAFETY: `apply` only makes a system call.
            unsafe {
                std::process::Command::new("sleep")
                    .arg("60")
                    .env_clear()
                    .pre_exec(move || mark.apply())
                    .spawn()
                    .unwrap()
            }
        };
        let mark = Mark::new().unwrap();
        let (mut ours, mut theirs) = (start(mark), start(Mark::new().unwrap()));
        mark.sweep(|_| false);
        assert_eq!(ours.wait().unwrap().signal(), Some(libc::SIGKILL));
        assert!(theirs.try_wait().unwrap().is_none());
        theirs.kill().unwrap();
        theirs.wait().unwrap();
    }
}
