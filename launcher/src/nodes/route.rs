//! The way to one node's agent.

use std::net::{Ipv6Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail};
use secmpi_attest::Start;
use secmpi_proto::control::AGENT_PORT;
use secmpi_proto::plan::PortRange;
use secmpi_proto::slurm;
use secmpi_wire::PublicKey;
use serde::{Deserialize, Serialize};

use super::allocation::Allocation;
use super::bootstrap;
use super::remote_shell::{command_of, through_login};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Route {
    /// An agent that listens at `HOST:PORT`.
    Standing {
        address: String,
    },
    /// A command such as `ssh HOST`, which hands its last argument to a shell.
    Login {
        command: Vec<String>,
        agent: String,
        /// The agent is sent unless the node has this very build.
        #[serde(default)]
        may_send: bool,
    },
    Slurm {
        host: String,
        agent: String,
        #[serde(default)]
        may_send: bool,
        /// The host's part of a heterogeneous job.
        #[serde(default)]
        part: Option<usize>,
        /// Slurm's ID of the allocation, or of the host's part of it.
        #[serde(default)]
        slurm_job: Option<String>,
    },
    /// An agent that the batch script of a submitted job has started. It is reached through the login node.
    Submitted {
        allocation: Box<Allocation>,
        /// Slurm's ID of the allocation, or of the host's part of it.
        slurm_job: String,
        host: String,
        /// That of the process which the batch script has started on the node.
        key: PublicKey,
        /// Where the agent listens.
        addresses: Vec<SocketAddr>,
        /// The agent runs in a VM, which the process with `key` has started.
        #[serde(default)]
        is_vm: bool,
    },
    Local {
        enter: Vec<String>,
        agent: String,
    },
}

/// Why an agent is reached.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// The agent may listen on one of these ports if its own is taken.
    NewJob { ports: Option<PortRange> },
    /// To return to the job that has this key on the node.
    Resume { key: PublicKey },
}

impl Route {
    /// The route to `HOST` or `HOST:PORT`.
    pub fn standing(address: &str) -> Self {
        let address = match address.parse::<Ipv6Addr>() {
            Ok(ip) => format!("[{ip}]:{AGENT_PORT}"),
            Err(_) if address.contains(':') && !address.ends_with(']') => address.to_owned(),
            Err(_) => format!("{address}:{AGENT_PORT}"),
        };
        Self::Standing { address }
    }

    /// A boot measurement cannot cover an agent that a login started.
    pub fn start(&self) -> Start {
        if matches!(self, Self::Standing { .. }) || self.is_submitted_vm() { Start::AtBoot } else { Start::AfterBoot }
    }

    pub fn is_submitted_vm(&self) -> bool {
        matches!(self, Self::Submitted { is_vm: true, .. })
    }

    /// Turns the route to a node of a submitted job into that to its VM, whose agent listens at `agent`.
    pub fn lead_to_vm(&mut self, agent: SocketAddr) {
        if let Self::Submitted { addresses, is_vm, .. } = self {
            *addresses = vec![agent];
            *is_vm = true;
        }
    }

    /// The command whose standard streams lead to the agent.
    pub(super) fn command(&self, owner: PublicKey, purpose: Purpose) -> Result<Command> {
        self.run(None, self.agent_arguments(owner, purpose))
    }

    /// The command that starts an agent which says where it listens; under Slurm, on each of `hosts`.
    pub(super) fn announcing(&self, hosts: &[String], owner: PublicKey, ports: Option<PortRange>) -> Result<Command> {
        let arguments = self.agent_arguments(owner, Purpose::NewJob { ports });
        self.run(Some(hosts), [arguments, vec!["--announce".into()]].concat())
    }

    fn run(&self, step_hosts: Option<&[String]>, arguments: Vec<String>) -> Result<Command> {
        let agent_words = |agent: &str, may_send: bool| {
            let program = if may_send { bootstrap::words(agent)? } else { vec![agent.to_owned()] };
            anyhow::Ok([program, arguments].concat())
        };
        let mut command = match self {
            Self::Standing { .. } | Self::Submitted { .. } => bail!("this agent needs no login of its own"),
            Self::Login { command, agent, may_send } => through_login(command, &agent_words(agent, *may_send)?)?,
            Self::Local { enter, agent } => command_of(&[enter.clone(), agent_words(agent, false)?].concat())?,
            Self::Slurm { host, agent, may_send, part, slurm_job } => {
                let mut srun = match step_hosts {
                    Some(all) => slurm::step(all, *part),
                    None => slurm::step_within(slurm_job.as_deref().context("the Slurm job's ID is unknown")?, host),
                };
                srun.args(agent_words(agent, *may_send)?);
                srun
            }
        };
        self.shield_from_interrupts(&mut command);
        Ok(command)
    }

    fn agent_arguments(&self, owner: PublicKey, purpose: Purpose) -> Vec<String> {
        let ports = match purpose {
            Purpose::Resume { key } => return vec!["relay".into(), key.to_string()],
            Purpose::NewJob { ports } => ports,
        };
        let mut arguments = vec!["session".into(), "--owner".into(), owner.to_string()];
        arguments.extend(ports.into_iter().flat_map(|ports| ["--ports".into(), ports.to_string()]));
        match self {
            Self::Local { .. } => arguments.extend(["--tpm".into(), secmpi_local::TCTI.into()]),
            Self::Login { .. } => arguments.push("--background".into()),
            _ => {}
        }
        arguments
    }

    /// Ctrl-C is for the program: the connection must last while the job winds down.
    fn shield_from_interrupts(&self, command: &mut Command) {
        if matches!(self, Self::Login { .. }) && std::fs::File::open("/dev/tty").is_ok() {
            // ssh can ask for a password only from the terminal's process group. It keeps ignored signals ignored.
            let ignore = || {
                for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGTSTP] {
                    // SAFETY: ignoring a signal installs no code.
                    unsafe { libc::signal(signal, libc::SIG_IGN) };
                }
                Ok(())
            };
            // SAFETY: `ignore` only makes system calls.
            unsafe { command.pre_exec(ignore) };
        } else {
            command.process_group(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hosts::Host;
    use crate::nodes::remote_shell::RemoteShell;

    #[test]
    fn the_agents_path_stays_one_word_in_the_remote_shell() {
        let host = Host { host: "host".into(), ..Host::default() };
        let command = RemoteShell::from_option(Some("ssh -o 'A b'")).unwrap().login_to(&host);
        let route = Route::Login { command, agent: "/my dir/$(id)".into(), may_send: false };
        let purpose = Purpose::NewJob { ports: None };
        let command = route.command(PublicKey([0; 32]), purpose).unwrap();
        let line = format!("'/my dir/$(id)' session --owner {} --background", PublicKey([0; 32]));
        assert_eq!(command.get_args().collect::<Vec<_>>(), ["-o", "A b", "host", &line]);
        assert!(RemoteShell::from_option(Some("ssh 'open")).is_err());
        assert!(RemoteShell::from_option(Some(" ")).is_err());
    }
}
