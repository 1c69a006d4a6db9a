//! The project's speed targets, judged within one run.

use super::results::{Bound, Report, Target};
use crate::links::{BASELINE, Family, GCM_SUITE, PRIVATE, STOCK};
use crate::statistics::median;
use crate::workloads::builtin::{MEMORY, MEMORY_AFTER, STARTUP};
use crate::workloads::{Group, sockets, volume};

const LATENCY: &str = "latency 8 B";
const ONE_MIB: &str = "bandwidth 1 MiB";
const BANDWIDTHS: [&str; 3] = ["bandwidth 64 KiB", ONE_MIB, "bandwidth 4 MiB"];

fn target(name: impl Into<String>, bound: Bound, unit: &'static str, value: Option<f64>) -> Target {
    let met = value.map(|value| match bound {
        Bound::AtMost(limit) => value <= limit,
        Bound::AtLeast(limit) => value >= limit,
    });
    Target { name: name.into(), bound, unit, value, met }
}

pub(super) fn judge(report: &Report) -> Vec<Target> {
    [messages(report), own_sockets(report), applications(report), overheads(report), volumes(report), baseline(report)]
        .into_iter()
        .flatten()
        .collect()
}

/// The speed of `link` over that of the best link of `family`.
fn over_best(report: &Report, measure: &str, link: &str, family: Family, least: f64) -> Target {
    let best = report.best(measure, family);
    let whose = if link == report.judged { String::new() } else { format!(" of {link}") };
    let kind = if family == Family::Vpn { "VPN" } else { "plaintext" };
    let which = best.map(|best| format!(" ({best})")).unwrap_or_default();
    let speed = best.and_then(|best| report.speed(measure, link, best));
    target(format!("{measure}: speed{whose} / best {kind}{which}"), Bound::AtLeast(least), "x", speed)
}

fn messages(report: &Report) -> Vec<Target> {
    let plain = |measure, least| over_best(report, measure, &report.judged, Family::Plaintext, least);
    let mut targets = vec![plain(LATENCY, 0.95), plain("rate 8 B", 1.0)];
    let least = if report.setup.is_rate_limited() { [0.99; 3] } else { [0.9, 0.82, 0.82] };
    targets.extend(BANDWIDTHS.into_iter().zip(least).map(|(measure, least)| plain(measure, least)));
    targets.extend([
        plain("alltoall 64 KiB", 0.9),
        over_best(report, ONE_MIB, GCM_SUITE, Family::Plaintext, 0.65),
        over_best(report, ONE_MIB, &report.judged, Family::Vpn, 10.0),
        over_best(report, ONE_MIB, PRIVATE, Family::Vpn, 1.5),
    ]);
    targets
}

/// Only if iperf3 ran. A queue builds up only on a link that is slower than the processors.
fn own_sockets(report: &Report) -> Vec<Target> {
    if report.series(sockets::STREAM, PRIVATE).is_none() {
        return Vec::new();
    }
    let mut targets = vec![over_best(report, sockets::STREAM, PRIVATE, Family::Plaintext, 0.35)];
    if report.setup.is_rate_limited() {
        let name = format!("{}: time on {PRIVATE} / plaintext", sockets::LOADED_ROUND_TRIP);
        targets.push(target(name, Bound::AtMost(2.0), "x", report.ratio(sockets::LOADED_ROUND_TRIP, PRIVATE, STOCK)));
    }
    targets
}

fn applications(report: &Report) -> Vec<Target> {
    let slowdown = |name: &str| {
        let speed = report.best(name, Family::Plaintext).and_then(|best| report.speed(name, &report.judged, best));
        target(format!("{name}: time / best plaintext"), Bound::AtMost(1.05), "x", speed.map(f64::recip))
    };
    match &report.measures(Group::Applications)[..] {
        [] => vec![slowdown("applications")],
        measures => measures.iter().map(|rows| slowdown(&rows[0].1.measure)).collect(),
    }
}

/// Only for those of their workloads that ran.
fn volumes(report: &Report) -> Vec<Target> {
    let ours = |start: &str| report.results.iter().find(|s| s.link == report.judged && s.measure.starts_with(start));
    let speeds = [volume::WRITE, volume::READ].into_iter().filter_map(ours);
    let mut targets: Vec<_> = speeds.map(|s| over_best(report, &s.measure, &report.judged, Family::Vpn, 1.0)).collect();
    let memories = volume::MEMORY.into_iter().filter_map(ours);
    targets.extend(memories.map(|series| target(&series.measure, Bound::AtMost(1000.0), "MB", Some(series.max))));
    if let [Some(few), Some(many)] = volume::FILES.map(ours) {
        let growth = median(few.samples.iter().zip(&many.samples).map(|(few, many)| 10.0 * few / many));
        targets.push(target("time for 10x files / before", Bound::AtMost(12.0), "x", growth));
    }
    targets
}

fn baseline(report: &Report) -> Vec<Target> {
    if !report.links.iter().any(|link| link.name == BASELINE) {
        return Vec::new();
    }
    let speed = |measure| {
        let value = report.speed(measure, &report.judged, BASELINE);
        target(format!("{measure}: speed / {BASELINE}"), Bound::AtLeast(0.97), "x", value)
    };
    let delay = report.excess(STARTUP, &report.judged, BASELINE);
    let start_up = target("start-up beyond the baseline's", Bound::AtMost(0.5), "s", delay);
    [LATENCY].into_iter().chain(BANDWIDTHS).map(speed).chain([start_up]).collect()
}

fn overheads(report: &Report) -> Vec<Target> {
    let ours = |measure| report.series(measure, &report.judged).map(|series| series.median);
    let growth = ours(MEMORY_AFTER).zip(ours(MEMORY)).map(|(after, before)| after / before);
    let delay = report.excess(STARTUP, &report.judged, STOCK);
    let idle_kib = median(report.idle.iter().map(|idle| idle.bytes_per_idle_connection / 1024.0));
    let idle_cost = median(report.idle.iter().map(|idle| idle.latency_ns_with_idle / idle.latency_ns_alone));
    let count = report.idle.first().map(|idle| format!("{} ", idle.idle_connections)).unwrap_or_default();
    vec![
        target("memory at 10x messages / before", Bound::AtMost(1.05), "x", growth),
        target("memory of an idle connection", Bound::AtMost(16.0), "KiB", idle_kib),
        target(format!("latency with {count}idle connections / none"), Bound::AtMost(1.1), "x", idle_cost),
        target("start-up beyond mpirun's", Bound::AtMost(1.0), "s", delay),
    ]
}

#[cfg(test)]
mod tests {
    use super::super::tests::{JUDGED, report};
    use super::*;

    #[test]
    fn targets_are_met_missed_or_unmeasured() {
        let report = report(&[
            ("latency 8 B", "us", STOCK, 10.0),
            ("latency 8 B", "us", JUDGED, 20.0),
            ("latency 8 B", "us", "tcp-slow", 40.0),
            (ONE_MIB, "MB/s", "tcp-fast", 4000.0),
            (ONE_MIB, "MB/s", PRIVATE, 800.0),
            (ONE_MIB, "MB/s", BASELINE, 3000.0),
            (STARTUP, "s", BASELINE, 0.5),
            (ONE_MIB, "MB/s", STOCK, 2000.0),
            (ONE_MIB, "MB/s", JUDGED, 3000.0),
            (ONE_MIB, "MB/s", "slow-vpn", 50.0),
            (ONE_MIB, "MB/s", "fast-vpn", 400.0),
            ("NPB IS.A", "Mop/s", STOCK, 500.0),
            ("NPB IS.A", "Mop/s", JUDGED, 250.0),
            (STARTUP, "s", STOCK, 0.5),
            (STARTUP, "s", JUDGED, 1.25),
        ]);
        let verdict = |name: &str| report.targets.iter().find(|t| t.name == name).map(|t| (t.value, t.met)).unwrap();
        assert_eq!(verdict("latency 8 B: speed / best plaintext (tcp)"), (Some(0.5), Some(false)));
        assert_eq!(verdict("bandwidth 1 MiB: speed / best plaintext (tcp-fast)"), (Some(0.75), Some(false)));
        assert_eq!(verdict("bandwidth 4 MiB: speed / best plaintext"), (None, None));
        assert_eq!(verdict("bandwidth 1 MiB: speed / best VPN (fast-vpn)"), (Some(7.5), Some(false)));
        assert_eq!(verdict("bandwidth 1 MiB: speed of private / best VPN (fast-vpn)"), (Some(2.0), Some(true)));
        assert_eq!(verdict("bandwidth 1 MiB: speed / baseline"), (Some(1.0), Some(true)));
        assert_eq!(verdict("NPB IS.A: time / best plaintext"), (Some(2.0), Some(false)));
        assert_eq!(verdict("start-up beyond the baseline's"), (Some(0.75), Some(false)));
        assert_eq!(verdict("start-up beyond mpirun's"), (Some(0.75), Some(true)));
    }
}
