//! What the owner keeps of each volume, in the `volumes` directory: its key, its pin, and where its store is.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use secmpi_store::history::Pin;
use secmpi_store::{Id, Key, Location, Repository};
use serde::{Deserialize, Serialize};

use secmpi_config::json_file;

use crate::console::note;

const VERSION: u64 = 1;
/// A key and a pin take under 1 KiB. The rest is room for the addresses of thousands of stores.
const MAX_FILE_SIZE: u64 = 1 << 20;

/// An exported key is the same file, without stores.
#[derive(Serialize, Deserialize)]
pub(super) struct Known {
    version: u64,
    pub volume: Id,
    pub key: Key,
    /// With this, stock restic gets the key out of the store.
    pub restic_password: String,
    pin: Pin,
    /// Those of jobs that wrote separate directories at once, until a snapshot is pinned that follows them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    other_pins: Vec<Pin>,
    /// Where it has been seen. No other volume is accepted there: a store might be swapped for another of the owner's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    stores: Vec<Location>,
}

pub(super) fn directory() -> Result<PathBuf> {
    let directory = secmpi_config::home()?.join("volumes");
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
    made.with_context(|| format!("cannot make {}: set SECMPI_HOME to another place", directory.display()))?;
    Ok(directory)
}

/// While the result lives, no other command changes a volume's file.
pub(super) fn exclude_others() -> Result<File> {
    let path = directory()?.join("changing");
    let file = File::create(&path).and_then(|file| file.lock().map(|()| file));
    file.with_context(|| format!("cannot lock {}", path.display()))
}

fn path(volume: Id) -> Result<PathBuf> {
    Ok(directory()?.join(format!("{volume}.json")))
}

/// The volumes, and why any other's file cannot be read.
fn all() -> Result<(Vec<Known>, Vec<anyhow::Error>)> {
    let (mut volumes, mut errors) = (Vec::new(), Vec::new());
    for entry in fs::read_dir(directory()?)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "json") {
            Known::read(&path).map_or_else(|error| errors.push(error), |known| volumes.push(known));
        }
    }
    Ok((volumes, errors))
}

fn is_same_directory(one: &Location, other: &Location) -> bool {
    let (Location::Directory(one), Location::Directory(other)) = (one, other) else { return false };
    matches!((one.canonicalize(), other.canonicalize()), (Ok(one), Ok(other)) if one == other)
}

impl Known {
    pub fn new(key: Key, restic_password: String, pin: Pin) -> Self {
        Self {
            version: VERSION,
            volume: Id::random(),
            key,
            restic_password,
            pin,
            other_pins: Vec::new(),
            stores: Vec::new(),
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        // The cause could quote the key.
        serde_json::from_value(json_file::read_at_most(path, VERSION, MAX_FILE_SIZE)?)
            .map_err(|_| anyhow!("{} is not a volume's key, or is damaged", path.display()))
    }

    pub fn load(volume: Id) -> Result<Self> {
        Self::read(&path(volume)?)
    }

    /// The volume that was seen in `store` before. At a new address, it is the one whose key fits.
    pub fn find(store: &Location) -> Result<Self> {
        let (mut volumes, mut errors) = all()?;
        if let Some(index) = volumes.iter().position(|known| known.stores.contains(store)) {
            return Ok(volumes.swap_remove(index));
        }
        // The file that cannot be read may be the one that names this store.
        if let Some(error) = errors.pop() {
            return Err(error);
        }
        let is_there = |known: &Self| known.stores.iter().any(|other| is_same_directory(store, other));
        if let Some(index) = volumes.iter().position(is_there) {
            return Ok(volumes.swap_remove(index));
        }

        let keys = volumes.iter().map(|known| &known.key);
        let fitting =
            Repository::find_key(&store.address()?.objects()?, keys).with_context(|| format!("volume {store}"))?;
        let index = fitting.with_context(|| {
            format!(
                "you have no key for {store}: make a volume with `secmpi volume create`, or, if it is somebody \
                 else's, import its key with `secmpi volume key import`"
            )
        })?;
        let known = volumes.swap_remove(index);
        if let Some(earlier) = known.stores.last() {
            note(format_args!("{store} holds the volume that you have used as {earlier}"));
        }
        let volume = known.volume;
        known.keep(store, &exclude_others()?)?;
        Self::load(volume)
    }

    fn save(&self) -> Result<()> {
        json_file::write(&path(self.volume)?, self)
    }

    /// Makes this the volume that is expected in `store`. No key is ever dropped, and no pin moved back.
    pub fn keep(mut self, store: &Location, _excluding: &File) -> Result<()> {
        self.stores.clear();
        if path(self.volume)?.exists() {
            let kept = Self::load(self.volume)?;
            ensure!(kept.key == self.key, "you already have another key for a volume with this ID");
            // The next look at the store drops those that the newest snapshot follows.
            self.set_pins([self.pins(), kept.pins()].concat());
            self.stores = kept.stores;
        }
        let is_other = |other: &Location| other != store && !is_same_directory(store, other);
        for mut known in all()?.0.into_iter().filter(|known| known.volume != self.volume) {
            if !known.stores.iter().all(is_other) {
                known.stores.retain(is_other);
                known.save()?;
            }
        }
        self.stores.retain(|other| other != store);
        self.stores.push(store.clone());
        self.save()
    }

    /// The store must have or follow every one of these.
    pub fn pins(&self) -> Vec<Pin> {
        std::iter::once(self.pin).chain(self.other_pins.iter().copied()).collect()
    }

    fn set_pins(&mut self, mut pins: Vec<Pin>) {
        pins.sort_by_key(|pin| (pin.number, pin.snapshot));
        pins.dedup();
        if let Some(highest) = pins.pop() {
            self.pin = highest;
            self.other_pins = pins;
        }
    }

    /// Adds the pins `new`, and drops those that they follow.
    pub fn advance(volume: Id, new: &[Pin], is_followed: impl Fn(&Pin) -> bool) -> Result<()> {
        let advanced = || {
            let mut known = Self::load(volume)?;
            let before = known.pins();
            let still_needed = before.iter().filter(|pin| !is_followed(pin));
            known.set_pins(still_needed.chain(new).copied().collect());
            anyhow::Ok((known.pins() != before).then_some(known))
        };
        // Most calls change nothing, and need no lock.
        if advanced()?.is_none() {
            return Ok(());
        }
        let _excluding = exclude_others()?;
        advanced()?.map_or(Ok(()), |known| known.save())
    }

    pub fn exported(mut self) -> Result<String> {
        self.stores.clear();
        json_file::text(&self)
    }

    pub fn export(self, path: &Path) -> Result<()> {
        let mut file = json_file::temporary_for(path)?;
        file.write_all(self.exported()?.as_bytes())?;
        file.as_file().sync_data()?;
        let written = file.persist_noclobber(path).map_err(|failure| failure.error);
        written.map(drop).with_context(|| format!("cannot write {}", path.display()))
    }
}
