//! The entries of a directory, and their form in restic's trees.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};

use crate::holes::ZEROS;
use crate::id::Id;
use crate::node::{self, Directory, Node, NodeType};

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

    /// Its contents, if it is a directory.
    pub fn tree(&self) -> Option<Tree> {
        if let Kind::Directory(tree) = self.kind { Some(tree) } else { None }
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
            Kind::Symlink(_) => (NodeType::Symlink, 1 << 27),
            Kind::Fifo => (NodeType::Fifo, 1 << 25),
            Kind::Socket => (NodeType::Socket, 1 << 24),
        };
        let special: u32 = SPECIAL_BITS.iter().filter(|(unix, _)| self.mode & unix != 0).map(|(_, go)| go).sum();
        let mut node = Node {
            name: node::escape(&self.name),
            node_type,
            mode: go_type | special | self.mode & 0o777,
            mtime: timestamp(self.modified),
            atime: timestamp(self.accessed),
            ctime: timestamp(self.changed),
            inode: self.hard_link.map_or(0, |link| link.id),
            links: self.hard_link.map_or(0, |link| link.count.into()),
            ..Node::default()
        };
        match &self.kind {
            Kind::File(chunks) => {
                node.size = self.size();
                node.content = Some(chunks.iter().map(|chunk| chunk.id).collect());
            }
            Kind::Directory(tree) => {
                // restic has no use for a directory's count of links.
                node.links = tree.has_hard_links.into();
                node.subtree = Some(tree.id);
            }
            Kind::Symlink(target) => {
                node.linktarget = Some(String::from_utf8_lossy(target).into());
                node.linktarget_raw = str::from_utf8(target).is_err().then(|| BASE64_STANDARD.encode(target));
            }
            Kind::Fifo | Kind::Socket => {}
        }
        node
    }

    fn from_node(node: &Node, length: impl Fn(Id) -> Result<u32>) -> Result<Self> {
        let chunk = |&id: &Id| Ok(Chunk { id, length: length(id)? });
        let kind = match node.node_type {
            NodeType::File => Kind::File(node.content.iter().flatten().map(chunk).collect::<Result<_>>()?),
            NodeType::Dir => {
                let id = node.subtree.context("it is a directory without contents")?;
                Kind::Directory(Tree { id, has_hard_links: node.links > 0 })
            }
            NodeType::Symlink => Kind::Symlink(match &node.linktarget_raw {
                Some(raw) => BASE64_STANDARD.decode(raw)?,
                None => node.linktarget.clone().unwrap_or_default().into(),
            }),
            NodeType::Fifo => Kind::Fifo,
            NodeType::Socket => Kind::Socket,
            NodeType::Other => bail!("it is a device, which a volume cannot hold"),
        };
        let special: u32 = SPECIAL_BITS.iter().filter(|(_, go)| node.mode & go != 0).map(|(unix, _)| unix).sum();
        let has_other_names = node.node_type != NodeType::Dir && node.links > 1;
        Ok(Self {
            name: node::unescape(&node.name)?,
            kind,
            mode: special | node.mode & 0o777,
            modified: node.mtime.into(),
            accessed: node.atime.into(),
            changed: node.ctime.into(),
            hard_link: has_other_names.then_some(HardLink { id: node.inode, count: node.links as u32 }),
        })
    }
}

/// restic reads only years of four digits, so times beyond those become the nearest that it does.
fn timestamp(time: SystemTime) -> Timestamp {
    let (first, last) = (Timestamp::constant(-62_135_000_000, 0), Timestamp::constant(253_402_000_000, 0));
    Timestamp::try_from(time.clamp(first.into(), last.into())).expect("jiff has these years")
}

/// Whether a directory can have an entry of this name.
pub fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
}

fn check_names<'a>(sorted: impl Iterator<Item = &'a Entry>) -> Result<()> {
    let mut previous: &[u8] = b"";
    for Entry { name, .. } in sorted {
        ensure!(is_name(name), "{:?} cannot be a file's name", OsStr::from_bytes(name));
        ensure!(name != previous, "a directory has the name {:?} twice", OsStr::from_bytes(name));
        previous = name;
    }
    Ok(())
}

/// A [`Directory`] to be written.
#[derive(Serialize)]
struct SortedEntries<'a> {
    #[serde(serialize_with = "serialize_as_nodes")]
    nodes: Vec<&'a Entry>,
}

/// Makes one node at a time, since each holds a copy of its file's list of chunks.
fn serialize_as_nodes<S: Serializer>(entries: &[&Entry], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(entries.iter().map(|entry| entry.to_node()))
}

pub(crate) fn encode(entries: &[Entry]) -> Result<Vec<u8>> {
    let mut sorted: Vec<_> = entries.iter().collect();
    sorted.sort_unstable_by_key(|entry| &entry.name);
    check_names(sorted.iter().copied())?;
    let mut bytes = serde_json::to_vec(&SortedEntries { nodes: sorted })?;
    bytes.push(b'\n');
    bytes.extend_from_slice(TREE_END);
    Ok(bytes)
}

/// `length` gives each chunk's, which a tree does not hold.
pub(crate) fn decode(bytes: &[u8], length: impl Fn(Id) -> Result<u32>) -> Result<Vec<Entry>> {
    let tree: Directory = serde_json::from_slice(bytes).context("a directory is not in restic's format")?;
    let entry = |node: Node| Entry::from_node(&node, &length).with_context(|| format!("{:?}", node.name));
    let mut entries = tree.nodes.into_iter().flatten().map(entry).collect::<Result<Vec<_>>>()?;
    entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    check_names(entries.iter())?;
    Ok(entries)
}
