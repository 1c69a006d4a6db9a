//! The workloads of our own MPI program, bench/mpi.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::sample::size_label;
use super::{Group, Sample, Workload, WorkloadKind};
use crate::install;
use crate::job::{Finished, Testbed};
use crate::links::Link;

pub(crate) const MEMORY: &str = "memory";
pub(crate) const MEMORY_AFTER: &str = "memory at 10x messages";
pub(crate) const STARTUP: &str = "start-up";

const TESTS: [(WorkloadKind, &[&str]); 5] = [
    (WorkloadKind::Latency, &["8"]),
    (WorkloadKind::Rate, &["8"]),
    (WorkloadKind::Bandwidth, &["64k", "1m", "4m"]),
    (WorkloadKind::Allreduce, &["8", "64k"]),
    (WorkloadKind::Alltoall, &["8", "64k"]),
];

pub(crate) fn program() -> Result<String> {
    install::find("libexec/secmpi/secmpi-bench-mpi")
}

#[derive(Deserialize)]
struct Header {
    library: String,
    cores: Vec<i64>,
}

#[derive(Deserialize)]
pub(super) struct Row {
    pub test: String,
    pub size: u64,
    pub value: f64,
    pub unit: String,
    /// Payload that had to cross the link.
    bytes: u64,
    cpu_seconds: Option<f64>,
    before: Option<f64>,
}

/// Accepts a job's rows only if it ran on the right library and cores, and its data crossed the link.
pub(super) fn parse(job: &Finished, wanted: &str, cores: &[u32]) -> Result<Vec<Row>> {
    // UCX logs to standard output too.
    let mut lines = job.stdout.lines().filter(|line| line.starts_with('{'));
    let header: Header = serde_json::from_str(lines.next().context("the ranks printed nothing")?)?;
    let library = &header.library;
    ensure!(library.contains(wanted), "the ranks loaded {library}, but their launcher is of {wanted}");
    ensure!(
        header.cores.iter().copied().eq(cores.iter().map(|&core| i64::from(core))),
        "the ranks ran on cores {:?}, not {cores:?}",
        header.cores
    );
    let rows = lines.map(serde_json::from_str).collect::<Result<Vec<Row>, _>>()?;
    let (payload, counted) = (rows.iter().map(|row| row.bytes).sum::<u64>(), job.link_bytes);
    ensure!(counted >= payload, "the ranks moved {payload} bytes, the link only {counted}: they took another path");
    Ok(rows)
}

fn run(testbed: &Testbed, link: &Link, seconds: f64, tests: &[String]) -> Result<(Vec<Row>, f64)> {
    let job = testbed.run(link, &[&[program()?, "--seconds".into(), seconds.to_string()], tests].concat())?;
    let rows = parse(&job, &format!("v{}", testbed.stack.version), &testbed.cores)?;
    ensure!(rows.len() == tests.len(), "the ranks reported {} of {} tests", rows.len(), tests.len());
    Ok((rows, job.seconds))
}

/// A short job that shows whether a link works.
pub(crate) fn probe(testbed: &Testbed, link: &Link) -> Result<()> {
    run(testbed, link, 0.001, &["bandwidth:64k".into()]).map(drop)
}

/// All timed patterns in one job, which spares a start-up for each.
pub(super) struct Micro {
    seconds: f64,
    tests: Vec<String>,
}

impl Micro {
    pub(super) fn of(kinds: &[WorkloadKind], seconds: f64) -> Option<Box<dyn Workload>> {
        let chosen = TESTS.iter().filter(|(kind, _)| kinds.contains(kind));
        let tests: Vec<_> =
            chosen.flat_map(|(kind, sizes)| sizes.iter().map(|size| format!("{}:{size}", kind.name()))).collect();
        (!tests.is_empty()).then(|| Box::new(Self { seconds, tests }) as _)
    }
}

impl Workload for Micro {
    fn name(&self) -> String {
        "built-in".into()
    }

    fn runs_on(&self, _link: &Link) -> bool {
        true
    }

    fn is_worth_more_rounds(&self) -> bool {
        true
    }

    fn run(&self, testbed: &Testbed, link: &Link) -> Result<Vec<Sample>> {
        let sample = |row: Row| {
            let group = match row.test.as_str() {
                "latency" | "rate" => Group::Latency,
                "bandwidth" => Group::Bandwidth,
                _ => Group::Collectives,
            };
            let cpu = row.cpu_seconds.filter(|_| group == Group::Bandwidth);
            Sample {
                cpu_seconds_per_gb: cpu.map(|seconds| seconds * 1e9 / row.bytes as f64),
                ..Sample::new(group, format!("{} {}", row.test, size_label(row.size)), &row.unit, row.value)
            }
        };
        Ok(run(testbed, link, self.seconds, &self.tests)?.0.into_iter().map(sample).collect())
    }
}

/// A job of its own, so that no other test's buffers are counted.
pub(super) struct Memory;

impl Workload for Memory {
    fn name(&self) -> String {
        MEMORY.into()
    }

    fn runs_on(&self, link: &Link) -> bool {
        !link.is_tunnel()
    }

    fn run(&self, testbed: &Testbed, link: &Link) -> Result<Vec<Sample>> {
        let row = run(testbed, link, 1.0, &["memory:32k".into()])?.0.remove(0);
        let before = row.before.context("the memory test gave one reading")?;
        let sample = |measure, kib: f64| Sample::new(Group::Overheads, measure, "MiB", kib / 1024.0);
        Ok(vec![sample(MEMORY, before), sample(MEMORY_AFTER, row.value)])
    }
}

/// The whole life of a job that connects its ranks and does nothing else.
pub(super) struct Startup;

impl Workload for Startup {
    fn name(&self) -> String {
        STARTUP.into()
    }

    fn runs_on(&self, link: &Link) -> bool {
        !link.is_tunnel()
    }

    fn run(&self, testbed: &Testbed, link: &Link) -> Result<Vec<Sample>> {
        Ok(vec![Sample::new(Group::Overheads, STARTUP, "s", run(testbed, link, 1.0, &[])?.1)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(link_bytes: u64) -> Finished {
        let stdout = r#"[1.0] UCX WARN something
{"library":"Open MPI v4.1.4","cores":[0,1]}
{"test":"latency","size":8,"value":9.5,"unit":"us","bytes":8000,"cpu_seconds":0.6}"#;
        Finished { stdout: stdout.into(), seconds: 1.0, link_bytes }
    }

    #[test]
    fn a_run_counts_only_on_the_right_link_library_and_cores() {
        assert_eq!(parse(&job(8000), "4.1.4", &[0, 1]).unwrap()[0].value, 9.5);
        let refusal = |job, version, cores| parse(&job, version, cores).err().unwrap().to_string();
        assert!(refusal(job(7999), "4.1.4", &[0, 1]).contains("another path"));
        assert!(refusal(job(8000), "5.0.11", &[0, 1]).contains("loaded Open MPI v4.1.4"));
        assert!(refusal(job(8000), "4.1.4", &[0, 2]).contains("ran on cores"));
    }
}
