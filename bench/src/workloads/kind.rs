//! The names that `--workloads` takes.

use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum WorkloadKind {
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
    Iperf,
    Gloo,
    Mpich,
    Volume,
    VolumeMemory,
    VolumeFiles,
}

impl WorkloadKind {
    /// These need no program but secmpi's own.
    pub(super) fn is_built_in(self) -> bool {
        use WorkloadKind::{Allreduce, Alltoall, Bandwidth, Idle, Latency, Memory, Rate, Startup};
        matches!(self, Latency | Bandwidth | Rate | Allreduce | Alltoall | Memory | Startup | Idle)
    }

    /// These write gigabytes, so they run only by name.
    pub(super) fn is_of_volumes(self) -> bool {
        matches!(self, Self::Volume | Self::VolumeMemory | Self::VolumeFiles)
    }

    pub(super) fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}
