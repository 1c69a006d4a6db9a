//! One figure that a workload yields.

use serde::{Deserialize, Serialize};

/// The table and the plot in which a measure stands.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Group {
    Latency,
    Bandwidth,
    Collectives,
    Sockets,
    Overheads,
    Osu,
    Applications,
    Volumes,
    Noise,
    Kernels,
    Isolation,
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

/// A message size as it stands in a measure's name.
pub(super) fn size_label(bytes: u64) -> String {
    match bytes {
        0x10_0000.. => format!("{} MiB", bytes >> 20),
        0x400.. => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} B"),
    }
}
