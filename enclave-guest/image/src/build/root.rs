//! Decides what is in the guest's root file system.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::added::MOUNT_POINTS;
use super::options::Args;
use super::packages::Lock;
use super::tree::{Content, Entry, Tree};
use super::{libraries, modules};
use crate::layout;

/// What is taken from the base packages, by the start of its path. The libraries that these need follow.
const WANTED: &[&str] = &[
    "/usr/bin/busybox",
    "/usr/bin/ompi_info",
    "/usr/bin/orted",
    "/usr/bin/orterun",
    "/usr/lib/x86_64-linux-gnu/libdl.so",
    "/usr/lib/x86_64-linux-gnu/libm.so",
    "/usr/lib/x86_64-linux-gnu/libmpi",
    "/usr/lib/x86_64-linux-gnu/libmvec.so",
    "/usr/lib/x86_64-linux-gnu/libpthread.so",
    "/usr/lib/x86_64-linux-gnu/librt.so",
    "/usr/lib/x86_64-linux-gnu/libstdc++.so",
    "/usr/lib/x86_64-linux-gnu/libtss2-esys.so",
    "/usr/lib/x86_64-linux-gnu/libtss2-tcti-device.so",
    "/usr/lib/x86_64-linux-gnu/libtss2-tctildr.so",
    "/usr/lib/x86_64-linux-gnu/libutil.so",
    "/usr/lib/x86_64-linux-gnu/openmpi/lib/openmpi3/mca_",
    "/usr/lib/x86_64-linux-gnu/pmix2/lib/pmix/",
    "/usr/lib/x86_64-linux-gnu/pmix2/share/pmix/help-",
    "/usr/lib/x86_64-linux-gnu/ucx/libuct_cma.so",
    "/usr/lib64/ld-linux-x86-64.so",
    "/usr/sbin/nft",
    "/usr/share/openmpi/help-",
];

/// What is left out of every package: documentation, and the parts of Open MPI that reach the network without UCX.
const UNWANTED: &[&str] = &[
    "/usr/lib/x86_64-linux-gnu/openmpi/lib/openmpi3/mca_btl_ofi",
    "/usr/lib/x86_64-linux-gnu/openmpi/lib/openmpi3/mca_btl_openib",
    "/usr/lib/x86_64-linux-gnu/openmpi/lib/openmpi3/mca_btl_tcp",
    "/usr/lib/x86_64-linux-gnu/openmpi/lib/openmpi3/mca_mtl_",
    "/usr/lib/x86_64-linux-gnu/openmpi/lib/openmpi3/mca_pml_cm",
    "/usr/share/doc/",
    "/usr/share/info/",
    "/usr/share/locale/",
    "/usr/share/man/",
];

/// secmpi's own files: where they are in this installation, and in the guest.
const OWN: [(&str, &str); 5] = [
    ("libexec/secmpi/secmpi-init", "/init"),
    ("bin/secmpi-agent", layout::AGENT),
    ("libexec/secmpi/secmpi-volume", "/opt/secmpi/libexec/secmpi/secmpi-volume"),
    ("lib/secmpi/libsecmpi_guard.so", "/opt/secmpi/lib/secmpi/libsecmpi_guard.so"),
    ("lib/secmpi/libuct_sectcp.so", "/opt/secmpi/lib/secmpi/libuct_sectcp.so"),
];

const SETTINGS: [(&str, &str); 7] = [
    ("/etc/group", "root:x:0:\njob:x:1000:\n"),
    ("/etc/passwd", "root:*:0:0:root:/tmp:/bin/sh\njob:*:1000:1000:job:/tmp:/bin/sh\n"),
    ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n"),
    // For a job's sandbox to mount its own over.
    ("/etc/resolv.conf", ""),
    ("/etc/openmpi/openmpi-mca-params.conf", include_str!("../../../../configs/openmpi/openmpi-mca-params.conf")),
    ("/etc/ucx/ucx.conf", include_str!("../../../../configs/ucx/ucx.conf")),
    (layout::FIREWALL, include_str!("../../files/firewall.nft")),
];

/// The links that the packages' installation scripts, which are not run, would have made.
const LINKS: [(&str, &str); 3] =
    [("/usr/bin/mpiexec", "orterun"), ("/usr/bin/mpirun", "orterun"), ("/usr/bin/sh", "busybox")];

/// The files that do not come from packages: secmpi's programs and the guest's settings.
pub(super) fn own_files(prefix: &Path, args: &Args) -> Result<Tree> {
    let mut tree = Tree::default();
    for (source, destination) in OWN {
        let source = prefix.join(source);
        let missing = || format!("cannot read {}: run `make`, or install secmpi again", source.display());
        tree.file(destination, fs::read(&source).with_context(missing)?, true);
    }
    for (path, text) in SETTINGS {
        tree.file(path, text, false);
    }
    for (path, target) in LINKS {
        tree.insert(path, Content::Link(target.into()));
    }
    for path in MOUNT_POINTS {
        tree.insert(path, Content::Directory);
    }
    tree.insert("/var/tmp", Content::Link("/tmp".into()));
    tree.file(layout::DHCP_SCRIPT, include_str!("../../files/dhcp.sh"), true);
    tree.file(layout::OWNERS, args.owners().iter().map(|key| format!("{key}\n")).collect::<String>(), false);
    tree.file(layout::JOB_USER, if args.root_jobs { "root" } else { "job" }, false);
    Ok(tree)
}

/// Lays `files` over what is needed of `pool`, which holds every file of the packages in `lock`.
pub(super) fn assemble(pool: &Tree, lock: &Lock, files: Tree, extra_modules: &[String]) -> Result<Tree> {
    let whole: HashSet<_> = lock.packages.iter().filter(|package| package.whole).map(|p| p.name.as_str()).collect();
    let chosen = |path: &Path, entry: &Entry| {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| path.to_string_lossy().starts_with(prefix));
        !starts(UNWANTED) && (starts(WANTED) || entry.package.as_deref().is_some_and(|name| whole.contains(name)))
    };
    let mut root = Tree::default();
    root.0.extend(pool.0.iter().filter(|(path, entry)| chosen(path, entry)).map(|(p, e)| (p.clone(), e.clone())));
    root.0.extend(files.0);
    libraries::complete(&mut root, pool)?;
    modules::install(pool, &mut root, extra_modules)?;
    Ok(root)
}
