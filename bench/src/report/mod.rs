//! The report of one run: its results, and the table, plots and verdicts that are made of them.

mod plot;
mod ratios;
mod results;
mod setup;
mod table;
mod targets;

use std::path::Path;

use anyhow::{Context, Result};

use self::results::GROUPS;
pub(crate) use self::results::{ISOLATION_BASE, LinkInfo, Report};
pub(crate) use self::setup::{ArmSetup, MpiSetup, Setup};

impl Report {
    pub(crate) fn judge(&mut self) {
        self.ratios = self.all_ratios();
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
}

#[cfg(test)]
mod tests {
    use super::results::figure;
    use super::*;
    use crate::links::Family;
    use crate::workloads::{Group, Sample};

    pub(super) const JUDGED: &str = "sectcp-default";

    /// A report with one sample for each (measure, unit, link, value).
    pub(super) fn report(samples: &[(&str, &str, &str, f64)]) -> Report {
        let mut report = Report::new(Setup::Mpi(MpiSetup::default()), None);
        report.judged = JUDGED.into();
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
    }

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!([0.1234, 1.234, 12.34, 12345.6].map(figure), ["0.123", "1.23", "12.3", "12346"]);
    }
}
