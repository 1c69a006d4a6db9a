//! Processes of a job whose parent has ended. The agent adopts them, so none escapes by dropping the job's mark.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Pid, WaitOptions, getpid, set_child_subreaper, waitpid};
use tokio::signal::unix::{SignalKind, signal};

/// Looking for ended orphans reads all of `/proc`.
const REAP_PAUSE: Duration = Duration::from_secs(1);

/// The children that the agent started itself, and whose exit status it still wants.
static OWN: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

/// The fields of `/proc/PID/stat` that say where a process comes from.
#[derive(Clone, Copy)]
pub(crate) struct Stat {
    pub pid: u32,
    pub parent: u32,
    pub is_zombie: bool,
    /// In clock ticks since boot.
    pub started: u64,
}

impl Stat {
    pub fn parse(text: &str) -> Option<Self> {
        // The name between the two may hold anything.
        let (pid, fields) = (text.split(' ').next()?, text.rsplit_once(") ")?.1.split(' ').collect::<Vec<_>>());
        Some(Self {
            pid: pid.parse().ok()?,
            parent: fields.get(1)?.parse().ok()?,
            is_zombie: fields[0] == "Z",
            started: fields.get(19)?.parse().ok()?,
        })
    }

    pub fn of(process: &std::path::Path) -> Option<Self> {
        Self::parse(&String::from_utf8_lossy(&fs::read(process.join("stat")).ok()?))
    }
}

pub(crate) fn processes() -> impl Iterator<Item = std::path::PathBuf> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit))
        .map(|entry| entry.path())
}

/// Keeps a child's exit status from being taken for an orphan's.
pub(crate) fn claim(child: &tokio::process::Child) {
    let mut own = OWN.lock().expect("nothing panics while it holds the set");
    own.retain(|&pid| Pid::from_raw(pid as i32).is_some_and(|pid| rustix::process::test_kill_process(pid).is_ok()));
    own.extend(child.id());
}

/// From now on orphans become this process's children, and are reaped when they end.
pub(crate) fn adopt() -> Result<()> {
    set_child_subreaper(Some(getpid()))?;
    let mut endings = signal(SignalKind::child())?;
    tokio::spawn(async move {
        while endings.recv().await.is_some() {
            tokio::time::sleep(REAP_PAUSE).await;
            let own = OWN.lock().expect("nothing panics while it holds the set").clone();
            let ended = processes()
                .filter_map(|path| Stat::of(&path))
                .filter(|stat| stat.is_zombie && stat.parent == std::process::id());
            for pid in ended.filter(|stat| !own.contains(&stat.pid)).filter_map(|stat| Pid::from_raw(stat.pid as i32)) {
                let _ = waitpid(Some(pid), WaitOptions::NOHANG);
            }
        }
    });
    Ok(())
}
