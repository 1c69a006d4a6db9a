//! Where the builder puts what the guest's init reads.

pub(crate) const AGENT: &str = "/opt/secmpi/bin/secmpi-agent";
pub(crate) const FIREWALL: &str = "/etc/secmpi-guest/firewall.nft";
pub(crate) const DHCP_SCRIPT: &str = "/etc/secmpi-guest/dhcp.sh";
/// Owners' keys in hex, one a line. If it is empty the host names the owner.
pub(crate) const OWNERS: &str = "/etc/secmpi-guest/owners";
/// The name of the user that jobs run as.
pub(crate) const JOB_USER: &str = "/etc/secmpi-guest/job-user";
/// The archive's last file: without it, unpacking ran out of memory.
pub(crate) const END_MARK: &str = "/etc/secmpi-guest/complete";

/// On the kernel's command line when the image's own firmware boots it. That is measured, so the host cannot make
/// such a guest take itself for one on a cloud.
pub(crate) const DIRECT_BOOT: &str = "secmpi.boot=direct";

/// Lists of kernel module files, in the order of loading: for every guest, under SEV-SNP, and on a cloud.
pub(crate) const MODULES_ALWAYS: &str = "/etc/secmpi-guest/modules.always";
pub(crate) const MODULES_SNP: &str = "/etc/secmpi-guest/modules.snp";
pub(crate) const MODULES_CLOUD: &str = "/etc/secmpi-guest/modules.cloud";
