//! One host of a job, and the limits on hosts.

use serde::Serialize;

/// The most hosts in one job.
pub(super) const MAX_HOSTS: usize = 100_000;
/// The most slots on one host.
pub(super) const MAX_SLOTS: u32 = 65_535;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub(crate) struct Host {
    /// A name, or an address without brackets. It never starts with `-`, nor holds anything special to a shell.
    pub(crate) host: String,
    /// `None` leaves it to mpirun, which counts the host's cores.
    pub(crate) slots: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) max_slots: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) user: Option<String>,
}
