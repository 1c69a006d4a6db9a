//! The agent's settings, from its flags and its configuration file.

use std::net::{Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use secmpi_attest::Start;
use secmpi_proto::control::AGENT_PORT;
use secmpi_proto::plan::PortRange;
use secmpi_sandbox::User;
use secmpi_wire::PublicKey;
use serde::Deserialize;

const DEFAULT_FILE: &str = "/etc/secmpi/agent.toml";
const VERSION: u32 = 1;
const STANDING_PORTS: PortRange = PortRange { first: AGENT_PORT + 1, last: AGENT_PORT + 256 };

#[derive(clap::Args)]
pub(crate) struct ServeArgs {
    /// Read settings from this file. Options on the command line override it [default: /etc/secmpi/agent.toml, if it
    /// exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// State that a measured image started this agent at boot, before anything else could run. Only such a node can
    /// reach the level `confidential`
    #[arg(long)]
    at_boot: bool,
    #[command(flatten)]
    flags: Standing,
}

/// Each flag is also a key of the configuration file.
#[derive(clap::Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Standing {
    #[arg(skip)]
    #[serde(rename = "version")]
    _version: u32,
    /// Accept jobs from the owner of this public key, which `secmpi attest key` prints. Repeat it for more owners
    #[arg(long = "owner", value_name = "KEY")]
    owners: Vec<PublicKey>,
    /// Listen at this address for owners and for the other nodes of a job [default: [::]:7420]
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,
    /// Run jobs as this user. It is required if the agent runs as root
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Let ranks listen on this range of TCP ports [default: 7421-7676]
    #[arg(long, value_name = "FIRST-LAST")]
    ports: Option<String>,
    /// Use this TPM, such as device:PATH or swtpm:host=H,port=N [default: /dev/tpmrm0, if it exists]
    #[arg(long, value_name = "TCTI")]
    tpm: Option<String>,
    /// Use this mpirun unless a job names another [default: the one in PATH]
    #[arg(long, value_name = "PATH")]
    mpirun: Option<PathBuf>,
    /// Make each job's private directory below this one [default: a directory in memory]
    #[arg(long, value_name = "DIR")]
    runtime_dir: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct SessionArgs {
    /// Obey this public key
    #[arg(long, value_name = "KEY")]
    owner: PublicKey,
    /// Use this TPM [default: /dev/tpmrm0, if it exists]
    #[arg(long, value_name = "TCTI", env = "SECMPI_TPM")]
    tpm: Option<String>,
    /// Listen within these ports if port 7420 is taken
    #[arg(long, value_name = "FIRST-LAST")]
    pub ports: Option<PortRange>,
    /// Go on when the login ends
    #[arg(long)]
    pub background: bool,
    /// Say where the agent listens, and await the owner there
    #[arg(long)]
    pub announce: bool,
    /// With --announce, wait this long for the owner. An owner who cannot reach the port has to wait for a login, which
    /// can be slow
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    pub patience: u64,
}

pub(crate) struct Settings {
    pub owners: Vec<PublicKey>,
    /// Where a standing agent listens. An agent that serves one session has none.
    pub listen: Option<SocketAddr>,
    pub start: Start,
    pub user: User,
    pub ports: Option<PortRange>,
    pub tpm: Option<String>,
    pub mpirun: Option<PathBuf>,
    pub runtime_dir: Option<PathBuf>,
}

impl ServeArgs {
    pub fn settings(self) -> Result<Settings> {
        let path = self.config.or_else(|| Some(PathBuf::from(DEFAULT_FILE)).filter(|path| path.exists()));
        let (flags, file) = (self.flags, path.as_deref().map(read_file).transpose()?.unwrap_or_default());
        let owners = if flags.owners.is_empty() { file.owners } else { flags.owners };
        ensure!(!owners.is_empty(), "this agent has no owner: give --owner KEY, or list `owners` in {DEFAULT_FILE}");
        let user = flags.user.or(file.user);
        ensure!(
            user.is_some() || !rustix::process::geteuid().is_root(),
            "jobs would run as root: name their user with --user NAME, or `user` in {DEFAULT_FILE}"
        );
        let ports = flags.ports.or(file.ports).map_or(Ok(STANDING_PORTS), |text| text.parse());
        Ok(Settings {
            owners,
            listen: flags.listen.or(file.listen).or(Some((Ipv6Addr::UNSPECIFIED, AGENT_PORT).into())),
            start: if self.at_boot { Start::AtBoot } else { Start::AfterBoot },
            user: user.map_or_else(|| Ok(User::current()), |name| User::named(&name))?,
            ports: Some(ports.map_err(|error| anyhow!(error))?),
            tpm: flags.tpm.or(file.tpm),
            mpirun: flags.mpirun.or(file.mpirun),
            runtime_dir: flags.runtime_dir.or(file.runtime_dir),
        })
    }
}

impl SessionArgs {
    pub fn settings(self) -> Settings {
        let Self { owner, tpm, .. } = self;
        Settings {
            owners: vec![owner],
            listen: None,
            start: Start::AfterBoot,
            user: User::current(),
            ports: None,
            tpm,
            mpirun: None,
            runtime_dir: None,
        }
    }
}

fn read_file(path: &Path) -> Result<Standing> {
    let text = secmpi_config::read_text(path)?;
    parse(&text).with_context(|| format!("cannot use {}", path.display()))
}

fn parse(text: &str) -> Result<Standing> {
    Ok(secmpi_config::versioned_toml(text, VERSION)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_needs_its_version_and_known_keys() {
        let owner = PublicKey([7; 32]);
        assert_eq!(parse(&format!("version = 1\nowners = ['{owner}']")).unwrap().owners, [owner]);
        let refusal = |text| parse(text).err().unwrap().to_string();
        assert!(refusal("user = 'job'").contains("version = 1"));
        assert!(refusal("version = 2\nnew = 1").contains("upgrade secmpi"));
        assert!(refusal("version = 1\nowner = 'x'").contains("unknown field"));
        assert!(refusal("version = 1\nowners = ['x']").contains("64 hexadecimal digits"));
    }

    #[test]
    fn an_agent_needs_an_owner_and_runs_no_job_as_root_by_default() {
        let settings = |text: &str| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            ServeArgs { config: Some(file.path().into()), at_boot: false, flags: Standing::default() }.settings()
        };
        assert!(settings("version = 1").err().unwrap().to_string().contains("has no owner"));
        let refusal = settings(&format!("version = 1\nowners = ['{}']", PublicKey([7; 32]))).err();
        let as_root = refusal.is_some_and(|error| error.to_string().contains("jobs would run as root"));
        assert_eq!(as_root, rustix::process::geteuid().is_root());
    }
}
