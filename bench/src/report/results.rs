//! The results of one run, as they stand in bench.json.

use serde::Serialize;

use super::setup::Setup;
use crate::links::Family;
use crate::statistics::{Interval, median};
use crate::workloads::idle::Idle;
use crate::workloads::{Group, Sample};

/// Rises when a field of bench.json goes or changes its meaning.
const FORMAT_VERSION: u32 = 1;

/// The row that the others of [`Group::Isolation`] are compared with.
pub(crate) const ISOLATION_BASE: &str = "bare";

/// Each group's plot file, and its title.
pub(super) const GROUPS: [(Group, &str, &str); 11] = [
    (Group::Latency, "latency.svg", "Small messages"),
    (Group::Bandwidth, "bandwidth.svg", "Bandwidth"),
    (Group::Collectives, "collectives.svg", "Collectives"),
    (Group::Sockets, "sockets.svg", "Programs with sockets of their own"),
    (Group::Overheads, "overheads.svg", "Memory of a rank, and start-up"),
    (Group::Osu, "osu.svg", "OSU micro-benchmarks"),
    (Group::Applications, "applications.svg", "Applications"),
    (Group::Volumes, "volumes.svg", "A volume, and sshfs through the VPNs"),
    (Group::Isolation, "isolation.svg", "What isolation costs, counted in instructions"),
    (Group::Noise, "noise.svg", "Detours of a rank that computes"),
    (Group::Kernels, "kernels.svg", "Memory kernels"),
];

#[derive(Serialize)]
pub(crate) struct Report {
    pub(super) version: u32,
    pub(super) setup: Setup,
    /// The link that the tables compare the others with, if not the best plaintext one at each measure.
    #[serde(skip)]
    pub(super) base: Option<String>,
    /// The link of sectcp that the targets are about.
    pub judged: String,
    pub links: Vec<LinkInfo>,
    pub(super) results: Vec<Series>,
    pub(super) ratios: Vec<Ratio>,
    pub idle: Vec<Idle>,
    pub(super) targets: Vec<Target>,
    pub(super) skipped: Vec<Problem>,
    pub failures: Vec<Problem>,
}

#[derive(Serialize)]
pub(crate) struct LinkInfo {
    pub name: String,
    pub family: Family,
    pub description: String,
    pub unavailable: Option<String>,
}

#[derive(Serialize)]
pub(crate) struct Problem {
    workload: String,
    link: Option<String>,
    reason: String,
}

/// One measure on one link, over all rounds.
#[derive(Serialize)]
pub(super) struct Series {
    pub(super) group: Group,
    pub(super) measure: String,
    pub(super) link: String,
    pub(super) unit: String,
    pub(super) median: f64,
    pub(super) min: f64,
    pub(super) max: f64,
    pub(super) cpu_seconds_per_gb: Option<f64>,
    pub(super) samples: Vec<f64>,
    #[serde(skip)]
    pub(super) cpu_samples: Vec<f64>,
}

/// One link's figures over another's, taken round by round.
#[derive(Serialize)]
pub(super) struct Ratio {
    pub measure: String,
    pub link: String,
    pub base: String,
    pub median: f64,
    /// Absent with fewer than six rounds.
    pub interval: Option<Interval>,
}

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

impl Series {
    pub(super) fn higher_is_better(&self) -> bool {
        self.unit.ends_with("/s")
    }
}

impl Report {
    pub(crate) fn new(setup: Setup, base: Option<String>) -> Self {
        let (judged, links, results, ratios, idle, targets, skipped, failures) = Default::default();
        Self { version: FORMAT_VERSION, setup, base, judged, links, results, ratios, idle, targets, skipped, failures }
    }

    pub(crate) fn add(&mut self, link: &str, sample: Sample) {
        let Sample { group, measure, unit, value, cpu_seconds_per_gb: cpu } = sample;
        let Some(series) = self.results.iter_mut().find(|s| s.measure == measure && s.link == link) else {
            let (link, samples, cpu_samples) = (link.into(), vec![value], cpu.into_iter().collect());
            let (median, min, max, cpu_seconds_per_gb) = (value, value, value, cpu);
            let first =
                Series { group, measure, link, unit, median, min, max, cpu_seconds_per_gb, samples, cpu_samples };
            return self.results.push(first);
        };
        series.samples.push(value);
        series.cpu_samples.extend(cpu);
        series.median = median(series.samples.iter().copied()).unwrap_or(value);
        series.cpu_seconds_per_gb = median(series.cpu_samples.iter().copied());
        (series.min, series.max) = (series.min.min(value), series.max.max(value));
    }

    pub(crate) fn skip(&mut self, workload: &str, reason: &str) {
        eprintln!("Skipping {workload}: {reason}");
        self.skipped.push(Problem { workload: workload.into(), link: None, reason: reason.into() });
    }

    pub(crate) fn fail(&mut self, workload: &str, link: Option<&str>, reason: String) {
        let problem = Problem { workload: workload.into(), link: link.map(String::from), reason };
        eprintln!("FAILED: {problem}");
        self.failures.push(problem);
    }

    pub(crate) fn has_failed(&self, workload: &str, link: &str) -> bool {
        self.failures.iter().any(|failure| failure.workload == workload && failure.link.as_deref() == Some(link))
    }

    pub(super) fn series(&self, measure: &str, link: &str) -> Option<&Series> {
        self.results.iter().find(|series| series.measure == measure && series.link == link)
    }

    /// A group's measures in the order of their first run, each with its series in the order of the links.
    pub(super) fn measures(&self, group: Group) -> Vec<Vec<(&LinkInfo, &Series)>> {
        let mut names: Vec<&str> = Vec::new();
        for series in self.results.iter().filter(|series| series.group == group) {
            if !names.contains(&series.measure.as_str()) {
                names.push(&series.measure);
            }
        }
        let rows = |name| self.links.iter().filter_map(|link| Some((link, self.series(name, &link.name)?))).collect();
        names.into_iter().map(rows).collect()
    }
}

impl std::fmt::Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let on = self.link.as_ref().map(|link| format!(" on {link}")).unwrap_or_default();
        write!(f, "{}{on}: {}", self.workload, self.reason)
    }
}

/// Three significant digits or more, without an exponent.
pub(super) fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().take_while(|&&limit| value.abs() < limit).count();
    format!("{value:.decimals$}")
}
