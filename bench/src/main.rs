//! `secmpi bench`: runs the same MPI programs over plaintext, sectcp and VPN links, and compares them.

mod arm;
mod install;
mod job;
mod links;
mod nodes;
mod options;
mod relay;
mod report;
mod schedule;
mod shell;
mod stack;
mod statistics;
mod variant;
mod workloads;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::job::Testbed;
use crate::options::Options;

fn main() -> ExitCode {
    run(&Options::parse()).unwrap_or_else(|error| {
        eprintln!("secmpi bench: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(options: &Options) -> Result<ExitCode> {
    if options.relay {
        return relay::run(options.delay.unwrap_or(0.0), options.loss.unwrap_or(0.0)).map(|()| ExitCode::SUCCESS);
    }
    if !options.worker.is_empty() {
        return workloads::volume::worker::run(&options.worker).map(|()| ExitCode::SUCCESS);
    }
    let report = if options.arm {
        make_output(options)?;
        arm::run(options)?
    } else {
        let (links, workloads) = (links::select(options)?, workloads::select(options)?);
        make_output(options)?;
        schedule::run(&Testbed::start(options)?, &links, &workloads, options)?
    };
    report.write(&options.output)?;
    print!("{}", report.table());
    eprintln!("Wrote bench.json and the plots to {}", options.output.display());
    Ok(if report.failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Comes before the runs, so that a bad directory costs no measurements.
fn make_output(options: &Options) -> Result<()> {
    std::fs::create_dir_all(&options.output)
        .with_context(|| format!("cannot create {}: choose another --output", options.output.display()))
}
