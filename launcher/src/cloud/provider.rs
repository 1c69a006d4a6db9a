//! What each cloud is asked to do.

use std::fmt;
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Result;
use secmpi_proto::control::AGENT_PORT;
use serde::{Deserialize, Serialize};

/// What the guest's firewall opens: the agent's port, and those of the ranks.
pub(super) const PEER_PORTS: (u16, u16) = (AGENT_PORT, AGENT_PORT + 256);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum CloudVendor {
    /// Google Cloud, through the command gcloud
    Gcp,
    /// Microsoft Azure, through the command az
    Azure,
    /// Amazon Web Services, through the command aws
    Aws,
}

impl fmt::Display for CloudVendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Where a cluster is: all that deleting it needs.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Site {
    pub version: u64,
    pub provider: CloudVendor,
    /// `secmpi` and 12 hex digits, which every cloud takes as the name of anything.
    pub id: String,
    /// Google's project, Azure's subscription or AWS's account.
    pub account: String,
    pub location: String,
    /// AWS's bucket for the upload.
    pub bucket: Option<String>,
}

pub(super) struct LaunchOrder<'a> {
    pub disk: &'a Path,
    /// A directory for converted copies of the disk.
    pub scratch: &'a Path,
    pub machine: &'a str,
    pub nodes: u32,
    /// The addresses from which the owner connects, in CIDR notation.
    pub owner: &'a str,
}

pub(super) struct Instance {
    /// What the cloud calls it.
    pub id: String,
    pub public: Ipv4Addr,
    pub private: Ipv4Addr,
}

pub(super) trait Cloud {
    /// The account that the cloud's command uses by itself.
    fn default_account(&self) -> Result<String>;
    /// Fails unless the cloud's command is installed and has a login.
    fn check_login(&self) -> Result<()>;
    /// Checks all that can be checked without making anything, and returns the machine's number of vCPUs.
    fn check(&self, order: &LaunchOrder) -> Result<u64>;
    /// A dry run asks the cloud nothing, and returns no node.
    fn create(&self, order: &LaunchOrder) -> Result<Vec<Instance>>;
    fn console(&self, node: &Instance) -> Result<String>;
    fn delete(&self) -> Result<()>;
}

/// Goes on after a failure, so that as little as possible is left to cost money.
pub(super) fn try_all(steps: &[&dyn Fn() -> Result<()>]) -> Result<()> {
    let failures: Vec<String> =
        steps.iter().filter_map(|step| step().err()).map(|error| format!("{error:#}")).collect();
    anyhow::ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
