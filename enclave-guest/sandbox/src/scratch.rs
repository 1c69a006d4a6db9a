//! Directories such as `/tmp`, for a job that leaves nothing on its node.
//!
//! The job still reads what the node has there. What it writes goes to its own directory, and is erased with that.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount};

use crate::bind::{Held, bind, mirror};
use crate::layout::{SCRATCH, SHM};
use crate::mounts::{Mounts, is_below};
use crate::plan::Plan;

enum Treatment {
    /// The job gets a layer of its own over the directory.
    Layer,
    /// The directory lies within a layered one, and is shown as it is: writable only if it is shared.
    Keep,
}

/// The node's mounts must be read-only already. `store` is the job's directory.
pub(crate) fn install(plan: &Plan, shares: &[PathBuf], store: &Held) -> Result<()> {
    let real = |path: &Path| path.canonicalize().ok();
    let is_the_nodes = |path: &PathBuf| !is_below(path, shares) && !path.starts_with(SHM);
    let mut layered: Vec<PathBuf> = plan.scratch.iter().filter_map(|path| real(path)).filter(is_the_nodes).collect();
    let mut kept: Vec<PathBuf> = plan.lasting.iter().filter_map(|path| real(path)).collect();
    kept.extend_from_slice(shares);
    kept.push(plan.directory.to_path_buf());
    kept.retain(|path| is_below(path, &layered) && !layered.contains(path));

    // The owner's temporary directory gets a layer of its own, since the job may not be able to write to its parents.
    let temporary = plan.temporary.as_deref().filter(|path| is_below(path, &layered));
    let existing = temporary.and_then(real).filter(|path| path.is_dir() && is_the_nodes(path));
    layered.extend(existing.filter(|path| is_below(path, &layered) && !kept.contains(path)));

    // All are opened before any is covered. The map gives each directory before those below it.
    let mut steps = BTreeMap::new();
    for path in &layered {
        steps.insert(path, (Treatment::Layer, Held::new(path)?));
    }
    for path in &kept {
        steps.insert(path, (Treatment::Keep, Held::new(path)?));
    }
    let mounts = Mounts::read()?.visible;
    for (index, (path, (treatment, original))) in steps.into_iter().enumerate() {
        match treatment {
            Treatment::Keep => bind(&original.path(), path)?,
            Treatment::Layer => {
                let is_inside = |point: &Path| point != path && point.starts_with(path) && !is_below(point, &kept);
                let has_mounts = mounts.iter().any(|mount| is_inside(&mount.point));
                let storage = store.path().join(SCRATCH).join(index.to_string());
                add_layer(path, &original, &storage, has_mounts)
                    .with_context(|| format!("cannot give the job its own {}", path.display()))?;
            }
        }
    }
    if let Some(temporary) = temporary {
        // The host program finds out whether this has worked, and tells the owner.
        let _ = fs::create_dir_all(temporary);
    }
    Ok(())
}

fn add_layer(directory: &Path, original: &Held, storage: &Path, has_mounts: bool) -> Result<()> {
    let upper = storage.join("upper");
    let work = storage.join("work");
    fs::create_dir_all(&upper)?;
    fs::create_dir(&work)?;
    fs::set_permissions(&upper, fs::metadata(original.path())?.permissions())?;

    // An overlay would hide the mounts below the directory. Before Linux 5.11, a user namespace cannot mount one.
    if !has_mounts && mount_overlay(directory, &original.path(), &upper, &work).is_ok() {
        return Ok(());
    }
    // Without one the job can add entries, but those that the node has are read-only.
    bind(&upper, directory)?;
    mirror(original, directory)
}

fn mount_overlay(directory: &Path, lower: &Path, upper: &Path, work: &Path) -> Result<()> {
    let [lower, upper, work] = [lower, upper, work].map(Path::display);
    let options = CString::new(format!("lowerdir={lower},upperdir={upper},workdir={work},userxattr"))?;
    Ok(mount("secmpi", directory, "overlay", MountFlags::NOSUID | MountFlags::NODEV, options.as_c_str())?)
}
