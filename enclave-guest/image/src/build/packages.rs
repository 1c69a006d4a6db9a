//! Chooses and fetches Debian packages with the machine's own apt, and records them in the lock file.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use secmpi_proto::text::counted;
use serde::{Deserialize, Serialize};

use super::tool;
use crate::hash::sha256;
use crate::manifest::{self, VERSION};

/// What every guest draws on. Only the files that it needs are taken from these and their dependencies.
const BASE: &[&str] = &[
    "busybox",
    "libsodium23",
    "libtss2-esys-3.0.2-0",
    "libtss2-tcti-device0",
    "libtss2-tctildr0",
    // The first of Debian 12's kernels with the SEV-SNP guest driver.
    "linux-image-6.12-cloud-amd64",
    "nftables",
    "openmpi-bin",
    "systemd-boot-efi",
];

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Lock {
    version: u32,
    #[serde(rename = "package")]
    pub(super) packages: Vec<Package>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Package {
    pub(super) name: String,
    version: String,
    sha256: String,
    /// All of it goes into the image: the user asked for it, or it is a dependency that the base does not also have.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) whole: bool,
}

impl Lock {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let lock: Self = manifest::read_versioned(path)?;
        for package in &lock.packages {
            check_name(&package.name)?;
            ensure!(
                package.sha256.len() == 64 && hex::decode(&package.sha256).is_ok(),
                "{}: the sha256 of {} must be 64 hex digits",
                path.display(),
                package.name
            );
        }
        Ok(lock)
    }

    pub(super) fn to_toml(&self) -> Result<String> {
        Ok(format!("# Build from the same packages with `secmpi image build --lock`.\n{}", toml::to_string(self)?))
    }
}

fn check_name(name: &str) -> Result<()> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    ensure!(
        name.starts_with(plain) && !name.ends_with('-') && name.chars().all(|c| plain(c) || "+-.".contains(c)),
        "{name:?} is not the name of a Debian package"
    );
    Ok(())
}

/// apt, as it would act on a machine with nothing installed. It changes nothing, and needs no root.
pub(super) struct Apt {
    cache: PathBuf,
    scratch: tempfile::TempDir,
}

impl Apt {
    /// Downloads are kept in `cache`, named by their digest.
    pub(super) fn new(cache: PathBuf) -> Result<Self> {
        let unusable = || format!("cannot write to {}: set XDG_CACHE_HOME to another directory", cache.display());
        fs::create_dir_all(&cache).with_context(unusable)?;
        let scratch = tempfile::tempdir_in(&cache).with_context(unusable)?;
        Ok(Self { cache, scratch })
    }

    fn command(&self) -> Command {
        let scratch = self.scratch.path().display();
        let mut command = Command::new("apt-get");
        command.current_dir(self.scratch.path()).args(["-qq", "--no-install-recommends"]);
        for option in [
            "Dir::State::status=/dev/null",
            "APT::Architecture=amd64",
            "APT::Architectures=amd64",
            "Acquire::ForceHash=SHA256",
            "Acquire::Retries=3",
            "Debug::NoLocking=true",
            &format!("Dir::Cache::archives={scratch}/none"),
            &format!("Dir::Cache::pkgcache={scratch}/pkgcache.bin"),
            "Dir::Cache::srcpkgcache=",
        ] {
            command.args(["-o", option]);
        }
        command
    }

    fn closure(&self, extra: &[String]) -> Result<BTreeMap<String, Package>> {
        let listing = tool::output(self.command().args(["--print-uris", "install"]).args(BASE).args(extra))
            .context("cannot choose the packages; check their names, and run `apt-get update`")?;
        String::from_utf8(listing)?.lines().map(|line| parse_uri(line).map(|p| (p.name.clone(), p))).collect()
    }

    /// The current versions of the base and of `wanted`, with all that they depend on.
    pub(super) fn resolve(&self, wanted: &[String]) -> Result<Lock> {
        wanted.iter().try_for_each(|name| check_name(name))?;
        let base = self.closure(&[])?;
        let packages = if wanted.is_empty() {
            base.into_values().collect()
        } else {
            let mark =
                |(name, package)| Package { whole: wanted.contains(&name) || !base.contains_key(&name), ..package };
            self.closure(wanted)?.into_iter().map(mark).collect()
        };
        Ok(Lock { version: VERSION, packages })
    }

    /// The path of each package's file, whose digest has been checked.
    pub(super) fn fetch(&self, lock: &Lock) -> Result<Vec<PathBuf>> {
        let path = |package: &Package| self.cache.join(format!("{}.deb", package.sha256));
        let cached = |p: &Package| fs::read(path(p)).is_ok_and(|deb| hex::encode(sha256(&deb)) == p.sha256);
        let missing: Vec<_> = lock.packages.iter().filter(|package| !cached(package)).collect();
        if !missing.is_empty() {
            eprintln!("secmpi: downloading {}", counted(missing.len(), "package"));
            tool::output(
                self.command().arg("download").args(missing.iter().map(|p| format!("{}={}", p.name, p.version))),
            )
            .context(
                "cannot download the packages; run `apt-get update`, or, if the --lock file is old, add a snapshot of \
                 Debian to apt's sources",
            )?;
            self.keep_downloads()?;
        }
        if let Some(package) = missing.iter().find(|package| !cached(package)) {
            bail!("{} {} does not have the SHA-256 that is recorded for it", package.name, package.version);
        }
        Ok(lock.packages.iter().map(path).collect())
    }

    /// Downloads the upstream tarball of a source package, from any suite of the machine's Debian mirror.
    /// Returns its directory. The machine needs no `deb-src` line, and its own lists stay as they are.
    pub(super) fn fetch_source(&self, package: &str, suite: &str) -> Result<PathBuf> {
        let archives = ["indextargets", "--format", "$(REPO_URI)", "Label: Debian"];
        let archives = String::from_utf8(tool::output(Command::new("apt-get").args(archives))?)?;
        let mirror = archives.lines().next().context("apt knows no Debian mirror: run `apt-get update`")?;
        let own = self.scratch.path().join(package);
        fs::create_dir_all(own.join("lists/partial"))?;
        fs::write(own.join("sources.list"), format!("deb-src {mirror} {suite} main\n"))?;
        for words in [&["update"][..], &["source", "--download-only", "--tar-only", package]] {
            let mut command = Command::new("apt-get");
            command.current_dir(&own).args(["-qq", "-oAcquire::Retries=3", "-oDir::Etc::sourceparts=-"]);
            for (option, path) in [("Etc::sourcelist", "sources.list"), ("State::lists", "lists"), ("Cache", "")] {
                command.arg(format!("-oDir::{option}={}", own.join(path).display()));
            }
            tool::output(command.args(words))?;
        }
        Ok(own)
    }

    fn keep_downloads(&self) -> Result<()> {
        for entry in fs::read_dir(self.scratch.path())? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "deb") {
                fs::rename(&path, self.cache.join(format!("{}.deb", hex::encode(sha256(&fs::read(&path)?)))))?;
            }
        }
        Ok(())
    }
}

/// Reads `'URI' NAME_VERSION_ARCH.deb SIZE SHA256:HEX`.
fn parse_uri(line: &str) -> Result<Package> {
    let parse = || {
        let mut fields = line.rsplit(' ');
        let sha256 = fields.next()?.strip_prefix("SHA256:")?.to_owned();
        let mut file = fields.nth(1)?.split('_');
        Some(Package { name: file.next()?.to_owned(), version: file.next()?.replace("%3a", ":"), sha256, whole: false })
    };
    parse().with_context(|| format!("apt gave no SHA-256 for a package: {line}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_apts_listing_and_refuses_a_weak_digest() {
        let package = parse_uri("'file:/pool/a b.deb' busybox_1%3a1.35.0-4+b3_amd64.deb 45 SHA256:ab").unwrap();
        assert_eq!((&*package.name, &*package.version, &*package.sha256), ("busybox", "1:1.35.0-4+b3", "ab"));
        assert!(parse_uri("'file:/pool/a.deb' busybox_1_amd64.deb 45 MD5Sum:ab").is_err());
    }

    #[test]
    fn a_name_cannot_be_an_option_or_a_pattern() {
        assert!(check_name("libstdc++6").is_ok());
        for name in ["", "-oAPT::x=1", "busybox-", "?name(ssh)", "./a.deb", "a b"] {
            assert!(check_name(name).is_err(), "{name}");
        }
    }
}
