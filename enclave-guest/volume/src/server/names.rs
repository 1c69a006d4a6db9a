//! Requests about names and attributes. The asking kernel has made the same checks, but on what it knew.

use std::ops::Bound;

use secmpi_store::HardLink;

use super::content::Content;
use super::stall::{Attempt, Stall, require};
use super::tree::{Body, Directory, Inode, Tree};
use crate::messages::{Changes, Ino, Kind, MAX_FILE, Name, Place, Replace, Reply, When};

/// The most entries in one reply.
const PAGE: usize = 4096;

impl Tree {
    pub fn list(&mut self, ino: Ino, after: &Name) -> Attempt<Reply> {
        let rest = self.entries(ino)?.range::<Name, _>((Bound::Excluded(after), Bound::Unbounded));
        let page: Vec<_> = rest.take(PAGE).map(|(name, &ino)| (name.clone(), ino)).collect();
        let entries = page.into_iter().map(|(name, ino)| Ok((name, ino, self.get(ino)?.kind())));
        let entries: Vec<_> = entries.collect::<Attempt<_>>()?;
        Ok(Reply::Entries { parent: self.ancestors(ino).nth(1).unwrap_or(ino), is_last: entries.len() < PAGE, entries })
    }

    pub fn change(&mut self, node: usize, ino: Ino, changes: &Changes) -> Attempt<()> {
        self.claim(node, [ino])?;
        if let Some(size) = changes.size {
            require(size <= MAX_FILE, libc::EFBIG)?;
            self.content(ino)?.resize(size).map_err(|chunk| Stall::Chunk(ino, chunk))?;
        }
        self.touch(ino, changes.size.is_some())?;
        let inode = self.get(ino)?;
        let now = inode.changed;
        let time = |when| if let When::At(time) = when { time } else { now };
        inode.mode = changes.mode.unwrap_or(inode.mode) & 0o7777;
        inode.accessed = changes.accessed.map_or(inode.accessed, time);
        inode.modified = changes.modified.map_or(inode.modified, time);
        Ok(())
    }

    pub fn make(&mut self, node: usize, place: &Place, kind: Kind, mode: u32, target: &[u8]) -> Attempt<Ino> {
        require(self.find(place)?.is_none(), libc::EEXIST)?;
        self.claim(node, [place.parent])?;
        let body = match kind {
            Kind::File => Body::File(Content::default()),
            Kind::Directory => Body::Directory(Directory::default()),
            Kind::Symlink => Body::Symlink(target.into()),
            Kind::Fifo => Body::Fifo,
            Kind::Socket => Body::Socket,
        };
        let now = self.now();
        let ino = self.add(Inode::new(body, mode & 0o7777, now));
        self.claim(node, [ino])?;
        self.attach(place, ino).map(|()| ino)
    }

    pub fn link(&mut self, node: usize, ino: Ino, place: &Place) -> Attempt<()> {
        require(self.find(place)?.is_none(), libc::EEXIST)?;
        require(self.get(ino)?.kind() != Kind::Directory, libc::EPERM)?;
        require(!self.get(ino)?.parents.is_empty(), libc::ENOENT)?;
        self.claim(node, [place.parent, ino])?;
        self.get(ino)?.hard_link.get_or_insert_with(|| HardLink { id: HardLink::new_id(), count: 0 });
        self.attach(place, ino)
    }

    fn check_removable(&mut self, ino: Ino, as_directory: bool) -> Attempt<()> {
        match as_directory {
            true => require(self.entries(ino)?.is_empty(), libc::ENOTEMPTY),
            false => require(self.get(ino)?.kind() != Kind::Directory, libc::EISDIR),
        }
    }

    pub fn remove(&mut self, node: usize, place: &Place, is_directory: bool) -> Attempt<()> {
        let ino = self.find(place)?.ok_or(Stall::Refused(libc::ENOENT))?;
        self.check_removable(ino, is_directory)?;
        self.claim(node, [place.parent, ino])?;
        self.detach(place, ino)
    }

    pub fn rename(&mut self, node: usize, from: &Place, to: &Place, replace: Replace) -> Attempt<()> {
        let (ino, other) = (self.find(from)?.ok_or(Stall::Refused(libc::ENOENT))?, self.find(to)?);
        require(other.is_none() || replace != Replace::Refuse, libc::EEXIST)?;
        require(other.is_some() || replace != Replace::Exchange, libc::ENOENT)?;
        if other == Some(ino) {
            return Ok(());
        }
        require(self.ancestors(to.parent).all(|above| above != ino), libc::EINVAL)?;
        match other {
            Some(other) if replace == Replace::Exchange => {
                require(self.ancestors(from.parent).all(|above| above != other), libc::EINVAL)?
            }
            Some(other) => {
                let is_directory = self.get(ino)?.kind() == Kind::Directory;
                self.check_removable(other, is_directory)?
            }
            None => {}
        }
        self.claim(node, [from.parent, to.parent, ino].into_iter().chain(other))?;
        self.detach(from, ino)?;
        if let Some(other) = other {
            self.detach(to, other)?;
            if replace == Replace::Exchange {
                self.attach(from, other)?;
            }
        }
        self.attach(to, ino)
    }
}
