//! The link and three kernels in Kitten VMs, under each primary and channel, in the host's time.

use anyhow::Result;

use super::testbed::{ArmTestbed, ClusterPlan};
use crate::links::Family;
use crate::report::LinkInfo;
use crate::workloads::Sample;

/// The first is the base of every ratio.
pub(super) const VARIANTS: [Variant; 6] = [
    Variant { primary: "kitten", channel: "mailbox" },
    Variant { primary: "kitten", channel: "ring" },
    Variant { primary: "kitten", channel: OWN_CORES },
    Variant { primary: "linux", channel: "mailbox" },
    Variant { primary: "linux", channel: "ring" },
    Variant { primary: "linux", channel: OWN_CORES },
];
const OWN_CORES: &str = "cores";
/// Each with its number of ranks, on two nodes of two VMs: the last rank is the one that the first measures against.
const WORKLOADS: [(&str, u8); 3] = [("neighbours", 2), ("nodes", 3), ("kernels", 1)];

pub(super) struct Variant {
    primary: &'static str,
    channel: &'static str,
}

impl Variant {
    pub(super) fn name(&self) -> String {
        format!("{}-{}", self.primary, self.channel)
    }

    pub(super) fn describe(&self) -> LinkInfo {
        let description = format!("sectcp between Kitten VMs; primary {}, channel {}", self.primary, self.channel);
        LinkInfo { name: self.name(), family: Family::Sectcp, description, unavailable: None }
    }

    pub(super) fn measure(&self, testbed: &ArmTestbed) -> Result<Vec<Sample>> {
        let own_core = self.channel == OWN_CORES;
        let channel = if own_core { "ring" } else { self.channel };
        let mut description =
            format!("version = 1\nmemory_mib = 512\nprimary = '{}'\nchannel = '{channel}'\n", self.primary);
        for name in ["a", "b"] {
            description += &format!("[[vm]]\nname = '{name}'\nmemory_mib = 128\nown_core = {own_core}\n");
        }
        let plan = ClusterPlan { name: self.name(), description, up_options: &["--nodes", "2"] };
        testbed.measure_on_cluster(&plan, &WORKLOADS)
    }
}
