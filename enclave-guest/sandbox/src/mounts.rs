//! The table of mounts, and which of them keep their files on this node.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::MountFlags;

pub(crate) const TABLE: &str = "/proc/self/mountinfo";

const MEMORY: &str = "tmpfs ramfs rootfs devtmpfs hugetlbfs";
/// Any type that is not listed here is taken to send its files over the network.
const LOCAL: [&str; 4] = [
    MEMORY,
    "ext2 ext3 ext4 xfs btrfs zfs f2fs bcachefs jfs reiserfs nilfs2 vfat msdos exfat ntfs ntfs3 hfsplus udf iso9660 \
     squashfs erofs cramfs ubifs jffs2 overlay ecryptfs",
    "proc sysfs devpts mqueue cgroup cgroup2 cpuset resctrl securityfs selinuxfs debugfs tracefs configfs pstore bpf \
     efivarfs binfmt_misc fusectl nsfs rpc_pipefs nfsd",
    "fuseblk fuse.lxcfs fuse.squashfuse fuse.squashfuse_ll fuse.snapfuse fuse.fuse-overlayfs fuse.fuse2fs fuse.ext4",
];
/// These name their image file as their source.
const FUSE2FS: [&str; 2] = ["fuse.fuse2fs", "fuse.ext4"];
const LOOP_DEVICE_MAJOR: &str = "7";
/// How many file systems may be stacked on each other before the last is taken to be remote.
const MAX_STACK: usize = 4;

/// Where a file system of a local type puts what is written to it.
#[derive(Clone, Debug)]
enum Backing {
    /// On a device or in memory.
    Direct,
    /// In a file or directory of another file system.
    Path(PathBuf),
    /// On another file system, and the kernel does not say which.
    Unknown,
}

impl Backing {
    /// `device` is `MAJOR:MINOR`, and `options` are those of the file system itself.
    fn of(kind: &str, device: &str, source: &[u8], options: &[u8]) -> Self {
        let mut options = options.split(|byte| *byte == b',');
        if options.clone().any(|option| option == b"ro") {
            return Self::Direct;
        }
        if kind == "overlay" {
            let upper = options.find_map(|option| option.strip_prefix(b"upperdir="));
            return upper.map_or(Self::Direct, |upper| Self::at(unescape(upper).into()));
        }
        if kind == "fuse.fuse-overlayfs" {
            return Self::Unknown;
        }
        if FUSE2FS.contains(&kind) {
            return Self::at(unescape(source).into());
        }
        if device.split(':').next() == Some(LOOP_DEVICE_MAJOR) {
            return match std::fs::read(format!("/sys/dev/block/{device}/loop/backing_file")) {
                Ok(name) => Self::at(std::ffi::OsStr::from_bytes(name.trim_ascii_end()).into()),
                Err(_) => Self::Unknown,
            };
        }
        Self::Direct
    }

    /// A relative path started from a directory that is no longer known.
    fn at(path: PathBuf) -> Self {
        if path.is_absolute() { Self::Path(path.canonicalize().unwrap_or(path)) } else { Self::Unknown }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Mount {
    id: u64,
    parent: u64,
    pub point: PathBuf,
    pub kind: String,
    /// A user namespace may add to these, but must repeat them.
    pub flags: MountFlags,
    backing: Backing,
    /// Whether `backing` leads to a file system that is not known to be local.
    is_backed_remotely: bool,
}

fn unescape(field: &[u8]) -> OsString {
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for (octal, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        bytes.push(octal.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes)
}

impl Mount {
    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
        let text = |index: usize| Some(String::from_utf8_lossy(fields.get(index)?));
        let mut flags = MountFlags::empty();
        for option in text(5)?.split(',') {
            flags |= match option {
                "ro" => MountFlags::RDONLY,
                "nosuid" => MountFlags::NOSUID,
                "nodev" => MountFlags::NODEV,
                "noexec" => MountFlags::NOEXEC,
                "noatime" => MountFlags::NOATIME,
                "nodiratime" => MountFlags::NODIRATIME,
                "relatime" => MountFlags::RELATIME,
                "nosymfollow" => MountFlags::NOSYMFOLLOW,
                _ => MountFlags::empty(),
            };
        }
        if !flags.intersects(MountFlags::NOATIME | MountFlags::RELATIME) {
            flags |= MountFlags::STRICTATIME;
        }
        let separator = fields.iter().position(|field| *field == b"-")?;
        let kind = text(separator + 1)?.into_owned();
        let backing = Backing::of(&kind, &text(2)?, fields.get(separator + 2)?, fields.get(separator + 3)?);
        Some(Self {
            id: text(0)?.parse().ok()?,
            parent: text(1)?.parse().ok()?,
            point: unescape(fields[4]).into(),
            kind,
            flags,
            backing,
            is_backed_remotely: false,
        })
    }

    fn is_among(&self, kinds: &str) -> bool {
        kinds.split(' ').any(|kind| kind == self.kind)
    }

    pub fn is_local(&self) -> bool {
        LOCAL.iter().any(|kinds| self.is_among(kinds)) && !self.is_backed_remotely
    }

    pub fn is_memory(&self) -> bool {
        self.is_among(MEMORY)
    }

    /// It holds no files, but other file systems appear on or below it when they are first used.
    pub fn is_automounter(&self) -> bool {
        self.kind == "autofs"
    }

    /// Whether a job could send data through it that the owner did not agree to.
    pub fn is_way_out(&self, shares: &[PathBuf]) -> bool {
        let is_closed = self.flags.contains(MountFlags::RDONLY) && !self.is_automounter();
        !self.is_local() && !is_closed && !is_below(&self.point, shares)
    }
}

pub(crate) fn is_below(path: &Path, directories: &[PathBuf]) -> bool {
    directories.iter().any(|directory| path.starts_with(directory))
}

pub(crate) struct Mounts {
    /// Those that a path can lead to, each before those below it.
    pub visible: Vec<Mount>,
    /// Where automounters are, covered ones too.
    pub automounters: Vec<PathBuf>,
}

impl Mounts {
    pub fn read() -> Result<Self> {
        Self::parse(&std::fs::read(TABLE).context("cannot read the table of mounts: /proc must be mounted")?)
    }

    fn parse(table: &[u8]) -> Result<Self> {
        let lines = table.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        let all: Vec<_> = lines.map(Mount::parse).collect::<Option<_>>().context("the table of mounts is malformed")?;
        let ids: BTreeSet<_> = all.iter().map(|mount| mount.id).collect();
        let mut children = BTreeMap::<_, BTreeMap<_, _>>::new();
        for mount in &all {
            let parent = Some(mount.parent).filter(|parent| *parent != mount.id && ids.contains(parent));
            children.entry(parent).or_default().insert(mount.point.as_path(), mount);
        }
        // A mount hides its parent if it has the same point, and any sibling below its point.
        let uncovered = |parent| {
            let siblings = children.get(&parent).into_iter();
            siblings.flat_map(|all| {
                all.values().filter(|one| !one.point.ancestors().skip(1).any(|up| all.contains_key(up)))
            })
        };
        let (mut visible, mut pending) = (Vec::new(), uncovered(None).collect::<Vec<_>>());
        while let Some(&mount) = pending.pop() {
            if !uncovered(Some(mount.id)).any(|child| child.point == mount.point) {
                visible.push(mount.clone());
            }
            pending.extend(uncovered(Some(mount.id)));
        }
        let automounters = all.iter().filter(|mount| mount.is_automounter()).map(|mount| mount.point.clone()).collect();
        let mut mounts = Self { visible, automounters };
        for index in 0..mounts.visible.len() {
            mounts.visible[index].is_backed_remotely = mounts.is_backed_remotely(&mounts.visible[index], MAX_STACK);
        }
        Ok(mounts)
    }

    fn is_backed_remotely(&self, mount: &Mount, depth_left: usize) -> bool {
        // The root of a container is backed by a path of its host, which means nothing here.
        if mount.point == Path::new("/") {
            return false;
        }
        match &mount.backing {
            Backing::Direct => false,
            Backing::Unknown => true,
            Backing::Path(_) if depth_left == 0 => true,
            Backing::Path(path) => {
                // A mount may cover its own backing, which then lies on the file system round it.
                let below = self.visible.iter().rfind(|other| other.id != mount.id && path.starts_with(&other.point));
                below.is_some_and(|below| !below.is_local() || self.is_backed_remotely(below, depth_left - 1))
            }
        }
    }

    /// The mount that a path without links lies on.
    pub fn holding(&self, path: &Path) -> Option<&Mount> {
        self.visible.iter().rfind(|mount| path.starts_with(&mount.point))
    }
}

/// The type of the file system that a path lies on, or would if it were made, unless that is known to be local.
pub fn network_file_system(path: &Path) -> Result<Option<String>> {
    let nearest = path.ancestors().find_map(|ancestor| ancestor.canonicalize().ok());
    let nearest = nearest.with_context(|| format!("cannot find {}", path.display()))?;
    let mounts = Mounts::read()?;
    Ok(mounts.holding(&nearest).filter(|mount| !mount.is_local()).map(|mount| mount.kind.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SITE: &[u8] = b"\
        1 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda rw\n\
        2 1 0:2 / /home rw,relatime - autofs auto.home rw\n\
        3 2 0:3 / /home/a\\040b\\134\xff rw,nosuid - nfs4 server:/a rw\n\
        4 1 0:4 / /mnt/buried rw - lustre mds:/fs rw\n\
        5 1 0:5 / /mnt rw - tmpfs none rw\n\
        6 1 0:6 / /data rw - xfs /dev/sdb rw\n\
        7 6 0:7 / /data rw - fuse.novel remote rw\n\
        8 1 0:8 / /software ro - nfs server:/s rw\n\
        9 7 0:9 / /data/local rw - ext4 /dev/sdc rw\n";

    #[test]
    fn a_path_lies_on_the_topmost_mount() {
        let mounts = Mounts::parse(SITE).unwrap();
        let kind = |path: &[u8]| &mounts.holding(Path::new(&OsString::from_vec(path.into()))).unwrap().kind;
        assert_eq!(kind(b"/home/a b\\\xff/file"), "nfs4");
        assert_eq!(kind(b"/mnt/buried/file"), "tmpfs");
        assert_eq!(kind(b"/data/file"), "fuse.novel");
        assert_eq!(kind(b"/data/local/file"), "ext4");
        assert_eq!(kind(b"/database"), "ext4");
    }

    #[test]
    fn a_stacked_file_system_is_as_local_as_the_one_that_it_writes_to() {
        let table = b"\
            1 1 0:1 / / rw - overlay overlay rw,lowerdir=l/1,upperdir=diff,workdir=work\n\
            2 1 0:2 / /far rw - nfs4 server:/a rw\n\
            3 1 0:3 / /far-upper rw - overlay none rw,lowerdir=/usr,upperdir=/far/up,workdir=/far/work\n\
            4 1 0:4 / /far-lower rw - overlay none rw,lowerdir=/far,upperdir=/near/up,workdir=/near/work\n\
            5 1 0:5 / /far-image rw - fuse.fuse2fs /far/a.img rw,user_id=1\n\
            6 1 0:6 / /near-image rw - fuse.ext4 /near/a.img rw,user_id=1\n\
            7 1 0:7 / /some-image rw - fuse.fuse2fs a.img rw,user_id=1\n\
            8 1 0:8 / /twice rw - overlay none rw,lowerdir=/usr,upperdir=/far-image/up,workdir=/far-image/work\n\
            9 1 0:9 / /some-upper rw - fuse.fuse-overlayfs fuse-overlayfs rw,user_id=1\n";
        let mounts = Mounts::parse(table).unwrap();
        let local = mounts.visible.iter().filter(|mount| mount.is_local());
        let local: BTreeSet<_> = local.map(|mount| mount.point.to_str().unwrap()).collect();
        assert_eq!(local, ["/", "/far-lower", "/near-image"].into());
    }

    #[test]
    fn unknown_types_and_automounters_are_ways_out_unless_shared_or_read_only() {
        let mounts = Mounts::parse(SITE).unwrap();
        let ways_out = |shares: &[PathBuf]| -> BTreeSet<_> {
            mounts.visible.iter().filter(|mount| mount.is_way_out(shares)).map(|mount| mount.kind.as_str()).collect()
        };
        assert_eq!(ways_out(&[]), ["autofs", "nfs4", "fuse.novel"].into());
        assert_eq!(ways_out(&["/home".into(), "/dat".into()]), ["fuse.novel"].into());
    }
}
