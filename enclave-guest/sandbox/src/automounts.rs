//! A sandbox gets no mount that the node makes later, since that would be writable. So what the job is likely to need
//! is mounted first, and kept from expiring.

use std::env::{split_paths, var_os};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::Result;
use rustix::fs::{Mode, OFlags, open};

use crate::mounts::{Mounts, is_below};
use crate::plan::Plan;

/// The mounts last as long as the descriptors.
pub(crate) fn hold(plan: &Plan) -> Result<Vec<OwnedFd>> {
    let enter = |path: &PathBuf| open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).ok();
    if Mounts::read()?.automounters.is_empty() {
        return Ok(Vec::new());
    }
    let mut wanted: Vec<PathBuf> = plan.shares.iter().map(|share| share.to_path_buf()).collect();
    wanted.push(plan.user.home.clone().into());
    for list in ["PATH", "LD_LIBRARY_PATH"].into_iter().filter_map(var_os) {
        wanted.extend(split_paths(&list));
    }
    let mut held: Vec<_> = wanted.iter().filter_map(enter).collect();
    let Mounts { visible, automounters } = Mounts::read()?;
    let mounted = visible.iter().filter(|mount| !mount.is_automounter() && is_below(&mount.point, &automounters));
    held.extend(mounted.filter_map(|mount| enter(&mount.point)));
    Ok(held)
}
