//! Runs the agent, in a control group that leaves init enough memory to say what happened.

use std::fs;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::process::{Command, Stdio};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, WaitOptions, wait};
use secmpi_wire::PublicKey;

use crate::{layout, system};

const GROUP: &str = "/sys/fs/cgroup/agent";
const RESERVED_KIB: u64 = 32 << 10;
const TICK: Duration = Duration::from_millis(250);
const TICKS_PER_HEARTBEAT: u32 = 4;

pub(crate) struct Agent(Pid);

impl Agent {
    /// Returns once it listens.
    pub(crate) fn start(owners: &[PublicKey], ports: &RangeInclusive<u16>) -> Result<Self> {
        let (port, last) = (*ports.start(), *ports.end());
        make_group()?;
        let (mut output, writer) = io::pipe()?;
        let mut child = Command::new(layout::AGENT)
            .args(["serve", "--at-boot", "--user", &fs::read_to_string(layout::JOB_USER)?])
            .args(["--listen", &format!("[::]:{port}"), "--ports", &format!("{}-{last}", port + 1)])
            .args(owners.iter().flat_map(|owner| ["--owner".to_owned(), owner.to_string()]))
            .env_clear()
            .env("PATH", system::PATH)
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()
            .context("cannot run the agent")?;
        system::write(&format!("{GROUP}/cgroup.procs"), &child.id().to_string())?;
        while !listening(port) {
            if let Some(status) = child.try_wait()? {
                let mut text = String::new();
                output.read_to_string(&mut text)?;
                bail!("the agent ended ({status}): {}", text.trim());
            }
            sleep(Duration::from_millis(50));
        }
        // From here on its messages may concern a job, so they reach no console.
        thread::spawn(move || io::copy(&mut output, &mut io::sink()));
        Ok(Self(Pid::from_child(&child)))
    }

    /// Reaps orphans and calls `heartbeat` every second until the agent is gone. Returns the report that says why.
    pub(crate) fn watch(self, mut heartbeat: impl FnMut()) -> &'static str {
        outrank_jobs();
        loop {
            heartbeat();
            for _ in 0..TICKS_PER_HEARTBEAT {
                let mut reaped = std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok().flatten());
                let ended = reaped.any(|(pid, _)| pid == self.0);
                if out_of_memory() {
                    return "out-of-memory";
                } else if ended {
                    return "agent-ended";
                }
                sleep(TICK);
            }
        }
    }
}

fn make_group() -> Result<()> {
    let available = counter("/proc/meminfo", "MemAvailable:").context("cannot read /proc/meminfo")?;
    system::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory")?;
    fs::create_dir(GROUP)?;
    system::write(&format!("{GROUP}/memory.max"), &format!("{}K", available.saturating_sub(RESERVED_KIB)))?;
    // Files in memory outlive the process that wrote them, so the whole node stops, and not one process.
    system::write(&format!("{GROUP}/memory.oom.group"), "1")
}

fn out_of_memory() -> bool {
    counter(&format!("{GROUP}/memory.events"), "oom_kill ").is_some_and(|kills| kills > 0)
}

fn counter(path: &str, label: &str) -> Option<u64> {
    fs::read_to_string(path)
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
}

fn listening(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let port = format!(":{port:04X}");
    let listens = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().take(4).collect();
        matches!(fields[..], [_, local, _, LISTEN] if local.ends_with(&port))
    };
    ["/proc/net/tcp6", "/proc/net/tcp"]
        .iter()
        .any(|path| fs::read_to_string(path).is_ok_and(|t| t.lines().any(listens)))
}

/// Ranks that use every processor must not delay the heartbeat. If this fails, init still gets its fair share.
fn outrank_jobs() {
    let lowest = libc::sched_param { sched_priority: 1 };
    // SAFETY: the pointer is to a live sched_param, which the call only reads.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, &lowest) };
}
