//! The options of `secmpi image build`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use secmpi_wire::PublicKey;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Write the image to this directory
    #[arg(long, value_name = "DIR")]
    pub(super) out: PathBuf,
    /// Add this Debian package and what it depends on. Repeat it for more
    #[arg(long, value_name = "NAME")]
    pub(super) package: Vec<String>,
    /// Add a file or directory of this machine. Without /DESTINATION, a file goes to /usr/local/bin and a directory to
    /// /opt. Repeat it for more
    #[arg(long, value_name = "PATH[=/DESTINATION]")]
    pub(super) add: Vec<String>,
    /// Load this kernel module when the guest boots. Repeat it for more
    #[arg(long, value_name = "NAME")]
    pub(super) module: Vec<String>,
    /// Build in the public key of an owner, as `secmpi attest key` prints it. An image for a cloud needs this.
    /// Otherwise `secmpi vm up` names the owner when it starts the guests
    #[arg(long, value_name = "HEX")]
    pub(super) owner: Vec<PublicKey>,
    /// Run jobs as root in the guest, instead of as an unprivileged user
    #[arg(long)]
    pub(super) root_jobs: bool,
    /// Use exactly the packages that the packages.lock of an earlier image lists
    #[arg(long, value_name = "FILE", conflicts_with = "package")]
    pub(super) lock: Option<PathBuf>,
}

impl Args {
    /// In one order, so that the order of the options does not change the image.
    pub(super) fn owners(&self) -> Vec<PublicKey> {
        self.owner.iter().map(|key| (key.to_string(), *key)).collect::<BTreeMap<_, _>>().into_values().collect()
    }
}
