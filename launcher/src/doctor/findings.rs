//! What the probe says about each node, and what follows from it.

use super::report::Report;
use crate::console::{by_message, size};

/// With one descriptor for each peer, this leaves room for a job of several hundred ranks and for its own files.
const MIN_FILES: u64 = 1024;
/// Keys are locked in memory. This is the default of current kernels and of systemd.
const MIN_LOCKED_BYTES: u64 = 8 << 20;

pub(super) struct Probed<'a> {
    node: &'a str,
    files: u64,
    locked_bytes: u64,
    versions: &'a str,
}

/// Reads the lines of `probe.c`. Rank N ran on node N.
pub(super) fn parse<'a>(output: &'a str, nodes: &[&'a str]) -> Vec<Probed<'a>> {
    let read = |line: &'a str| {
        let ["probe", rank, files, locked, versions] = line.split('\t').collect::<Vec<_>>()[..] else { return None };
        let rank: usize = rank.parse().ok()?;
        Some((
            rank,
            Probed { node: nodes.get(rank)?, files: files.parse().ok()?, locked_bytes: locked.parse().ok()?, versions },
        ))
    };
    output.lines().filter_map(read).collect::<std::collections::BTreeMap<_, _>>().into_values().collect()
}

pub(super) fn judge(probed: &[Probed], report: &mut Report) {
    compare_versions(probed.iter().map(|node| (node.node, node.versions.to_owned())), report);

    let low_files = probed.iter().filter(|node| node.files < MIN_FILES);
    let low_files = by_message(low_files.map(|node| (node.node, format!("a rank may open only {} files", node.files))));
    let low_locked = probed.iter().filter(|node| node.locked_bytes < MIN_LOCKED_BYTES);
    let low_locked = by_message(
        low_locked.map(|node| (node.node, format!("a rank may lock only {} in memory", size(node.locked_bytes)))),
    );
    let files_fix = format!(
        "raise `ulimit -Hn` to {MIN_FILES} or more, and above the number of ranks: nofile in /etc/security/limits.conf"
    );
    let locked_fix =
        format!("raise `ulimit -l` to {} or more: memlock in /etc/security/limits.conf", MIN_LOCKED_BYTES >> 10);
    for (low, fix) in [(&low_files, files_fix), (&low_locked, locked_fix)] {
        if !low.is_empty() {
            report.fail("limits", &low.join("\n"), &fix);
        }
    }
    if low_files.is_empty() && low_locked.is_empty() {
        let files = probed.iter().map(|node| node.files).min().unwrap_or(0);
        report.pass("limits", &format!("a rank may open {files} files, and lock its keys in memory"));
    }
}

/// Passes on what the probe says of each machine, and its benchmark, if it was asked for those.
pub(super) fn describe_hardware(output: &str, nodes: &[&str], report: &mut Report) {
    let machine = |line: &str| {
        let (rank, description) = line.strip_prefix("machine\t")?.split_once('\t')?;
        let node = *nodes.get(rank.parse::<usize>().ok()?)?;
        Some((node, description.to_owned()))
    };
    let machines = by_message(output.lines().filter_map(machine));
    if !machines.is_empty() {
        report.pass("machines", &machines.join("\n"));
    }
    if let Some(result) = output.lines().find_map(|line| line.strip_prefix("benchmark\t")) {
        report.pass("benchmark", result);
    }
}

pub(super) fn compare_versions<'a>(versions: impl IntoIterator<Item = (&'a str, String)>, report: &mut Report) {
    let versions: Vec<_> = versions.into_iter().collect();
    match versions.first() {
        Some((_, first)) if versions.iter().all(|(_, other)| other == first) => report.pass("versions", first),
        _ => report.fail("versions", &by_message(versions).join("\n"), "install the same versions on every node"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fails(second_line: &str) -> bool {
        let output = format!("Welcome\nprobe\t1\t{second_line}\nprobe\t0\t4096\t8388608\tv1\nprobe\t7\t1\t1\tv9\n");
        let (probed, mut report) = (parse(&output, &["a", "b"]), Report::default());
        assert_eq!(probed.iter().map(|node| node.node).collect::<Vec<_>>(), ["a", "b"]);
        judge(&probed, &mut report);
        report.has_failed()
    }

    #[test]
    fn another_version_or_a_low_limit_fails() {
        assert!(!fails("1024\t18446744073709551615\tv1"));
        assert!(fails("1024\t8388608\tv2") && fails("256\t8388608\tv1") && fails("1024\t65536\tv1"));
    }
}
