//! The binaries and the directory of an Arm benchmark, and the clusters that it makes there.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::options::Options;
use crate::workloads::{Group, Sample};
use crate::{install, shell};

/// `bench/kitten` may print this after its figures.
pub(super) const LAST_LINE: &str = "end";
/// Its input ends when this process does, however that happens. It then takes down any cluster that is left, and removes
/// the directory. Its arguments are the path of `secmpi` and the directory.
const SWEEP: &str = r#"
    read -r _
    for cluster in "$2"/*/; do
        [ -d "$cluster" ] && "$1" vm down --cluster "$cluster"
    done
    rm -rf "$2"
"#;

pub(super) struct ArmTestbed<'a> {
    pub options: &'a Options,
    secmpi: String,
    /// The path of `bench/kitten`.
    pub program: String,
    hafnium: String,
    pub kitten: String,
    pub directory: TempDir,
    /// Runs [`SWEEP`].
    _sweeper: Child,
}

pub(super) struct ClusterPlan {
    pub name: String,
    /// The text for `secmpi vm up --description`.
    pub description: String,
    pub up_options: &'static [&'static str],
}

impl<'a> ArmTestbed<'a> {
    pub(super) fn new(options: &'a Options) -> Result<Self> {
        let binary = |given: &Option<PathBuf>, flags: &str| {
            let path = given.as_deref().with_context(|| format!("--arm needs your binary in {flags}"))?;
            ensure!(path.is_file(), "{} is not a file: correct {flags}", path.display());
            install::absolute(path)
        };
        let hafnium = binary(&options.hafnium, "--hafnium or HAFNIUM_IMAGE")?;
        let kitten = binary(&options.kitten, "--kitten or KITTEN_IMAGE")?;
        let program = install::find("lib/secmpi/arm/kitten-bench").context("--arm needs what `make arm` builds")?;
        let secmpi = install::find("bin/secmpi")?;
        let directory = TempDir::with_prefix("secmpi-bench-").context("cannot make a temporary directory")?;
        let mut sweeper = Command::new("sh");
        sweeper.args(["-c", SWEEP, "sweeper", &secmpi]).arg(directory.path()).process_group(0);
        let _sweeper = sweeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { options, secmpi, program, hafnium, kitten, directory, _sweeper })
    }

    /// Boots a cluster, runs each workload on its number of ranks, and takes the cluster down. Only one runs at a time,
    /// since even an idle one takes the host's time.
    pub(super) fn measure_on_cluster(&self, plan: &ClusterPlan, workloads: &[(&str, u8)]) -> Result<Vec<Sample>> {
        let cluster = self.directory.path().join(&plan.name);
        self.boot(&cluster, plan)?;
        let samples: Result<Vec<_>> =
            workloads.iter().map(|&(workload, ranks)| self.run_job(&cluster, workload, ranks)).collect();
        shell::output(self.secmpi(&["vm", "down"], &cluster))?;
        Ok(samples?.into_iter().flatten().collect())
    }

    fn boot(&self, cluster: &Path, plan: &ClusterPlan) -> Result<()> {
        let description = cluster.with_extension("toml");
        std::fs::write(&description, &plan.description)
            .with_context(|| format!("cannot write {}", description.display()))?;
        let mut up = self.secmpi(&["vm", "up"], cluster);
        up.args(["--platform", "hafnium", "--hafnium", &self.hafnium, "--kitten", &self.kitten]);
        up.args(plan.up_options).arg("--description").arg(description);
        shell::output(up).map(drop)
    }

    fn run_job(&self, cluster: &Path, workload: &str, ranks: u8) -> Result<Vec<Sample>> {
        let mut run = self.secmpi(&["run"], cluster);
        run.args(["-np", &ranks.to_string(), &self.program, workload, &self.options.seconds().to_string()]);
        let samples = parse_figures(&shell::output(run)?)?;
        ensure!(!samples.is_empty(), "{workload} gave no figures");
        Ok(samples)
    }

    fn secmpi(&self, words: &[&str], cluster: &Path) -> Command {
        let mut command = shell::within(self.options.timeout, &self.secmpi);
        command.args(words).arg("--cluster").arg(cluster);
        // If this process is killed, a job would otherwise go on waiting for nodes that the sweeper has taken down.
        let end_with_parent = || {
            // SAFETY: this request takes a signal's number, and no pointer.
            let status = unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM) };
            if status == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
        };
        // SAFETY: between fork and exec, the closure makes only a system call.
        unsafe { command.pre_exec(end_with_parent) };
        command
    }
}

/// The output of `bench/kitten`.
pub(super) fn parse_figures(output: &str) -> Result<Vec<Sample>> {
    output.lines().take_while(|&line| line != LAST_LINE).map(parse).collect()
}

fn parse(line: &str) -> Result<Sample> {
    let [group, measure, unit, value] = line.split(';').collect::<Vec<_>>()[..] else { bail!("it printed {line:?}") };
    let group = serde_json::from_value::<Group>(group.into())?;
    Ok(Sample::new(group, measure, unit, value.parse()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_figures_are_taken() {
        let sample = parse("noise;longest detour;us;12.5").unwrap();
        assert!(sample.group == Group::Noise && (&*sample.measure, sample.value) == ("longest detour", 12.5));
        for line in ["noise;detours;us", "noise;detours;us;many", "other;detours;us;1"] {
            assert!(parse(line).is_err(), "{line}");
        }
    }
}
