//! A cluster directory that `secmpi vm up` fills: the nodes, the policy, and the guests' state or the way to it.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, ensure};
use secmpi_config::read_text;
use secmpi_glue::supervisor::NodeStatus;

use super::guests::Guests;
use crate::console;
use crate::nodes::{ClusterDirectory, GuestHost, HostRecord};

const NODES: &str = ClusterDirectory::NODES;
const POLICY: &str = ClusterDirectory::POLICY;

pub(super) struct GuestDirectory {
    pub(super) cluster: ClusterDirectory,
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

impl GuestDirectory {
    pub(super) fn path(&self) -> &Path {
        &self.cluster.path
    }

    /// A file that goes when the guests do.
    pub(super) fn state_file(&self, name: &str) -> PathBuf {
        self.cluster.guest_state().join(name)
    }

    pub(super) fn this_machine(&self) -> Result<HostRecord> {
        HostRecord::for_this_machine(absolute(self.cluster.guest_state())?)
    }

    pub(super) fn guests(&self) -> Result<Guests> {
        let records = match self.cluster.other_hosts()? {
            Some(records) => records,
            None => vec![self.this_machine()?],
        };
        Ok(Guests { hosts: GuestHost::all(records) })
    }

    /// Makes room for new guests, and keeps any other `up` out until the result is dropped.
    pub(super) async fn claim(&self) -> Result<File> {
        fs::create_dir_all(self.path()).context("cannot create the directory")?;
        let lock = File::open(self.path())?;
        ensure!(lock.try_lock().is_ok(), "another `secmpi vm up` is at work on it: wait for that to end");
        if self.cluster.has_guests() {
            let mut guests = self.guests()?;
            let is_running = guests.survey().await.iter().any(|nodes| matches!(nodes, Ok(Some(_))));
            ensure!(!is_running, "its guests are running already: end them with `secmpi vm down`");
            self.take_down(Ok(guests), false).await?;
        }
        ensure!(!self.path().join(NODES).exists(), "its {NODES} describes other nodes: name another directory");
        Ok(lock)
    }

    /// Each node comes with its slots.
    pub(super) fn write(&self, nodes: impl Iterator<Item = (NodeStatus, u8)>, policy: &[u8]) -> Result<()> {
        let policy_path = self.path().join(POLICY);
        if policy_path.exists() {
            let unused = (1..).map(|n| self.path().join(format!("{POLICY}.{n}"))).find(|path| !path.exists());
            let kept = unused.expect("some number is unused");
            fs::rename(&policy_path, &kept)?;
            console::note(format_args!("your earlier policy is now {}", kept.display()));
        }
        fs::write(self.state_file(POLICY), policy)?;
        fs::write(policy_path, policy)?;

        let mut text = "# Written by `secmpi vm up`.\nversion = 1\n".to_owned();
        for (NodeStatus { name, agent, address, .. }, slots) in nodes {
            let agent = agent.with_context(|| format!("the host of {name} gives no port for its agent"))?;
            text += &format!("\n[[node]]\nname = \"{name}\"\nagent = \"{agent}\"\n");
            text += &format!("addresses = [\"{address}\"]\nslots = {slots}\n");
        }
        Ok(fs::write(self.path().join(NODES), text)?)
    }

    /// Ends the guests, and removes what `up` wrote. A policy that the user has edited stays. So does all the rest
    /// while a host may still have guests, unless this is forced.
    pub(super) async fn take_down(&self, guests: Result<Guests>, force: bool) -> Result<()> {
        let written = read_text(&self.state_file(POLICY)).ok();
        let unedited = written.is_some() && written == read_text(&self.path().join(POLICY)).ok();
        let record = self.cluster.hosts_record()?;
        match async { guests?.down().await }.await {
            Err(error) if record.is_none() => return Err(error),
            Err(error) if force => console::note(format_args!("{error:#}\nwarning: guests may still be running there")),
            Err(error) => anyhow::bail!(
                "{error:#}\nrun `secmpi vm down` again once that is fixed, or add --force to give up such hosts"
            ),
            Ok(()) => {}
        }
        if let Some(record) = record {
            fs::remove_dir_all(self.cluster.guest_state())?;
            remove(&record)?;
        }
        [NODES].into_iter().chain(unedited.then_some(POLICY)).try_for_each(|name| remove(&self.path().join(name)))
    }
}
