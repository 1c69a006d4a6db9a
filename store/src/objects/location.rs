//! What users call a store, and what it takes to get there.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::access::Objects;
use super::backend::Class;
use super::credentials::{self, Credentials};
use super::directory::Directory;
use super::s3::{Patience, Place, S3, Signer};
use super::ssh::{self, Ssh, SshPlace};
use crate::id::Id;

/// A directory, `s3://BUCKET/PREFIX` or `ssh://HOST/PATH`, in a form that means the same wherever it is used later. It
/// holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Location {
    Directory(PathBuf),
    S3(Place),
    Ssh(SshPlace),
}

/// Links stay as they are, where `..` allows: whoever holds the storage can point them elsewhere.
fn absolute(path: &Path) -> Result<PathBuf> {
    let mut result = PathBuf::new();
    for component in std::path::absolute(path)?.components() {
        result.push(component);
        if component == Component::ParentDir {
            result = result.canonicalize().with_context(|| format!("cannot find {}", result.display()))?;
        }
    }
    ensure!(result.to_str().is_some(), "a store's path must be UTF-8");
    Ok(result)
}

impl FromStr for Location {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        const FORMS: &str = "a store is a directory, s3://BUCKET/PREFIX or ssh://HOST/PATH";
        if let Some(rest) = text.strip_prefix("ssh://") {
            return SshPlace::parse(rest).map(Self::Ssh);
        }
        let Some(rest) = text.strip_prefix("s3://") else {
            ensure!(!text.is_empty() && !text.contains("://") && !text.starts_with("s3:"), FORMS);
            return absolute(text.as_ref()).map(Self::Directory);
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        // Ceph names another tenant's bucket as `tenant:bucket`.
        ensure!(!bucket.is_empty() && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._:".contains(c)), FORMS);
        let parts = prefix.split('/').filter(|part| !part.is_empty());
        ensure!(parts.clone().all(|part| !matches!(part, "." | "..")), "a prefix in S3 cannot hold `.` or `..`");
        let endpoint = credentials::endpoint()?;
        ensure!(
            endpoint.is_some() || !bucket.contains(':'),
            "{bucket} is not a valid name for a bucket at Amazon: for another S3 service, set AWS_ENDPOINT_URL"
        );
        Ok(Self::S3(Place {
            bucket: bucket.into(),
            prefix: parts.map(|part| format!("{part}/")).collect(),
            endpoint: endpoint.map(|url| url.trim_end_matches('/').into()),
        }))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Directory(path) => path.display().fmt(f),
            Self::Ssh(place) => place.fmt(f),
            Self::S3(place) => f.write_str(format!("s3://{}/{}", place.bucket, place.prefix).trim_end_matches('/')),
        }
    }
}

impl Location {
    /// Finds the owner's credentials, if the store needs any.
    pub fn address(&self) -> Result<Address> {
        let place = match self {
            Self::Directory(path) => return Ok(Address(Way::Directory(path.clone()))),
            Self::Ssh(place) => return Ok(Address(Way::Ssh { place: place.clone(), is_at_owner: true })),
            Self::S3(place) => place.clone(),
        };
        let found = credentials::current(None).with_context(|| format!("{self} needs credentials"))?;
        Ok(Address(Way::S3 { place, region: credentials::region()?, credentials: found, is_at_owner: true }))
    }
}

/// A location with its credentials.
#[derive(Clone, Serialize, Deserialize)]
pub struct Address(Way);

#[derive(Clone, Serialize, Deserialize)]
enum Way {
    Directory(PathBuf),
    S3 {
        place: Place,
        region: String,
        /// For a node.
        credentials: Credentials,
        /// False once this has been sent to a node, which must not look for credentials of its own.
        #[serde(skip)]
        is_at_owner: bool,
    },
    Ssh {
        place: SshPlace,
        /// False once this has been sent to a node, which uses the directory itself.
        #[serde(skip)]
        is_at_owner: bool,
    },
}

impl Address {
    pub fn is_directory(&self) -> bool {
        matches!(self.0, Way::Directory(_) | Way::Ssh { is_at_owner: false, .. })
    }

    /// A node can use such ones only while it can ask the owner for the next.
    pub fn has_temporary_credentials(&self) -> bool {
        matches!(&self.0, Way::S3 { credentials, .. } if credentials.are_temporary())
    }

    pub fn objects(&self) -> Result<Objects> {
        self.objects_with(Patience::WORK)
    }

    fn objects_with(&self, patience: Patience) -> Result<Objects> {
        Ok(match &self.0 {
            Way::Directory(path) => Objects::new(Directory(path.clone())),
            Way::Ssh { place, is_at_owner: true } => Objects::new(Ssh::new(place)?),
            Way::Ssh { place, .. } => Objects::new(Directory(ssh::expand_home(&place.path)?)),
            Way::S3 { place, region, is_at_owner: true, .. } => {
                Objects::new(S3::new(place, region, Signer::Owner, patience)?)
            }
            Way::S3 { place, region, credentials, .. } => {
                Objects::new(S3::new(place, region, Signer::Node(credentials.clone()), patience)?)
            }
        })
    }

    pub(crate) fn reach(&self, snapshot: Id, lock: Option<Id>) -> Result<Objects> {
        let probe = self.objects_with(Patience::PROBE)?;
        let sees = |name| anyhow::Ok(probe.find(name)?.is_some());
        ensure!(sees(Class::Snapshot.name(snapshot))?, "the store is not there on that node");
        if let Some(lock) = lock {
            ensure!(sees(Class::Lock.name(lock))?, "that node has only a copy of the store");
            let trial = Class::Temporary.name(Id::random());
            probe.write(trial, Bytes::new())?;
            probe.remove(trial)?;
        }
        self.objects()
    }
}
