//! The user's choice among the workloads.

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::{Workload, WorkloadKind, apps, builtin, idle, mpich, osu, sockets, volume};
use crate::options::Options;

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
    fn add(&mut self, kind: WorkloadKind, options: &Options) -> Result<()> {
        let takes_one_rank = !kind.is_built_in() && !kind.is_of_volumes();
        ensure!(options.ranks == 1 || !takes_one_rank, "{} runs with one rank a node: drop --ranks", kind.name());
        match (kind, &options.osu, &options.npb) {
            (WorkloadKind::Memory, ..) => self.workloads.push(Box::new(builtin::Memory)),
            (WorkloadKind::Startup, ..) => self.workloads.push(Box::new(builtin::Startup)),
            (WorkloadKind::Idle, ..) => self.idle = Some(idle::program()?),
            (WorkloadKind::Osu, Some(dir), _) => self.workloads.extend(osu::find(dir)?),
            (WorkloadKind::Npb, _, Some(dir)) => self.workloads.extend(apps::find_npb(dir, &options.npb_class)?),
            (WorkloadKind::Hpcc, ..) => self.workloads.push(apps::find_hpcc()?),
            (WorkloadKind::Lammps, ..) => self.workloads.push(apps::find_lammps()?),
            (WorkloadKind::Iperf, ..) => self.workloads.push(sockets::Iperf::find(options.seconds())?),
            (WorkloadKind::Gloo, ..) => self.workloads.push(sockets::Gloo::find(options.seconds())?),
            (WorkloadKind::Mpich, ..) => {
                if let Some(prefix) = &options.mpich {
                    self.workloads.push(mpich::Mpich::find(prefix, options.seconds())?);
                }
            }
            _ if kind.is_of_volumes() => self.workloads.push(volume::Volume::of(kind, options)?),
            _ => {}
        }
        Ok(())
    }
}

pub(crate) fn select(options: &Options) -> Result<Selection> {
    let required = |kind| {
        options.workloads.contains(&kind)
            || (kind == WorkloadKind::Osu && options.osu.is_some())
            || (kind == WorkloadKind::Npb && options.npb.is_some())
            || (kind == WorkloadKind::Mpich && options.mpich.is_some())
    };
    let by_default = |kind: WorkloadKind| {
        options.workloads.is_empty() && !kind.is_of_volumes() && (kind.is_built_in() || !options.quick)
    };
    let kinds: Vec<_> =
        WorkloadKind::value_variants().iter().copied().filter(|&k| required(k) || by_default(k)).collect();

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
