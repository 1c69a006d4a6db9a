//! The programs that run over the links, and the figures that each yields.

mod apps;
pub(crate) mod builtin;
pub(crate) mod idle;
mod osu;
pub(crate) mod volume;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::job::Testbed;
use crate::links::Link;
use crate::options::Options;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Kind {
    Latency,
    Bandwidth,
    Rate,
    Allreduce,
    Alltoall,
    Memory,
    Startup,
    Idle,
    Osu,
    Npb,
    Hpcc,
    Lammps,
    Volume,
    VolumeMemory,
    VolumeFiles,
}

impl Kind {
    /// These write gigabytes, so they run only by name.
    fn is_of_volumes(self) -> bool {
        matches!(self, Self::Volume | Self::VolumeMemory | Self::VolumeFiles)
    }

    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

/// The table and the plot in which a measure stands.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Group {
    Latency,
    Bandwidth,
    Collectives,
    Overheads,
    Osu,
    Applications,
    Volumes,
    Noise,
    Kernels,
}

pub(crate) struct Sample {
    pub group: Group,
    /// Such as `bandwidth 1 MiB`.
    pub measure: String,
    pub unit: String,
    pub value: f64,
    pub cpu_seconds_per_gb: Option<f64>,
}

impl Sample {
    pub(crate) fn new(group: Group, measure: impl Into<String>, unit: &str, value: f64) -> Self {
        Self { group, measure: measure.into(), unit: unit.into(), value, cpu_seconds_per_gb: None }
    }
}

/// One turn of a link: usually one MPI job. It yields samples only if its results were verified.
pub(crate) trait Workload {
    fn name(&self) -> String;

    fn runs_on(&self, link: &Link) -> bool;

    /// The user's own binary, if it is one. Those run for `--app-rounds`.
    fn foreign_program(&self) -> Option<&str> {
        None
    }

    /// Runs once on each link before the first turn, for a check that would disturb the timing.
    fn validate(&self, _testbed: &Testbed, _link: &Link) -> Result<()> {
        Ok(())
    }

    fn run(&self, testbed: &Testbed, link: &Link) -> Result<Vec<Sample>>;
}

#[derive(Default)]
pub(crate) struct Selection {
    pub workloads: Vec<Box<dyn Workload>>,
    /// The names of those that the user asked for, so that not running one is a failure.
    pub named: Vec<String>,
    /// The program that measures idle connections, if that is wanted. It needs no nodes.
    pub idle: Option<String>,
    /// Workloads that are not installed, with the reason.
    pub skipped: Vec<(String, String)>,
}

impl Selection {
    fn add(&mut self, kind: Kind, options: &Options) -> Result<()> {
        let is_foreign = matches!(kind, Kind::Osu | Kind::Npb | Kind::Hpcc | Kind::Lammps);
        ensure!(options.ranks == 1 || !is_foreign, "{} runs with one rank a node: drop --ranks", kind.name());
        match (kind, &options.osu, &options.npb) {
            (Kind::Memory, ..) => self.workloads.push(Box::new(builtin::Memory)),
            (Kind::Startup, ..) => self.workloads.push(Box::new(builtin::Startup)),
            (Kind::Idle, ..) => self.idle = Some(idle::program()?),
            (Kind::Osu, Some(dir), _) => self.workloads.extend(osu::find(dir)?),
            (Kind::Npb, _, Some(dir)) => self.workloads.extend(apps::find_npb(dir, &options.npb_class)?),
            (Kind::Hpcc, ..) => self.workloads.push(apps::find_hpcc()?),
            (Kind::Lammps, ..) => self.workloads.push(apps::find_lammps()?),
            _ if kind.is_of_volumes() => self.workloads.push(volume::Volume::of(kind, options)?),
            _ => {}
        }
        Ok(())
    }
}

pub(crate) fn select(options: &Options) -> Result<Selection> {
    let required = |kind| {
        options.workloads.contains(&kind)
            || (kind == Kind::Osu && options.osu.is_some())
            || (kind == Kind::Npb && options.npb.is_some())
    };
    let by_default = |kind: Kind| {
        options.workloads.is_empty()
            && !kind.is_of_volumes()
            && !(options.quick && matches!(kind, Kind::Hpcc | Kind::Lammps))
    };
    let kinds: Vec<_> = Kind::value_variants().iter().copied().filter(|&k| required(k) || by_default(k)).collect();

    builtin::program()?;
    let mut selection = Selection::default();
    selection.workloads.extend(builtin::Micro::of(&kinds, options.seconds()));
    for kind in kinds {
        let known = selection.workloads.len();
        match selection.add(kind, options) {
            Err(error) if required(kind) => return Err(error),
            Err(error) => selection.skipped.push((kind.name(), format!("{error:#}"))),
            Ok(()) if required(kind) => {
                selection.named.extend(selection.workloads[known..].iter().map(|one| one.name()))
            }
            Ok(()) => {}
        }
    }
    Ok(selection)
}

/// A message size as it stands in a measure's name.
fn size_label(bytes: u64) -> String {
    match bytes {
        0x10_0000.. => format!("{} MiB", bytes >> 20),
        0x400.. => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} B"),
    }
}
