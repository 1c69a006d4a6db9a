//! `secmpi bench --arm`: the link and three kernels in emulated Kitten VMs, under each primary and channel.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::links::Family;
use crate::options::Options;
use crate::report::{ArmSetup, LinkInfo, Report, Setup};
use crate::workloads::{Group, Sample};
use crate::{install, shell};

/// The first is the base of every ratio.
const VARIANTS: [Variant; 6] = [
    Variant { primary: "kitten", channel: "mailbox" },
    Variant { primary: "kitten", channel: "ring" },
    Variant { primary: "kitten", channel: OWN_CORES },
    Variant { primary: "linux", channel: "mailbox" },
    Variant { primary: "linux", channel: "ring" },
    Variant { primary: "linux", channel: OWN_CORES },
];
const OWN_CORES: &str = "cores";
/// Each with its number of ranks, on two nodes of two VMs: the last rank is the one that the first measures against.
const WORKLOADS: [(&str, &str); 3] = [("neighbours", "2"), ("nodes", "3"), ("kernels", "1")];

struct Variant {
    primary: &'static str,
    channel: &'static str,
}

struct Bench<'a> {
    options: &'a Options,
    secmpi: String,
    program: String,
    binaries: [String; 2],
    /// A cluster ends with its directory.
    directory: TempDir,
    /// Removes the directory once this process is gone, however it ends.
    _sweeper: Child,
}

impl Variant {
    fn name(&self) -> String {
        format!("{}-{}", self.primary, self.channel)
    }

    fn describe(&self) -> LinkInfo {
        let description = format!("sectcp between Kitten VMs; primary {}, channel {}", self.primary, self.channel);
        LinkInfo { name: self.name(), family: Family::Sectcp, description, unavailable: None }
    }
}

pub(crate) fn run(options: &Options) -> Result<Report> {
    let bench = Bench::new(options)?;
    let mut report = Report::new(Setup::Arm(ArmSetup::of(options)?), Some(VARIANTS[0].name()));
    report.links.extend(VARIANTS.iter().map(Variant::describe));
    for round in 0..options.rounds() {
        for variant in VARIANTS.iter().cycle().skip(round).take(VARIANTS.len()) {
            if !report.has_failed("arm", &variant.name()) {
                eprintln!("round {} of {}: {}", round + 1, options.rounds(), variant.name());
                match bench.take_turn(variant) {
                    Ok(samples) => samples.into_iter().for_each(|sample| report.add(&variant.name(), sample)),
                    Err(error) => report.fail("arm", Some(&variant.name()), format!("{error:#}")),
                }
            }
        }
    }
    Ok(report)
}

impl<'a> Bench<'a> {
    fn new(options: &'a Options) -> Result<Self> {
        let binary = |given: &Option<PathBuf>, flags: &str| {
            let path = given.as_deref().with_context(|| format!("--arm needs your binary in {flags}"))?;
            ensure!(path.is_file(), "{} is not a file: correct {flags}", path.display());
            install::absolute(path)
        };
        let hafnium = binary(&options.hafnium, "--hafnium or HAFNIUM_IMAGE")?;
        let kitten = binary(&options.kitten, "--kitten or KITTEN_IMAGE")?;
        let program = install::find("lib/secmpi/arm/kitten-bench").context("--arm needs what `make arm` builds")?;
        let directory = TempDir::with_prefix("secmpi-bench-").context("cannot make a temporary directory")?;
        let mut sweeper = Command::new("sh");
        sweeper.args(["-c", r#"read -r _; rm -rf "$0""#]).arg(directory.path()).process_group(0);
        let _sweeper = sweeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self {
            options,
            secmpi: install::find("bin/secmpi")?,
            program,
            binaries: [hafnium, kitten],
            directory,
            _sweeper,
        })
    }

    /// Only one cluster runs at a time, since even an idle one takes the host's time.
    fn take_turn(&self, variant: &Variant) -> Result<Vec<Sample>> {
        let cluster = self.directory.path().join(variant.name());
        self.make(&cluster, variant)?;
        let measure = |(workload, ranks): (&str, &str)| {
            let mut run = self.secmpi(&["run"], &cluster);
            run.args(["-np", ranks, &self.program, workload, &self.options.seconds().to_string()]);
            let samples = shell::output(run)?.lines().map(parse).collect::<Result<Vec<_>>>()?;
            ensure!(!samples.is_empty(), "{workload} gave no figures");
            Ok(samples)
        };
        let samples = WORKLOADS.into_iter().map(measure).collect::<Result<Vec<_>>>();
        shell::output(self.secmpi(&["vm", "down"], &cluster))?;
        Ok(samples?.into_iter().flatten().collect())
    }

    fn make(&self, cluster: &Path, Variant { primary, channel }: &Variant) -> Result<()> {
        let (description, owns) = (cluster.with_extension("toml"), *channel == OWN_CORES);
        let vms = ["a", "b"].map(|name| format!("[[vm]]\nname = '{name}'\nmemory_mib = 128\nown_core = {owns}\n"));
        let channel = if owns { "ring" } else { channel };
        let node = format!("version = 1\nmemory_mib = 512\nprimary = '{primary}'\nchannel = '{channel}'\n");
        std::fs::write(&description, node + &vms.concat())?;
        let (mut up, [hafnium, kitten]) = (self.secmpi(&["vm", "up"], cluster), &self.binaries);
        up.args(["--platform", "hafnium", "--nodes", "2", "--hafnium", hafnium, "--kitten", kitten]);
        up.arg("--description").arg(description);
        shell::output(up).map(drop)
    }

    fn secmpi(&self, words: &[&str], cluster: &Path) -> Command {
        let mut command = shell::within(self.options.timeout, &self.secmpi);
        command.args(words).arg("--cluster").arg(cluster);
        command
    }
}

/// A line of `bench/kitten`.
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
