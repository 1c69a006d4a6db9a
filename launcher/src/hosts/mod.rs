//! Which hosts a job runs on: from a list, a hostfile or a Slurm allocation. Also `secmpi hosts`.

mod entry;
mod error;
mod file;
mod host;
pub(crate) mod kubeflow;
mod list;
mod slurm;

use std::path::PathBuf;
use std::process::ExitCode;

use entry::{Entry, identity};
pub(crate) use error::Error;
pub(crate) use file::{from_file, from_site, read_text};
pub(crate) use host::Host;
pub(crate) use list::Hosts;
pub(crate) use slurm::{from_slurm, of_batch_script, slurm_job, slurm_parts, srun};

/// Reads a list such as `a,b:4,user@c,[fd00::1]:2`. A host that is named twice gets the sum of its slots.
pub(crate) fn from_list(list: &str) -> Result<Vec<Host>, Error> {
    let mut hosts = Hosts::default();
    list.split(',').try_for_each(|item| hosts.add(Entry::from_word(item.trim())?)).map_err(Error::List)?;
    Ok(hosts.list)
}

/// Where a host is among others. As under mpirun, a name without a domain may stand for the only host that it begins.
pub(crate) fn find(hosts: &[Host], wanted: &Host) -> Option<usize> {
    let wanted = identity(&wanted.host);
    let is_short_for = |short: &str, long: &str| {
        long.parse::<std::net::IpAddr>().is_err() && long.split_once('.').is_some_and(|(first, _)| first == short)
    };
    let names = || hosts.iter().map(|host| identity(&host.host));
    names().position(|name| name == wanted).or_else(|| {
        let mut alike =
            (0..).zip(names()).filter(|(_, name)| is_short_for(name, &wanted) || is_short_for(&wanted, name));
        alike.next().filter(|_| alike.next().is_none()).map(|(at, _)| at)
    })
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Read this list of hosts, separated by commas, each written as [USER@]HOST[:SLOTS]
    #[arg(long, short = 'H', value_name = "LIST", conflicts_with = "hostfile")]
    host: Option<String>,
    /// Read this hostfile, in the format of Open MPI or of MPICH
    #[arg(long, visible_alias = "machinefile", value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// Print the hosts as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let hosts = match (args.host, args.hostfile) {
        (Some(list), _) => from_list(&list)?,
        (_, Some(path)) => from_file(&path)?,
        _ => from_slurm()?.ok_or_else(|| {
            anyhow::anyhow!("no hosts are named: give --host or --hostfile, or run in a Slurm allocation")
        })?,
    };
    let text = match args.json {
        true => serde_json::to_string_pretty(&hosts)?,
        false => hosts.iter().map(hostfile_line).collect(),
    };
    Ok(crate::console::print_result(&text)?)
}

fn hostfile_line(host: &Host) -> String {
    let user = host.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
    user + &secmpi_proto::names::host_line(&host.host, host.slots, host.max_slots)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_adds_up_repeated_hosts() {
        let lines: String = from_list("a, b:4,al@c,a,[fd00::1]:2,b:2").unwrap().iter().map(hostfile_line).collect();
        assert_eq!(lines, "a slots=2\nb slots=6\nal@c\nfd00::1 slots=2\n");
    }

    #[test]
    fn a_list_cannot_smuggle_in_options_or_commands() {
        for list in ["-oProxyCommand=x", "-l@a", "a;id", "$(id)", "a b", "a,,b", "", "a\nb"] {
            assert!(from_list(list).is_err(), "{list}");
        }
    }
}
