//! The options of `secmpi image build`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use secmpi_wire::PublicKey;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Write the image to this directory
    #[arg(long, value_name = "DIR")]
    pub(super) out: PathBuf,
    /// Add a Debian package and what it depends on
    #[arg(long, value_name = "NAME")]
    pub(super) package: Vec<String>,
    /// Add a file (to /usr/local/bin) or a directory (to /opt), or put it at /DESTINATION
    #[arg(long, value_name = "PATH[=/DESTINATION]")]
    pub(super) add: Vec<String>,
    /// Load this kernel module at boot
    #[arg(long, value_name = "NAME")]
    pub(super) module: Vec<String>,
    /// Build an owner's public key in, as clouds need; without one, `secmpi vm up` names the owner
    #[arg(long, value_name = "HEX")]
    pub(super) owner: Vec<PublicKey>,
    /// Run jobs as root in the guest
    #[arg(long)]
    pub(super) root_jobs: bool,
    /// Use exactly the packages in an earlier image's packages.lock
    #[arg(long, value_name = "FILE", conflicts_with = "package")]
    pub(super) lock: Option<PathBuf>,
}

impl Args {
    /// In one order, so that the order of the options does not change the image.
    pub(super) fn owners(&self) -> Vec<PublicKey> {
        self.owner.iter().map(|key| (key.to_string(), *key)).collect::<BTreeMap<_, _>>().into_values().collect()
    }
}
