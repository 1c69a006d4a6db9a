//! A cluster directory that `secmpi cloud up` fills: the record of where the cluster is, its nodes and its policy.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use secmpi_proto::control::AGENT_PORT;

use super::provider::{Instance, Site};
use crate::console;
use secmpi_config::{abridge, json_file};

pub(super) const VERSION: u64 = 1;
const SITE: &str = "cloud.json";
const NODES: &str = "cluster.toml";
const POLICY: &str = "policy.toml";

pub(super) struct Directory {
    pub path: PathBuf,
    _lock: File,
}

impl Directory {
    pub fn lock(path: &Path) -> Result<Self> {
        let lock = File::open(path).context("cannot open the directory")?;
        ensure!(lock.try_lock().is_ok(), "another secmpi command is at work on it: wait for that to end");
        Ok(Self { path: path.to_owned(), _lock: lock })
    }

    pub fn site(&self) -> Result<Option<Site>> {
        let path = self.path.join(SITE);
        if !path.try_exists()? {
            return Ok(None);
        }
        let site: Site = serde_json::from_value(json_file::read(&path, VERSION)?)
            .map_err(|cause| anyhow!("{} is damaged: {}", path.display(), abridge(cause)))?;
        // A shorter ID would match what belongs to others.
        let digits = site.id.strip_prefix("secmpi").and_then(|digits| hex::decode(digits).ok());
        ensure!(
            digits.is_some_and(|bytes| bytes.len() == 6),
            "{} is damaged: {:?} is no cluster's ID",
            path.display(),
            abridge(&site.id)
        );
        Ok(Some(site))
    }

    pub fn record(&self, site: &Site) -> Result<()> {
        json_file::write(&self.path.join(SITE), site)
    }

    pub fn has_nodes(path: &Path) -> bool {
        path.join(NODES).exists()
    }

    pub fn write(&self, nodes: &[Instance], slots: u64, policy: &str) -> Result<()> {
        let path = self.path.join(POLICY);
        let is_same = secmpi_config::read_text(&path).is_ok_and(|earlier| earlier == policy);
        if path.exists() && !is_same {
            let unused = (1..).map(|n| path.with_added_extension(n.to_string())).find(|path| !path.exists());
            let kept = unused.expect("some number is unused");
            fs::rename(&path, &kept)?;
            console::note(format_args!("your earlier policy is now {}", kept.display()));
        }
        fs::write(path, policy)?;
        let entry = |(index, Instance { public, private, .. }): (usize, &Instance)| {
            format!(
                "\n[[node]]\nname = \"node{index}\"\nagent = \"{public}:{AGENT_PORT}\"\naddresses = [\"{private}\"]\nslots = {slots}\n"
            )
        };
        let entries: String = nodes.iter().enumerate().map(entry).collect();
        Ok(fs::write(self.path.join(NODES), format!("# Written by `secmpi cloud up`.\nversion = 1\n{entries}"))?)
    }

    /// The policy stays, since receipts may be checked against it.
    pub fn forget(&self) -> Result<()> {
        [NODES, SITE].into_iter().try_for_each(|name| match fs::remove_file(self.path.join(name)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        })
    }
}
