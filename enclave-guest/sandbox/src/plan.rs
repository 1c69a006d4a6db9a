//! A [`Spec`], checked and completed for the keeper and init.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::layout::{SHM, WORK, WORK_CONTENTS};
use crate::limits::{Limits, first_file_limit};
use crate::message::RawPath;
use crate::spec::{Isolation, Network, Spec, Volume};
use crate::user::User;

#[derive(Serialize, Deserialize)]
pub(crate) struct Plan {
    pub user: User,
    pub isolation: Isolation,
    pub directory: RawPath,
    /// The node's directory that holds the contents of `directory`, if one was asked for. It may be the same.
    pub storage: Option<RawPath>,
    pub shares: Vec<RawPath>,
    pub automounts: Vec<RawPath>,
    pub network: Option<Network>,
    pub volume: Option<Volume>,
    /// This and the next three are those of the [`crate::Workplace`].
    pub in_place: Option<RawPath>,
    pub scratch: Vec<RawPath>,
    pub lasting: Vec<RawPath>,
    pub temporary: Option<RawPath>,
    pub limits: Limits,
    pub file_limit: Option<u64>,
}

impl Plan {
    pub fn new(spec: Spec) -> Result<Self> {
        let Spec { user, isolation, directory, backing, shares, automounts, network, volume, workplace, limits } = spec;
        ensure!(
            volume.is_none() || isolation != Isolation::Bare,
            "a volume needs user namespaces, which this node does not allow: see `secmpi doctor`"
        );
        ensure!(network.is_some() == (isolation == Isolation::Full), "only a full sandbox has a network, and it must");
        for path in shares.iter().chain([&directory]) {
            ensure!(path.is_absolute(), "{} is not an absolute path", path.display());
        }
        let mut plan = Self {
            user,
            isolation,
            directory: RawPath::new(&directory),
            storage: None,
            shares: shares.iter().map(RawPath::new).collect(),
            automounts: automounts.iter().map(RawPath::new).collect(),
            network,
            volume,
            in_place: workplace.in_place.map(RawPath::new),
            scratch: workplace.scratch.iter().map(RawPath::new).collect(),
            lasting: workplace.lasting.iter().map(RawPath::new).collect(),
            temporary: workplace.temporary.map(RawPath::new),
            limits,
            file_limit: first_file_limit().current,
        };
        if let Some(backing) = backing {
            let backing = backing.canonicalize().with_context(|| format!("cannot use {}", backing.display()))?;
            // Random, since nodes may share this file system.
            let apart = backing.join(format!("secmpi-{:016x}", RandomState::new().hash_one(())));
            let is_in_place = plan.is_on_node() && directory.starts_with(&backing);
            plan.storage = Some(RawPath::new(if is_in_place { directory } else { apart }));
        }
        Ok(plan)
    }

    /// The private working directory, without links. It must be the same on all nodes, and unless all have a private
    /// network, one may have no mount namespace.
    pub fn work_directory(&self) -> PathBuf {
        if self.isolation == Isolation::Full { WORK.into() } else { self.directory.join(WORK_CONTENTS) }
    }

    /// Whether the path of the job's directory exists outside the sandbox too.
    pub fn is_on_node(&self) -> bool {
        self.isolation == Isolation::Bare || !self.directory.starts_with(SHM)
    }

    /// The storage, if it is not the directory itself.
    pub fn storage_apart(&self) -> Option<&Path> {
        self.storage.as_deref().filter(|storage| **storage != *self.directory)
    }

    /// What the job has among the node's own files.
    pub fn paths_on_node(&self) -> impl Iterator<Item = &Path> {
        self.storage_apart().into_iter().chain(self.is_on_node().then_some(&*self.directory))
    }
}
