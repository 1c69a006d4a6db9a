//! Requests about names and attributes. The asking kernel has made the same checks, but on what it knew.

use secmpi_store::HardLink;

use super::content::Content;
use super::stall::{Attempt, Stall, require};
use super::tree::{Body, Directory, Inode, Tree};
use crate::messages::{Changes, Ino, Kind, MAX_FILE, Place, Replace, Time, ToClient, When};

impl Tree {
    /// Tells a node what it has made of a name, if it caches that directory.
    fn report_name(&mut self, node: usize, place: &Place) -> Attempt<()> {
        if !self.grants.has_lease(node, place.parent) {
            return Ok(());
        }
        let target = match self.entries(place.parent)?.get(&place.name).copied() {
            Some(ino) => Some((ino, self.get(ino)?.kind())),
            None => None,
        };
        self.unsent.push((node, ToClient::NameChanged(place.clone(), target)));
        Ok(())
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
        self.claim_names(node, &[place], [])?;
        let body = match kind {
            Kind::File => Body::File(Content::default()),
            Kind::Directory => Body::Directory(Directory::default()),
            Kind::Symlink => Body::Symlink(target.into()),
            Kind::Fifo => Body::Fifo,
            Kind::Socket => Body::Socket,
        };
        let now = self.now();
        let ino = self.add(Inode::new(body, mode & 0o7777, now));
        self.attach(place, ino)?;
        self.report_name(node, place)?;
        Ok(ino)
    }

    /// Adds a file that a node has made in a delegated directory. Its programs have seen the directory with `time`.
    pub fn make_early(&mut self, node: usize, place: &Place, ino: Ino, mode: u32, time: Time) -> Attempt<()> {
        require(self.find(place)?.is_none(), libc::EEXIST)?;
        self.delegations.use_number(node, place.parent, ino)?;
        let now = self.now();
        self.insert(ino, Inode::new(Body::File(Content::default()), mode & 0o7777, now));
        self.attach(place, ino)?;
        self.directory(place.parent)?.changed_early = now;
        let directory = self.get(place.parent)?;
        directory.modified = time;
        directory.changed = time;
        Ok(())
    }

    pub fn link(&mut self, node: usize, ino: Ino, place: &Place) -> Attempt<()> {
        require(self.find(place)?.is_none(), libc::EEXIST)?;
        require(self.get(ino)?.kind() != Kind::Directory, libc::EPERM)?;
        require(!self.get(ino)?.parents.is_empty(), libc::ENOENT)?;
        self.claim_names(node, &[place], [ino])?;
        self.get(ino)?.hard_link.get_or_insert_with(|| HardLink { id: HardLink::new_id(), count: 0 });
        self.attach(place, ino)?;
        self.report_name(node, place)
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
        self.claim_names(node, &[place], [ino])?;
        self.detach(place, ino)?;
        self.report_name(node, place)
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
        self.claim_names(node, &[from, to], [ino].into_iter().chain(other))?;
        self.detach(from, ino)?;
        if let Some(other) = other {
            self.detach(to, other)?;
            if replace == Replace::Exchange {
                self.attach(from, other)?;
                self.grants.note_moved_name(node, from.parent, &from.name);
            }
        }
        self.attach(to, ino)?;
        self.grants.note_moved_name(node, to.parent, &to.name);
        self.report_name(node, from)?;
        self.report_name(node, to)
    }
}
