//! How a job finds the names of hosts and of its user.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::{UnmountFlags, unmount};

use crate::bind::{bind, cover, make_room_for};
use crate::layout::SHM;
use crate::spec::Network;
use crate::user::User;

/// The sockets in these lead to daemons that would ask the node's network, and give the nodes' outside addresses.
const RESOLVERS: [&str; 4] = ["/run/nscd", "/var/run/nscd", "/run/systemd/resolve", "/run/avahi-daemon"];
/// As in Linux.
const MAX_LINKS: usize = 40;

type Files = Vec<(&'static str, Vec<u8>)>;

fn lines(path: &str) -> Vec<Vec<u8>> {
    let text = fs::read(path).unwrap_or_default();
    text.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()).map(|line| [line, b"\n"].concat()).collect()
}

fn host_files(network: &Network) -> Files {
    let hosts: String = network.hosts.iter().map(|(address, names)| format!("{address} {names}\n")).collect();
    let mut switch = lines("/etc/nsswitch.conf");
    switch.retain(|line| !line.trim_ascii_start().starts_with(b"hosts"));
    switch.push(b"hosts: files dns\n".into());
    vec![
        ("/etc/hosts", format!("127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n{hosts}").into()),
        ("/etc/resolv.conf", format!("nameserver {}\n", network.resolver).into()),
        ("/etc/nsswitch.conf", switch.concat()),
    ]
}

/// A user from LDAP or NIS must keep its name where neither the network nor nscd answers.
fn user_files(user: &User) -> Files {
    let (uid, gid) = (user.uid.to_string(), user.gid.to_string());
    let (home, shell) = (user.home.as_bytes(), user.shell.as_bytes());
    let account = vec![user.name.as_bytes(), b"x", uid.as_bytes(), gid.as_bytes(), b"", home, shell];
    let group = vec![user.group_name.as_bytes(), b"x", gid.as_bytes(), b""];
    let with_entry = |(path, fields): (&'static str, Vec<&[u8]>)| {
        let known = lines(path);
        let is_known = known.iter().any(|line| line.split(|byte| *byte == b':').nth(2) == Some(fields[2]));
        (!is_known && !fields[0].is_empty())
            .then(|| (path, [fields.join(&b':'), b"\n".into(), known.concat()].concat()))
    };
    [("/etc/passwd", account), ("/etc/group", group)].into_iter().filter_map(with_entry).collect()
}

/// Where a path's links lead, even if nothing is there.
fn destination(path: &str) -> PathBuf {
    let follow = |path: &PathBuf| Some(path.parent()?.join(fs::read_link(path).ok()?));
    std::iter::successors(Some(PathBuf::from(path)), follow).take(MAX_LINKS).last().unwrap_or_default()
}

pub(crate) fn install(user: &User, network: Option<&Network>) -> Result<()> {
    let files = [user_files(user), network.map(host_files).unwrap_or_default()].concat();
    for directory in RESOLVERS.iter().map(Path::new).filter(|directory| directory.is_dir()) {
        cover(directory, 0o755)?;
    }
    // The files live on a mount that only their own mounts keep, so that the job cannot delete them by accident.
    cover(Path::new(SHM), 0o700)?;
    for (index, (path, contents)) in files.iter().enumerate() {
        let (source, target) = (Path::new(SHM).join(index.to_string()), destination(path));
        fs::write(&source, contents)?;
        if !target.exists() {
            make_room_for(&target).with_context(|| format!("cannot give the job its own {path}"))?;
        }
        bind(&source, &target)?;
    }
    Ok(unmount(SHM, UnmountFlags::DETACH)?)
}
