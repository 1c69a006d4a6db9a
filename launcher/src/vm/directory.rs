//! A cluster directory that `secmpi vm up` fills: the nodes, the policy, and the guests' state or the way to it.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, ensure};
use secmpi_qemu::{Node, STATE_MARK};
use serde_json::json;

use super::guests::Guests;
use super::host::{Host, Login, Place};
use crate::{console, install};
use secmpi_config::json_file;

const NODES: &str = "cluster.toml";
const POLICY: &str = "policy.toml";
const STATE: &str = "guests";
/// In the state of guests that run on other hosts. It holds the ID of the user's own record of those.
const ELSEWHERE: &str = "hosts.json";
const VERSION: u64 = 1;

pub(super) struct Directory {
    pub(super) path: PathBuf,
}

pub(super) fn installed_helper() -> Result<String> {
    let path = install::find("libexec/secmpi/secmpi-qemu")?;
    path.into_os_string().into_string().ok().context("secmpi's own path must be UTF-8")
}

/// A record holds the commands that log in. A cluster directory may come from someone else, so it is not kept there.
fn record_of(id: [u8; 8]) -> Result<PathBuf> {
    Ok(secmpi_config::home()?.join(format!("vms/{}.json", hex::encode(id))))
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

impl Directory {
    /// A file that goes when the guests do.
    pub(super) fn state_file(&self, name: &str) -> PathBuf {
        self.path.join(STATE).join(name)
    }

    /// Whether guests were started and not yet taken down, even if they have died.
    pub(super) fn has_guests(&self) -> bool {
        [STATE_MARK, ELSEWHERE].iter().any(|name| self.state_file(name).exists())
    }

    pub(super) fn this_machine(&self) -> Result<Place> {
        Ok(Place {
            name: None,
            login: Login::None,
            helper: installed_helper()?,
            directory: absolute(self.path.join(STATE))?,
        })
    }

    fn record(&self) -> Result<Option<PathBuf>> {
        let path = self.state_file(ELSEWHERE);
        let id =
            || hex::serde::deserialize(json_file::read(&path, VERSION)?["id"].take()).context("its ID is malformed");
        path.exists().then(|| record_of(id()?)).transpose()
    }

    pub(super) fn guests(&self) -> Result<Guests> {
        let places = match self.record()? {
            None => vec![self.this_machine()?],
            Some(record) => {
                ensure!(record.exists(), "its guests were started by another user, or from another machine");
                serde_json::from_value(json_file::read(&record, VERSION)?["hosts"].take())?
            }
        };
        Ok(Guests { hosts: places.into_iter().map(Host::at).collect() })
    }

    /// Makes room for new guests, and keeps any other `up` out until the result is dropped.
    pub(super) async fn claim(&self) -> Result<File> {
        fs::create_dir_all(&self.path).context("cannot create the directory")?;
        let lock = File::open(&self.path)?;
        ensure!(lock.try_lock().is_ok(), "another `secmpi vm up` is at work on it");
        if self.has_guests() {
            let mut guests = self.guests()?;
            let is_running = guests.survey().await.iter().any(|nodes| matches!(nodes, Ok(Some(_))));
            ensure!(!is_running, "its guests are running already: end them with `secmpi vm down`");
            self.take_down(Ok(guests), false).await?;
        }
        ensure!(!self.path.join(NODES).exists(), "its {NODES} describes other nodes: name another directory");
        Ok(lock)
    }

    /// Records other hosts, before anything is made on them.
    pub(super) fn remember(&self, id: [u8; 8], guests: &Guests) -> Result<()> {
        let (record, state) = (record_of(id)?, self.path.join(STATE));
        DirBuilder::new().mode(0o700).create(&state).with_context(|| format!("cannot create {}", state.display()))?;
        DirBuilder::new().mode(0o700).recursive(true).create(record.parent().expect("it is in a directory"))?;
        let places = Vec::from_iter(guests.hosts.iter().map(|host| &host.place));
        json_file::write(&record, &json!({ "version": VERSION, "hosts": places }))?;
        json_file::write(&self.state_file(ELSEWHERE), &json!({ "version": VERSION, "id": hex::encode(id) }))
    }

    /// Each node comes with its slots.
    pub(super) fn write(&self, nodes: impl Iterator<Item = (Node, u8)>, policy: &[u8]) -> Result<()> {
        let policy_path = self.path.join(POLICY);
        if policy_path.exists() {
            let unused = (1..).map(|n| self.path.join(format!("{POLICY}.{n}"))).find(|path| !path.exists());
            let kept = unused.expect("some number is unused");
            fs::rename(&policy_path, &kept)?;
            console::note(format_args!("your earlier policy is now {}", kept.display()));
        }
        fs::write(self.state_file(POLICY), policy)?;
        fs::write(policy_path, policy)?;

        let mut text = "# Written by `secmpi vm up`.\nversion = 1\n".to_owned();
        for (Node { name, agent, address, .. }, slots) in nodes {
            text += &format!("\n[[node]]\nname = \"{name}\"\nagent = \"{agent}\"\n");
            text += &format!("addresses = [\"{address}\"]\nslots = {slots}\n");
        }
        Ok(fs::write(self.path.join(NODES), text)?)
    }

    /// Ends the guests, and removes what `up` wrote. A policy that the user has edited stays. So does all the rest
    /// while a host may still have guests, unless this is forced.
    pub(super) async fn take_down(&self, guests: Result<Guests>, force: bool) -> Result<()> {
        let written = fs::read(self.state_file(POLICY)).ok();
        let unedited = written.is_some() && written == fs::read(self.path.join(POLICY)).ok();
        let record = self.record()?;
        match async { guests?.down().await }.await {
            Err(error) if record.is_none() => return Err(error),
            Err(error) if force => console::note(format_args!("{error:#}\nwarning: guests may be left there")),
            Err(error) => anyhow::bail!("{error:#}\nrun `secmpi vm down` once that is mended, or with --force"),
            Ok(()) => {}
        }
        if let Some(record) = record {
            fs::remove_dir_all(self.path.join(STATE))?;
            remove(&record)?;
        }
        [NODES].into_iter().chain(unedited.then_some(POLICY)).try_for_each(|name| remove(&self.path.join(name)))
    }
}
