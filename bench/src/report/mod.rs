//! The results of one run, as they stand in bench.json.

mod plot;
mod ratios;
mod setup;
mod table;
mod targets;

use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

pub(crate) use self::setup::{ArmSetup, MpiSetup, Setup};
use self::targets::Target;
use crate::links::Family;
use crate::workloads::idle::Idle;
use crate::workloads::{Group, Sample};

/// Rises when a field of bench.json goes or changes its meaning.
const FORMAT_VERSION: u32 = 1;

/// Each group's plot file, and its title.
const GROUPS: [(Group, &str, &str); 9] = [
    (Group::Latency, "latency.svg", "Small messages"),
    (Group::Bandwidth, "bandwidth.svg", "Bandwidth"),
    (Group::Collectives, "collectives.svg", "Collectives"),
    (Group::Overheads, "overheads.svg", "Memory of a rank, and start-up"),
    (Group::Osu, "osu.svg", "OSU micro-benchmarks"),
    (Group::Applications, "applications.svg", "Applications"),
    (Group::Volumes, "volumes.svg", "A volume, and sshfs through the VPNs"),
    (Group::Noise, "noise.svg", "Detours of a rank that computes"),
    (Group::Kernels, "kernels.svg", "Memory kernels"),
];

#[derive(Serialize)]
pub(crate) struct Report {
    version: u32,
    setup: Setup,
    /// The link that the tables compare the others with, if not the best plaintext one at each measure.
    #[serde(skip)]
    base: Option<String>,
    pub links: Vec<LinkInfo>,
    results: Vec<Series>,
    pub idle: Vec<Idle>,
    targets: Vec<Target>,
    skipped: Vec<Problem>,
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
struct Series {
    group: Group,
    measure: String,
    link: String,
    unit: String,
    median: f64,
    min: f64,
    max: f64,
    cpu_seconds_per_gb: Option<f64>,
    samples: Vec<f64>,
    #[serde(skip)]
    cpu_samples: Vec<f64>,
}

impl Series {
    fn higher_is_better(&self) -> bool {
        self.unit.ends_with("/s")
    }
}

impl Report {
    pub(crate) fn new(setup: Setup, base: Option<String>) -> Self {
        let (links, results, idle, targets, skipped, failures) = Default::default();
        Self { version: FORMAT_VERSION, setup, base, links, results, idle, targets, skipped, failures }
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

    pub(crate) fn judge(&mut self) {
        self.targets = targets::judge(self);
    }

    pub(crate) fn table(&self) -> String {
        table::render(self)
    }

    pub(crate) fn write(&self, dir: &Path) -> Result<()> {
        let write = |name: &str, text: String| {
            std::fs::write(dir.join(name), text).with_context(|| format!("cannot write {}", dir.join(name).display()))
        };
        write("bench.json", serde_json::to_string_pretty(self)? + "\n")?;
        for (group, file, title) in GROUPS {
            let measures = self.measures(group);
            if measures.is_empty() {
                // An earlier run's plot would pass for this run's.
                let _ = std::fs::remove_file(dir.join(file));
            } else {
                write(file, plot::render(self, title, &measures))?;
            }
        }
        Ok(())
    }

    fn series(&self, measure: &str, link: &str) -> Option<&Series> {
        self.results.iter().find(|series| series.measure == measure && series.link == link)
    }

    /// A group's measures in the order of their first run, each with its series in the order of the links.
    fn measures(&self, group: Group) -> Vec<Vec<(&LinkInfo, &Series)>> {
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

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut sorted: Vec<_> = values.collect();
    sorted.sort_by(f64::total_cmp);
    Some((sorted.get(sorted.len().checked_sub(1)? / 2)? + sorted[sorted.len() / 2]) / 2.0)
}

/// Three significant digits or more, without an exponent.
fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().take_while(|&&limit| value.abs() < limit).count();
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A report with one sample for each (measure, unit, link, value).
    pub(super) fn report(samples: &[(&str, &str, &str, f64)]) -> Report {
        let mut report = Report::new(Setup::Mpi(MpiSetup::default()), None);
        for &(measure, unit, link, value) in samples {
            if !report.links.iter().any(|known| known.name == link) {
                let family = match link {
                    _ if link.contains("vpn") => Family::Vpn,
                    _ if link.starts_with("tcp") => Family::Plaintext,
                    _ => Family::Sectcp,
                };
                report.links.push(LinkInfo {
                    name: link.into(),
                    family,
                    description: String::new(),
                    unavailable: None,
                });
            }
            let group = if measure.starts_with("NPB") { Group::Applications } else { Group::Bandwidth };
            report.add(link, Sample::new(group, measure, unit, value));
        }
        report.judge();
        report
    }

    #[test]
    fn rounds_give_median_and_range() {
        let report = report(&[9.0, 1.0, 100.0, 3.0].map(|value| ("m", "us", "tcp", value)));
        let series = report.series("m", "tcp").unwrap();
        assert_eq!((series.median, series.min, series.max), (6.0, 1.0, 100.0));
        assert_eq!(median([3.0, 1.0, 2.0].into_iter()), Some(2.0));
        assert_eq!(median([].into_iter()), None);
    }

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!([0.1234, 1.234, 12.34, 12345.6].map(figure), ["0.123", "1.23", "12.3", "12346"]);
    }
}
