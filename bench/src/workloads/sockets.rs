//! Programs with sockets of their own, which take the private network in a job: iperf3, and PyTorch's gloo.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::sample::size_label;
use super::{Group, Sample, Workload};
use crate::job::Testbed;
use crate::links::Link;
use crate::statistics::median;
use crate::{install, shell};

pub(crate) const STREAM: &str = "iperf3, one stream";
pub(crate) const LOADED_ROUND_TRIP: &str = "ping beside iperf3";

const GLOO_SIZES: [u64; 2] = [64 << 10, 16 << 20];

/// Runs a script on each node, with the first node's address before its other arguments. Returns its output, and the
/// bytes that the link has counted.
fn run(testbed: &Testbed, link: &Link, script: &str, arguments: &[String]) -> Result<(String, u64)> {
    let start = ["sh", "-c", script, "sh", link.first_address(&testbed.nodes)].map(String::from);
    let job = testbed.run(link, &[&start, arguments].concat())?;
    Ok((job.stdout, job.link_bytes))
}

fn ensure_crossed(payload: u64, counted: u64) -> Result<()> {
    ensure!(counted >= payload, "it moved {payload} bytes, the link only {counted}: they took another path");
    Ok(())
}

pub(super) struct Iperf {
    /// iperf3 takes whole seconds.
    seconds: u64,
}

impl Iperf {
    pub(super) fn find(seconds: f64) -> Result<Box<dyn Workload>> {
        install::which(Path::new("iperf3")).context("it needs the Debian package iperf3")?;
        install::which(Path::new("ping")).context("it needs the Debian package iputils-ping")?;
        Ok(Box::new(Self { seconds: seconds.ceil() as u64 }))
    }
}

impl Workload for Iperf {
    fn name(&self) -> String {
        "iperf3".into()
    }

    fn runs_on(&self, link: &Link) -> bool {
        link.carries_sockets()
    }

    fn run(&self, testbed: &Testbed, link: &Link) -> Result<Vec<Sample>> {
        let (output, counted) = run(testbed, link, include_str!("iperf.sh"), &[self.seconds.to_string()])?;
        let (report, pings) = output.split_once("\n}\n").with_context(|| shell::tail(&output))?;
        let report: serde_json::Value = serde_json::from_str(&format!("{report}}}"))?;
        let received = &report["end"]["sum_received"];
        let bytes = received["bytes"].as_u64().context("iperf3 reported no bytes")?;
        let seconds = received["seconds"].as_f64().context("iperf3 reported no time")?;
        ensure_crossed(bytes, counted)?;
        let round_trip = median_round_trip(pings).context("no ping was answered")?;
        Ok(vec![
            Sample::new(Group::Sockets, STREAM, "MB/s", bytes as f64 / 1e6 / seconds),
            Sample::new(Group::Sockets, LOADED_ROUND_TRIP, "ms", round_trip),
        ])
    }
}

/// In milliseconds, from the output of `ping`.
fn median_round_trip(output: &str) -> Option<f64> {
    let times = output.split_whitespace().filter_map(|word| word.strip_prefix("time=")?.parse().ok());
    median(times)
}

pub(super) struct Gloo {
    python: String,
    seconds: f64,
}

impl Gloo {
    pub(super) fn find(seconds: f64) -> Result<Box<dyn Workload>> {
        let python = install::which(Path::new("python3"))?;
        let mut import = std::process::Command::new(&python);
        import.args(["-c", "import torch.distributed"]);
        let advice = || {
            format!(
                "{python} lacks PyTorch: put a python3 that has it first on PATH, such as Debian's with python3-torch"
            )
        };
        shell::output(import).with_context(advice)?;
        Ok(Box::new(Self { python, seconds }))
    }
}

impl Workload for Gloo {
    fn name(&self) -> String {
        "gloo".into()
    }

    fn runs_on(&self, link: &Link) -> bool {
        link.carries_sockets()
    }

    fn run(&self, testbed: &Testbed, link: &Link) -> Result<Vec<Sample>> {
        testbed.nodes.write("gloo.py", include_str!("gloo.py"))?;
        let script = r#"address=$1 python=$2; shift 2
            GLOO_SOCKET_IFNAME=$SECMPI_BENCH_DEVICE exec "$python" gloo.py "$address" "$OMPI_COMM_WORLD_RANK" "$@""#;
        let mut arguments = vec![self.python.clone(), self.seconds.to_string()];
        arguments.extend(GLOO_SIZES.map(|size| size.to_string()));
        let (output, counted) = run(testbed, link, script, &arguments)?;

        let rows: Vec<(u64, u64, f64)> = output.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        ensure!(rows.len() == GLOO_SIZES.len(), "it reported {} sizes:\n{}", rows.len(), shell::tail(&output));
        ensure_crossed(rows.iter().map(|(size, steps, _)| size * steps).sum(), counted)?;
        let sample = |(size, steps, seconds): (u64, u64, f64)| {
            let measure = format!("gloo allreduce {}", size_label(size));
            Sample::new(Group::Sockets, measure, "us", seconds * 1e6 / steps as f64)
        };
        Ok(rows.into_iter().map(sample).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_round_trip_is_the_median_of_the_answers() {
        let answer = |time| format!("64 bytes from 198.19.1.1: icmp_seq=1 ttl=64 time={time} ms\n");
        assert_eq!(median_round_trip(&["9.5", "0.031", "120"].map(answer).concat()), Some(9.5));
        assert_eq!(median_round_trip("3 packets transmitted, 0 received, time 2003ms"), None);
    }
}
