//! Builds the guest's firmware from edk2 and the files in `firmware/`, once for each toolchain.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::packages::Apt;
use super::tool;
use crate::hash::sha256;

/// Debian 12's own edk2, of 2022, cannot put the kernel's hashes into an SEV-SNP launch.
const SUITE: &str = "trixie";
const TARBALL: &str = "edk2_2025.02.orig.tar.xz";
const TARBALL_SHA256: &str = "b63b6053d6d89c74d9291f9e96fde1584be99e6fb9c169ba9511505129d6b049";

/// The packages whose versions decide the result, and the others that the build needs.
const COMPILERS: [&str; 4] = ["acpica-tools", "binutils", "gcc-12", "nasm"];
const HELPERS: [&str; 5] = ["g++", "gcc", "make", "python3", "uuid-dev"];

macro_rules! files {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("../../firmware/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files! {
    "boot.c" "boot.h" "boot.inf" "build" "checks.c" "checks.inf" "dsdt.asl" "halt.h" "machine.c" "machine.inf"
    "parts.c" "platform.dsc" "platform.fdf" "services.c" "sha256.c" "ssdt.asl" "tables.c" "tpm.c" "validate.c"
    "validate.inf"
};

pub(super) struct Firmware {
    pub(super) rom: Vec<u8>,
    /// What another machine needs to get the same bytes.
    pub(super) compilers: Vec<String>,
}

/// The source and the result are kept in `cache`.
pub(super) fn build(apt: &Apt, cache: &Path) -> Result<Firmware> {
    let compilers = installed(&COMPILERS)?;
    let recipe = hex::encode(sha256(&serde_json::to_vec(&(TARBALL_SHA256, FILES, &compilers))?));
    fs::create_dir_all(cache)?;
    // Builds that run at once wait for the first.
    let turn = File::create(cache.join("lock"))?;
    turn.lock()?;

    // The ROM, and then its digest, so that a damaged copy is built again.
    let kept = cache.join(format!("{recipe}.rom"));
    if let Some((rom, digest)) = fs::read(&kept).unwrap_or_default().split_last_chunk()
        && sha256(rom) == *digest
    {
        return Ok(Firmware { rom: rom.to_vec(), compilers });
    }
    installed(&HELPERS)?;
    eprintln!("secmpi: compiling the firmware, which later builds will reuse");
    let rom = compile(&source(apt, cache)?).context("cannot compile the firmware")?;
    fs::write(&kept, [&rom[..], &sha256(&rom)].concat())?;
    Ok(Firmware { rom, compilers })
}

/// Each package as `NAME=VERSION`.
fn installed(packages: &[&str]) -> Result<Vec<String>> {
    let format = "${db:Status-Status} ${Package}=${Version}\n";
    let listing = String::from_utf8(tool::output(Command::new("dpkg-query").args(["-W", "-f", format]))?)?;
    let find = |name: &&str| {
        let mut entries = listing.lines().filter_map(|line| line.strip_prefix("installed "));
        entries.find(|entry| entry.starts_with(&format!("{name}="))).map(String::from)
    };
    packages.iter().map(find).collect::<Option<_>>().with_context(|| {
        format!("the firmware needs compilers: apt-get install {}", [&COMPILERS[..], &HELPERS].concat().join(" "))
    })
}

fn source(apt: &Apt, cache: &Path) -> Result<PathBuf> {
    let is_right = |path: &Path| fs::read(path).is_ok_and(|data| hex::encode(sha256(&data)) == TARBALL_SHA256);
    let kept = cache.join(TARBALL);
    if !is_right(&kept) {
        let by_hand = || format!("cannot get {TARBALL} from Debian {SUITE}; you can put it in {}", cache.display());
        let fetched = apt.fetch_source("edk2", SUITE).with_context(by_hand)?.join(TARBALL);
        ensure!(is_right(&fetched), "{}: it must have the SHA-256 {TARBALL_SHA256}", by_hand());
        fs::copy(fetched, &kept)?;
    }
    Ok(kept)
}

fn compile(tarball: &Path) -> Result<Vec<u8>> {
    // Not in the cache, whose path may hold what edk2's makefiles cannot quote.
    let work = tempfile::tempdir_in("/tmp")?;
    let own = work.path().join("Secmpi");
    fs::create_dir(&own)?;
    FILES.iter().try_for_each(|(name, text)| fs::write(own.join(name), text))?;
    let mut bash = Command::new("bash");
    // Debian's tools, and none of the user's compiler flags.
    bash.current_dir(&work).env_clear().env("PATH", "/usr/bin:/bin");
    tool::output(bash.arg("Secmpi/build").arg(tarball))?;
    Ok(fs::read(work.path().join("firmware.fd"))?)
}
