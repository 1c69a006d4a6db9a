//! `secmpi volume`.

use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use secmpi_store::history::Snapshot;
use secmpi_store::{Kind, Location, lock, upkeep};

use super::claim::{self, Purpose};
use super::known::{self, Known};
use super::merge::{self, Input, Merge};
use super::opened::Volume;
use super::put::Source;
use super::{get, path, prune, show};
use crate::console::{self, counted, note, size};

#[derive(clap::Args)]
pub(crate) struct Store {
    /// Where the volume's encrypted data lies: a directory, s3://BUCKET/PREFIX or ssh://HOST/PATH
    #[arg(value_hint = clap::ValueHint::DirPath)]
    store: Location,
}

#[derive(clap::Args)]
pub(crate) struct Version {
    /// Read this snapshot instead of the newest
    #[arg(long, value_name = "ID")]
    snapshot: Option<String>,
}

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make an empty volume, and its key
    Create(Store),
    /// Copy a file or directory into a volume
    Put {
        #[command(flatten)]
        store: Store,
        /// The file or directory on this machine
        local: PathBuf,
        /// Its path in the volume. A path that ends in / names the directory to put it in
        #[arg(default_value = "/")]
        path: PathBuf,
        /// Also replace files that a job has changed, and bring back files that a job has removed
        #[arg(long)]
        overwrite: bool,
    },
    /// Copy a file or directory out of a volume, without replacing any file of yours
    Get {
        #[command(flatten)]
        store: Store,
        /// The file or directory in the volume
        path: PathBuf,
        /// Its new path on this machine, or an existing directory to put it in
        local: PathBuf,
        #[command(flatten)]
        version: Version,
    },
    /// List a directory of a volume
    Ls {
        #[command(flatten)]
        store: Store,
        /// The directory in the volume
        #[arg(default_value = "/")]
        path: PathBuf,
        #[command(flatten)]
        version: Version,
    },
    /// Remove a file or directory from a volume. Earlier snapshots keep it
    Rm {
        #[command(flatten)]
        store: Store,
        /// The file or directory to remove
        path: PathBuf,
    },
    /// List a volume's snapshots, oldest first
    Snapshots(Store),
    /// Make an earlier snapshot the newest. This also accepts a store that has lost its newer snapshots
    Revert {
        #[command(flatten)]
        store: Store,
        /// The snapshot's ID or its first few characters, as `secmpi volume snapshots` lists it
        snapshot: String,
    },
    /// Read a volume's whole store, and name whatever is damaged
    Check(Store),
    /// Free the space of data that no snapshot needs
    Prune {
        #[command(flatten)]
        store: Store,
        /// First remove all snapshots but the newest COUNT
        #[arg(long, value_name = "COUNT")]
        keep: Option<NonZeroUsize>,
    },
    /// Remove the locks that dead jobs and commands have left
    ///
    /// If a job is in fact still running, its later snapshots are set aside: they are stored, but do not become the
    /// newest.
    Unlock(Store),
    /// Back up a volume's key, or share it
    #[command(subcommand)]
    Key(KeyCommand),
}

#[derive(clap::Subcommand)]
pub(crate) enum KeyCommand {
    /// Write a volume's key to a new file, with the ID of the newest snapshot that you have seen
    Export {
        #[command(flatten)]
        store: Store,
        /// The new file, or - for standard output
        file: PathBuf,
    },
    /// Use an exported key to open a volume
    Import {
        #[command(flatten)]
        store: Store,
        /// The file that `secmpi volume key export` wrote, or - for standard input
        file: PathBuf,
    },
    /// Print the password with which restic opens the store
    Password(Store),
}

impl Store {
    fn about<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().with_context(|| format!("volume {}", self.store))
    }

    fn with(&self, work: impl FnOnce(&Volume) -> Result<()>) -> Result<()> {
        let known = Known::find(&self.store)?;
        self.about(|| work(&Volume::open(&self.store, &known)?))
    }
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Create(store) => create(&store),
        Command::Put { store, local, path, overwrite } => {
            store.with(|volume| put(volume, &store.store, &local, &path, overwrite))
        }
        Command::Get { store, path, local, version } => store.with(|volume| {
            volume.read("get", version.snapshot.as_deref(), |files| get::get(files, &path::within(&path)?, &local))
        }),
        Command::Ls { store, path, version } => store.with(|volume| list(volume, &path::within(&path)?, &version)),
        Command::Rm { store, path } => store.with(|volume| remove(volume, &path::within(&path)?)),
        Command::Snapshots(store) => store.with(snapshots),
        Command::Revert { store, snapshot } => store.with(|volume| revert(volume, &snapshot)),
        Command::Check(store) => store.with(check),
        Command::Prune { store, keep } => store.with(|volume| print([prune::prune(volume, keep)?])),
        Command::Unlock(store) => store.with(unlock),
        Command::Key(KeyCommand::Export { store, file }) if file.as_os_str() == "-" => {
            print([Known::find(&store.store)?.exported()?])
        }
        Command::Key(KeyCommand::Export { store, file }) => Known::find(&store.store)?.export(&file),
        Command::Key(KeyCommand::Import { store, file }) => import(&store, &file),
        Command::Key(KeyCommand::Password(store)) => print([Known::find(&store.store)?.restic_password]),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn print(lines: impl IntoIterator<Item = String>) -> Result<()> {
    let text = lines.into_iter().collect::<Vec<_>>().join("\n");
    Ok(if text.is_empty() { Ok(()) } else { console::print_result(&text).map(drop) }?)
}

fn create(store: &Store) -> Result<()> {
    store.about(|| Volume::create(&store.store))?;
    note(format_args!(
        "made the volume {}\nnothing can read it without its key, which is in {}: back the key up with `secmpi volume \
         key export STORE FILE`",
        store.store,
        known::directory()?.display()
    ));
    Ok(())
}

fn import(store: &Store, file: &Path) -> Result<()> {
    let known = Known::read(if file.as_os_str() == "-" { "/dev/stdin".as_ref() } else { file })?;
    store.about(|| {
        let volume = Volume::open(&store.store, &known)?;
        known.keep(&store.store, &known::exclude_others()?)?;
        volume.history().map(|(_, newest)| pinned(&newest.base))
    })
}

fn pinned(snapshot: &Snapshot) {
    note(format_args!("the volume is at snapshot {:.8}", snapshot.id));
}

fn put(volume: &Volume, store: &Location, local: &Path, path: &Path, overwrites: bool) -> Result<()> {
    let mut target = path::within(path)?;
    let ends_with = |path: &Path, end: &[u8]| path.as_os_str().as_bytes().ends_with(end);
    if ends_with(path, b"/") && !ends_with(local, b"/.")
        || ends_with(&Path::new("/").join(path), b"/.") && local.is_file()
    {
        target.extend(local.file_name());
    }
    let source = Source::scan(local, store)?;
    let mut kept = Vec::new();
    let snapshot = volume.change("put", |store, roots| {
        let mut merge = Merge::new(store, overwrites);
        let roots = merge.apply(roots, source.store(store, &target)?)?;
        kept = merge.kept;
        Ok(roots)
    })?;
    let Some(line) = merge::describe(&kept) else {
        let (files, bytes) = source.size();
        let files = counted(files, "file");
        let bytes = size(bytes);
        note(format_args!("put {files} with {bytes} at {target:?}, in snapshot {:.8}", snapshot.id));
        return Ok(());
    };
    pinned(&snapshot);
    // Something that the owner has changed too is not in the volume.
    ensure!(kept.iter().all(|kept| !kept.is_conflict), line);
    note(line);
    Ok(())
}

fn list(volume: &Volume, path: &Path, version: &Version) -> Result<()> {
    let entries = volume.read("ls", version.snapshot.as_deref(), |store| {
        let entry = path::find(&store, path)?;
        if let Kind::Directory(tree) = entry.kind { path::list(&store, tree, path) } else { Ok(vec![entry]) }
    })?;
    print(entries.iter().map(show::entry))
}

fn remove(volume: &Volume, path: &Path) -> Result<()> {
    ensure!(path.file_name().is_some(), "the volume's top directory cannot be removed: name what to remove below it");
    let snapshot = volume.change("rm", |store, roots| {
        path::find(store, path)?;
        Merge::new(store, true).apply(roots, Input::Removal.at(path))
    })?;
    pinned(&snapshot);
    Ok(())
}

/// After a rollback it still shows what is left, for `revert` to choose from.
fn snapshots(volume: &Volume) -> Result<()> {
    match volume.history() {
        Ok((history, _)) => print(history.snapshots.iter().map(show::snapshot)),
        Err(error) => print(volume.unchecked_history()?.snapshots.iter().map(show::snapshot)).and(Err(error)),
    }
}

fn revert(volume: &Volume, prefix: &str) -> Result<()> {
    volume.while_locked(Purpose::Write, "revert", |_| {
        let history = volume.unchecked_history()?;
        let chosen = history.find(prefix)?;
        path::list(&volume.store(chosen.clone().into(), None)?, chosen.root, "/".as_ref())?;
        let pins = Known::load(volume.id)?.pins();
        let name = format!("revert to {:.8}", chosen.id);
        volume.pin(history.conclude(&volume.repository, &pins, chosen.roots(), &name)?.id).map(|new| pinned(&new))
    })
}

fn check(volume: &Volume) -> Result<()> {
    volume.while_locked(Purpose::Read, "check", |_| {
        let (history, newest) = volume.history()?;
        let findings = upkeep::check(&volume.repository, &history.snapshots)?;
        for damage in &findings.harmless {
            note(format_args!(
                "{damage}, but no snapshot has lost anything by that; `secmpi volume prune` replaces it"
            ));
        }
        findings.faults.iter().for_each(note);
        ensure!(
            findings.faults.is_empty(),
            "it is damaged: the check found {}. To repair a file in every snapshot, copy it in again with `secmpi \
             volume put`",
            counted(findings.faults.len(), "fault")
        );
        print([format!(
            "the volume is whole: {}, up to {:.8}",
            counted(history.snapshots.len(), "snapshot"),
            newest.base.id
        )])
    })
}

fn unlock(volume: &Volume) -> Result<()> {
    let locks = lock::all(&volume.repository)?;
    let (living, others): (Vec<_>, _) = locks.iter().partition(|(_, holder)| claim::is_alive(holder) == Some(true));
    for (lock, holder) in others {
        claim::clear(&volume.repository, *lock, holder.token)?;
        note(format_args!("removed the lock of {holder}"));
    }
    if let Some((_, holder)) = living.first() {
        bail!("{holder} has not ended, and keeps its lock: end it first (with `secmpi stop`, if it is a job)");
    }
    Ok(())
}
