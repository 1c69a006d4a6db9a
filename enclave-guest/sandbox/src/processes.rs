//! The job's processes: all that descend from this one, which adopts the orphans.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::process::{Signal, WaitId, WaitIdOptions, getpid, pidfd_send_signal, waitid};

/// A process that outlasts this is stuck in the kernel, and will die when it comes out.
const PATIENCE: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub(crate) struct Stat {
    pub pid: i32,
    pub group: i32,
    parent: i32,
    /// In clock ticks since boot. It tells a process from a later one with its ID.
    started: u64,
}

/// Also returns the process's directory, through which a signal cannot hit another.
fn look_at(path: &Path) -> Option<(Stat, File)> {
    let (directory, mut bytes) = (File::open(path).ok()?, Vec::new());
    File::from(openat(&directory, "stat", OFlags::CLOEXEC, Mode::empty()).ok()?).read_to_end(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    // The name between the two may hold anything.
    let (pid, fields) = (text.split(' ').next()?, text.rsplit_once(") ")?.1.split(' ').collect::<Vec<_>>());
    let (parent, group, started) = (fields.get(1)?.parse().ok()?, fields.get(2)?.parse().ok()?, fields.get(19)?);
    Some((Stat { pid: pid.parse().ok()?, group, parent, started: started.parse().ok()? }, directory))
}

fn descendants() -> Vec<Stat> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let numbered = entries.filter(|entry| entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit));
    let mut children = BTreeMap::<_, Vec<_>>::new();
    for (stat, _) in numbered.filter_map(|entry| look_at(&entry.path())) {
        children.entry(stat.parent).or_default().push(stat);
    }
    let own = look_at(Path::new("/proc/self")).and_then(|(own, _)| children.remove(&own.pid));
    let (mut found, mut pending) = (Vec::new(), own.unwrap_or_default());
    while let Some(stat) = pending.pop() {
        pending.extend(children.remove(&stat.pid).unwrap_or_default());
        found.push(stat);
    }
    found
}

pub(crate) fn signal(signal: Signal, is_meant: impl Fn(&Stat) -> bool) {
    for stat in descendants().into_iter().filter(is_meant) {
        let now = look_at(&Path::new("/proc").join(stat.pid.to_string()));
        if let Some((_, directory)) = now.filter(|(now, _)| now.started == stat.started) {
            let _ = pidfd_send_signal(directory, signal);
        }
    }
}

/// Has this new PID namespace count on from a random ID. Programs name files after their IDs, as in `/tmp/x.$$`, and
/// two jobs on one node would otherwise get the same. It fails on a kernel without `CONFIG_CHECKPOINT_RESTORE`.
pub(crate) fn randomize_ids() -> io::Result<()> {
    let limit: u64 = fs::read_to_string("/proc/sys/kernel/pid_max")?.trim().parse().map_err(io::Error::other)?;
    let last = 1 + RandomState::new().hash_one(()) % (limit - 1);
    fs::write("/proc/sys/kernel/ns_last_pid", last.to_string())
}

pub(crate) fn is_empty() -> bool {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    matches!(waitid(WaitId::All, peek), Err(Errno::CHILD))
}

/// Kills them until this process has no child left. `reap` collects those that have ended.
pub(crate) fn kill_all(reap: impl Fn()) {
    let deadline = Instant::now() + PATIENCE;
    while !is_empty() && Instant::now() < deadline {
        if getpid().is_init() {
            // SAFETY: it takes no pointer. From a namespace's first process it reaches that namespace alone, and no
            // fork can outrun it.
            unsafe { libc::kill(-1, libc::SIGKILL) };
        } else {
            signal(Signal::KILL, |_| true);
        }
        std::thread::sleep(PAUSE);
        reap();
    }
}
