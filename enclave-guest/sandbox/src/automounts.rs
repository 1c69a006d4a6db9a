//! A sandbox gets no mount that the node makes later, since that would be writable. So what the job is likely to need
//! is mounted first, and kept from expiring.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::Result;
use rustix::fs::{Mode, OFlags, open};

use crate::mounts::{Mounts, is_below};
use crate::plan::Plan;

/// The mounts last as long as the descriptors.
pub(crate) fn hold(plan: &Plan) -> Result<Vec<OwnedFd>> {
    let enter = |path: &Path| open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).ok();
    if Mounts::read()?.automounters.is_empty() {
        return Ok(Vec::new());
    }
    let mut held: Vec<_> = plan.shares.iter().chain(&plan.automounts).filter_map(|path| enter(path)).collect();
    let Mounts { visible, automounters } = Mounts::read()?;
    let mounted = visible.iter().filter(|mount| !mount.is_automounter() && is_below(&mount.point, &automounters));
    held.extend(mounted.filter_map(|mount| enter(&mount.point)));
    Ok(held)
}
