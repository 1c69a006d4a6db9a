//! The command that logs in to a host: `ssh`, or whatever `--rsh` names.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::hosts::Host;

/// The variables in which Open MPI 4 and 5, MPICH and Intel MPI take arguments for ssh.
pub(crate) const SSH_ARGUMENTS: [&str; 5] = [
    "OMPI_MCA_plm_rsh_args",
    "PRTE_MCA_plm_ssh_args",
    "HYDRA_LAUNCHER_EXTRA_ARGS",
    "HYDRA_LAUNCH_EXTRA_ARGS",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
];

/// The words of a login command, without the host.
pub(crate) struct RemoteShell(Vec<String>);

impl RemoteShell {
    /// Splits `--rsh` into words as a shell would, unless it is the path of a program.
    pub fn from_option(rsh: Option<&str>) -> Result<Self> {
        let text = rsh.unwrap_or("ssh");
        let words = if Path::new(text).is_file() { Some(vec![text.to_owned()]) } else { shlex::split(text) };
        let mut words =
            words.filter(|words| !words.is_empty()).context("--rsh needs a command, with its quotes closed")?;
        if words[0].contains('/') {
            // A later command, such as `secmpi attach`, may run it from another directory.
            words[0] = std::path::absolute(&words[0])?.to_string_lossy().into_owned();
        }
        Ok(Self(words))
    }

    /// The login to a job's nodes: `--rsh`, or else ssh with the arguments that MPI's launcher would give it.
    /// `given` are those of mpirun's command line, which win over the environment's.
    pub fn for_nodes(rsh: Option<&str>, given: Option<&str>) -> Result<Self> {
        let mut shell = Self::from_option(rsh)?;
        let from_environment = || SSH_ARGUMENTS.into_iter().find_map(|name| std::env::var(name).ok());
        if let Some(arguments) = given.map(String::from).or_else(from_environment).filter(|_| rsh.is_none()) {
            let unclosed = || format!("MPI's arguments for ssh have a quote that is never closed: {arguments}");
            shell.0.extend(shlex::split(&arguments).with_context(unclosed)?);
        }
        Ok(shell)
    }

    /// The words that log in to `host`.
    pub fn login_to(&self, host: &Host) -> Vec<String> {
        let destination = match &host.user {
            Some(user) => format!("{user}@{}", host.host),
            None => host.host.clone(),
        };
        [&self.0[..], &[destination]].concat()
    }
}

/// The command that runs `program`, given as words, through `login`, which hands its last argument to a shell.
pub(super) fn through_login(login: &[String], program: &[String]) -> Result<Command> {
    let mut command = command_of(login)?;
    command.arg(shlex::try_join(program.iter().map(String::as_str))?);
    Ok(command)
}

pub(super) fn command_of(words: &[String]) -> Result<Command> {
    let (program, arguments) = words.split_first().context("the login has no command")?;
    let mut command = Command::new(program);
    command.args(arguments);
    Ok(command)
}
