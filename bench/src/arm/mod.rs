//! `secmpi bench --arm`: what isolation costs on an emulated Arm node, and the link between its VMs.

mod isolation;
mod links;
mod testbed;

use anyhow::Result;

use self::isolation::Placement;
use self::testbed::ArmTestbed;
use crate::options::Options;
use crate::report::{ArmSetup, ISOLATION_BASE, Report, Setup};
use crate::workloads::Sample;

pub(crate) fn run(options: &Options) -> Result<Report> {
    let testbed = ArmTestbed::new(options)?;
    let base = if options.isolation_only { ISOLATION_BASE.into() } else { links::VARIANTS[0].name() };
    let mut report = Report::new(Setup::Arm(ArmSetup::of(options)?), Some(base));

    report.links.extend(isolation::PLACEMENTS.iter().map(Placement::describe));
    for round in 0..options.rounds() {
        for placement in &isolation::PLACEMENTS {
            take_turn(&mut report, options, round, &placement.name(), || placement.measure(&testbed));
        }
    }
    if options.isolation_only {
        return Ok(report);
    }

    report.links.extend(links::VARIANTS.iter().map(links::Variant::describe));
    for round in 0..options.rounds() {
        // These figures are in the host's time, so each round begins with another variant.
        for variant in links::VARIANTS.iter().cycle().skip(round).take(links::VARIANTS.len()) {
            take_turn(&mut report, options, round, &variant.name(), || variant.measure(&testbed));
        }
    }
    Ok(report)
}

/// Adds the figures of one row of the tables, unless that row has failed before.
fn take_turn(
    report: &mut Report,
    options: &Options,
    round: usize,
    row: &str,
    measure: impl FnOnce() -> Result<Vec<Sample>>,
) {
    if report.has_failed("arm", row) {
        return;
    }
    eprintln!("round {} of {}: {row}", round + 1, options.rounds());
    match measure() {
        Ok(samples) => samples.into_iter().for_each(|sample| report.add(row, sample)),
        Err(error) => report.fail("arm", Some(row), format!("{error:#}")),
    }
}
