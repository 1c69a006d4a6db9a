//! The peak memory of local nodes: of each one's agents, and all that descends from them.

use std::collections::HashMap;
use std::fs;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Result, ensure};

const EVERY: Duration = Duration::from_millis(100);

struct Process {
    parent: u32,
    peak_bytes: u64,
    /// Set for an agent in a node's own network.
    node: Option<usize>,
}

fn process(pid: u32, addresses: &[String; 2]) -> Option<Process> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    // Unlike the link to its namespace, this is readable for a process that guards its memory.
    let routes = (field("Name:")? == "secmpi-agent").then(|| fs::read_to_string(format!("/proc/{pid}/net/fib_trie")));
    let routes = routes.and_then(Result::ok).unwrap_or_default();
    Some(Process {
        parent: field("PPid:")?.parse().ok()?,
        peak_bytes: field("VmHWM:")?.parse::<u64>().ok()? << 10,
        node: addresses.iter().position(|address| routes.contains(&format!(" {address}\n"))),
    })
}

/// The sum of the processes' own peaks, which is at least the peak of their sum.
fn now(addresses: &[String; 2]) -> [u64; 2] {
    let pids =
        fs::read_dir("/proc").into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let all: HashMap<u32, _> = pids.filter_map(|pid| Some((pid, process(pid, addresses)?))).collect();
    let mut sums = [0; 2];
    for process in all.values() {
        let line = std::iter::successors(Some(process), |process| all.get(&process.parent));
        if let Some(node) = line.take(all.len()).find_map(|process| process.node) {
            sums[node] += process.peak_bytes;
        }
    }
    sums
}

pub(super) fn peaks(addresses: &[String; 2], work: impl FnOnce() -> Result<()>) -> Result<[u64; 2]> {
    let (working, ended) = channel::<()>();
    let watch = move || {
        let mut peaks = [0; 2];
        while ended.recv_timeout(EVERY) == Err(RecvTimeoutError::Timeout) {
            let sums = now(addresses);
            peaks = [0, 1].map(|node| sums[node].max(peaks[node]));
        }
        peaks
    };
    std::thread::scope(|scope| {
        let (watcher, result) = (scope.spawn(watch), work());
        drop(working);
        let peaks = result.map(|()| watcher.join().unwrap_or_default())?;
        ensure!(!peaks.contains(&0), "a node's agent was never seen in /proc");
        Ok(peaks)
    })
}
