//! The entries of a directory, and their form in restic's trees.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use rustic_core::jiff::Timestamp;
use rustic_core::repofile::{self, Metadata, Node, NodeType};

use crate::holes::ZEROS;
use crate::id::Id;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: Vec<u8>,
    pub kind: Kind,
    /// The permission bits, within `0o7777`. No owner is stored: all belongs to whoever has the key.
    pub mode: u32,
    pub modified: SystemTime,
    pub accessed: SystemTime,
    pub changed: SystemTime,
    /// Set if this is one of several names of a file. Each of them carries the whole entry.
    pub hard_link: Option<HardLink>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    File(Vec<Chunk>),
    Directory(Tree),
    Symlink(Vec<u8>),
    Fifo,
    Socket,
}

/// A piece of a file, of any length but zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Chunk {
    pub id: Id,
    pub length: u32,
}

impl Chunk {
    /// Whether it is known to hold only zeros. Such a chunk need not be read, and may be too large for that.
    pub fn is_hole(&self) -> bool {
        ZEROS.iter().any(|zeros| zeros.id == self.id)
    }
}

/// A stored directory with all that is below it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tree {
    pub id: Id,
    /// False if no entry at any depth has a [`HardLink`], so that a search for a file's other names can pass it by.
    pub has_hard_links: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HardLink {
    /// The same for all names of a file, and for no other file of the snapshot.
    pub id: u64,
    /// How many names it had when this entry was written: 2 or more. Some may have been replaced since.
    pub count: u32,
}

impl HardLink {
    /// An identity that no other file has.
    pub fn new_id() -> u64 {
        u64::from_le_bytes(*Id::random().0.first_chunk().expect("an ID has 32 bytes"))
    }
}

/// Set-user-ID, set-group-ID and sticky: as Unix has them, and as Go, and hence restic, does.
const SPECIAL_BITS: [(u32, u32); 3] = [(0o4000, 1 << 23), (0o2000, 1 << 22), (0o1000, 1 << 20)];

/// White space after a tree's JSON, so that no ordinary file, such as `{"nodes":[]}`, has a tree's hash.
const TREE_END: &[u8] = b" \t\t \r\t  \r\t\n";

impl Entry {
    /// The length of a file or of a link's target.
    pub fn size(&self) -> u64 {
        match &self.kind {
            Kind::File(chunks) => chunks.iter().map(|chunk| u64::from(chunk.length)).sum(),
            Kind::Symlink(target) => target.len() as u64,
            _ => 0,
        }
    }

    pub(crate) fn has_hard_links(&self) -> bool {
        match self.kind {
            Kind::Directory(tree) => tree.has_hard_links,
            _ => self.hard_link.is_some(),
        }
    }

    fn to_node(&self) -> Node {
        let (node_type, go_type) = match &self.kind {
            Kind::File(_) => (NodeType::File, 0),
            Kind::Directory(_) => (NodeType::Dir, 1 << 31),
            Kind::Symlink(target) => (NodeType::from_link(Path::new(OsStr::from_bytes(target))), 1 << 27),
            Kind::Fifo => (NodeType::Fifo, 1 << 25),
            Kind::Socket => (NodeType::Socket, 1 << 24),
        };
        let special: u32 = SPECIAL_BITS.iter().filter(|(unix, _)| self.mode & unix != 0).map(|(_, go)| go).sum();
        let meta = Metadata {
            mode: Some(go_type | special | self.mode & 0o777),
            mtime: Some(timestamp(self.modified)),
            atime: Some(timestamp(self.accessed)),
            ctime: Some(timestamp(self.changed)),
            inode: self.hard_link.map_or(0, |link| link.id),
            links: self.hard_link.map_or(0, |link| link.count.into()),
            ..Metadata::default()
        };
        let mut node = Node::new_node(OsStr::from_bytes(&self.name), node_type, meta);
        match &self.kind {
            Kind::File(chunks) => {
                node.meta.size = self.size();
                node.content = Some(chunks.iter().map(|chunk| chunk.id.rustic()).collect());
            }
            Kind::Directory(tree) => {
                // restic has no use for a directory's count of links.
                node.meta.links = tree.has_hard_links.into();
                node.subtree = Some(tree.id.rustic());
            }
            _ => {}
        }
        node
    }

    fn from_node(node: &Node, length: impl Fn(Id) -> Result<u32>) -> Result<Self> {
        let meta = &node.meta;
        let chunk = |id: Id| Ok(Chunk { id, length: length(id)? });
        let kind = match &node.node_type {
            NodeType::File => {
                Kind::File(node.content.iter().flatten().map(|id| chunk((**id).into())).collect::<Result<_>>()?)
            }
            NodeType::Dir => {
                let id = (*node.subtree.context("it is a directory without contents")?).into();
                Kind::Directory(Tree { id, has_hard_links: meta.links > 0 })
            }
            link @ NodeType::Symlink { .. } => Kind::Symlink(link.to_link().as_os_str().as_bytes().into()),
            NodeType::Fifo => Kind::Fifo,
            NodeType::Socket => Kind::Socket,
            NodeType::Dev { .. } | NodeType::Chardev { .. } => bail!("it is a device, which a volume cannot hold"),
        };
        let mode = meta.mode.unwrap_or(0);
        let special: u32 = SPECIAL_BITS.iter().filter(|(_, go)| mode & go != 0).map(|(unix, _)| unix).sum();
        let time = |time: Option<Timestamp>| time.map_or(UNIX_EPOCH, SystemTime::from);
        Ok(Self {
            name: node.name().as_bytes().into(),
            kind,
            mode: special | mode & 0o777,
            modified: time(meta.mtime),
            accessed: time(meta.atime),
            changed: time(meta.ctime),
            hard_link: (!node.is_dir() && meta.links > 1)
                .then_some(HardLink { id: meta.inode, count: meta.links as u32 }),
        })
    }
}

/// restic reads only years of four digits, so times beyond those become the nearest that it does.
fn timestamp(time: SystemTime) -> Timestamp {
    let (first, last) = (Timestamp::constant(-62_135_000_000, 0), Timestamp::constant(253_402_000_000, 0));
    Timestamp::try_from(time.clamp(first.into(), last.into())).expect("jiff has these years")
}

fn check_names<'a>(sorted: impl Iterator<Item = &'a Entry>) -> Result<()> {
    let mut previous: &[u8] = b"";
    for Entry { name, .. } in sorted {
        let is_name = !matches!(&name[..], b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0);
        ensure!(is_name, "{:?} cannot be a file's name", OsStr::from_bytes(name));
        ensure!(name != previous, "a directory has the name {:?} twice", OsStr::from_bytes(name));
        previous = name;
    }
    Ok(())
}

pub(crate) fn encode(entries: &[Entry]) -> Result<Vec<u8>> {
    let mut sorted: Vec<_> = entries.iter().collect();
    sorted.sort_unstable_by_key(|entry| &entry.name);
    check_names(sorted.iter().copied())?;
    let (mut bytes, _) = repofile::Tree { nodes: sorted.into_iter().map(Entry::to_node).collect() }.serialize()?;
    bytes.extend_from_slice(TREE_END);
    Ok(bytes)
}

/// `length` gives each chunk's, which a tree does not hold.
pub(crate) fn decode(bytes: &[u8], length: impl Fn(Id) -> Result<u32>) -> Result<Vec<Entry>> {
    let tree: repofile::Tree = serde_json::from_slice(bytes).context("a directory is not in restic's format")?;
    let entry = |node: Node| Entry::from_node(&node, &length).with_context(|| format!("{:?}", node.name()));
    let mut entries = tree.nodes.into_iter().map(entry).collect::<Result<Vec<_>>>()?;
    entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    check_names(entries.iter())?;
    Ok(entries)
}
