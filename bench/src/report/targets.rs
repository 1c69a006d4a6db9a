//! The project's speed targets, judged by the medians of one run.

use serde::Serialize;

use super::{Report, median};
use crate::links::{DEFAULT_SUITE, Family, GCM_SUITE, STOCK, TUNED};
use crate::workloads::Group;
use crate::workloads::builtin::{MEMORY, MEMORY_AFTER, STARTUP};

const ONE_MIB: &str = "bandwidth 1 MiB";

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Serialize)]
pub(super) struct Target {
    pub name: String,
    #[serde(flatten)]
    pub bound: Bound,
    pub unit: &'static str,
    /// Absent when the run lacks a link or a workload that the target needs.
    pub value: Option<f64>,
    pub met: Option<bool>,
}

fn target(name: impl Into<String>, bound: Bound, unit: &'static str, value: Option<f64>) -> Target {
    let met = value.map(|value| match bound {
        Bound::AtMost(limit) => value <= limit,
        Bound::AtLeast(limit) => value >= limit,
    });
    Target { name: name.into(), bound, unit, value, met }
}

impl Report {
    fn median_of(&self, measure: &str, link: &str) -> Option<f64> {
        self.series(measure, link).map(|series| series.median)
    }

    pub(super) fn ratio(&self, measure: &str, link: &str, base: &str) -> Option<f64> {
        Some(self.median_of(measure, link)? / self.median_of(measure, base)?)
    }
}

pub(super) fn judge(report: &Report) -> Vec<Target> {
    [messages(report), applications(report), overheads(report)].into_iter().flatten().collect()
}

fn messages(report: &Report) -> Vec<Target> {
    let against = |measure: &str, base: &str, bound| {
        target(format!("{measure} / {base}"), bound, "x", report.ratio(measure, DEFAULT_SUITE, base))
    };
    let mut targets = vec![against("latency 8 B", STOCK, Bound::AtMost(1.05))];
    for measure in ["bandwidth 64 KiB", ONE_MIB, "bandwidth 4 MiB"] {
        targets.extend([against(measure, STOCK, Bound::AtLeast(1.05)), against(measure, TUNED, Bound::AtLeast(0.9))]);
    }
    targets.push(against("rate 8 B", STOCK, Bound::AtLeast(1.0)));

    let vpns = report.links.iter().filter(|link| link.family == Family::Vpn);
    let best = vpns.filter_map(|link| report.series(ONE_MIB, &link.name)).max_by(|a, b| a.median.total_cmp(&b.median));
    let name = format!("{ONE_MIB} / best VPN{}", best.map(|best| format!(" ({})", best.link)).unwrap_or_default());
    let over_best = best.and_then(|best| report.ratio(ONE_MIB, DEFAULT_SUITE, &best.link));
    targets.push(target(name, Bound::AtLeast(10.0), "x", over_best));

    let gcm = report.ratio(ONE_MIB, GCM_SUITE, STOCK);
    targets.push(target(format!("{ONE_MIB}, AES-256-GCM / {STOCK}"), Bound::AtLeast(0.7), "x", gcm));
    targets
}

fn applications(report: &Report) -> Vec<Target> {
    let bound = Bound::AtMost(1.05);
    let measures = report.measures(Group::Applications);
    if measures.is_empty() {
        return vec![target(format!("applications' time / {STOCK}"), bound, "x", None)];
    }
    let slowdown = |series: &super::Series| {
        let ratio = report.ratio(&series.measure, DEFAULT_SUITE, STOCK);
        let time = if series.higher_is_better() { ratio.map(f64::recip) } else { ratio };
        target(format!("{} time / {STOCK}", series.measure), bound, "x", time)
    };
    measures.iter().map(|rows| slowdown(rows[0].1)).collect()
}

fn overheads(report: &Report) -> Vec<Target> {
    let ours = |measure| report.median_of(measure, DEFAULT_SUITE);
    let growth = ours(MEMORY_AFTER).zip(ours(MEMORY)).map(|(after, before)| after / before);
    let delay = ours(STARTUP).zip(report.median_of(STARTUP, STOCK)).map(|(secmpi, mpirun)| secmpi - mpirun);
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
    use super::super::tests::report;
    use super::*;

    #[test]
    fn targets_are_met_missed_or_unmeasured() {
        let report = report(&[
            ("latency 8 B", "us", STOCK, 10.0),
            ("latency 8 B", "us", DEFAULT_SUITE, 11.0),
            (ONE_MIB, "MB/s", STOCK, 2000.0),
            (ONE_MIB, "MB/s", DEFAULT_SUITE, 3000.0),
            (ONE_MIB, "MB/s", "slow-vpn", 50.0),
            (ONE_MIB, "MB/s", "fast-vpn", 400.0),
            ("NPB IS.A", "Mop/s", STOCK, 500.0),
            ("NPB IS.A", "Mop/s", DEFAULT_SUITE, 250.0),
            (STARTUP, "s", STOCK, 0.5),
            (STARTUP, "s", DEFAULT_SUITE, 1.25),
        ]);
        let verdict = |name: &str| report.targets.iter().find(|t| t.name == name).map(|t| (t.value, t.met)).unwrap();
        assert_eq!(verdict("latency 8 B / tcp"), (Some(1.1), Some(false)));
        assert_eq!(verdict("bandwidth 1 MiB / tcp"), (Some(1.5), Some(true)));
        assert_eq!(verdict("bandwidth 1 MiB / tcp-tuned"), (None, None));
        assert_eq!(verdict("bandwidth 1 MiB / best VPN (fast-vpn)"), (Some(7.5), Some(false)));
        assert_eq!(verdict("NPB IS.A time / tcp"), (Some(2.0), Some(false)));
        assert_eq!(verdict("start-up beyond mpirun's"), (Some(0.75), Some(true)));
    }
}
