//! Files that are opened or made without waiting for the server.

use std::time::Duration;

use super::link::{Link, Private};
use crate::messages::{Attributes, Handle, Ino, Kind, Place, Request, Time, ToServer};

/// The server must hear of an open file before the lease on it ends, which takes up to [`super::link::UPKEEP`].
const MIN_LEASE_TO_OPEN: Duration = Duration::from_secs(1);

impl Link {
    /// Opens a file for reading if this node has a lease on it, which means that nobody has it open for writing.
    pub fn open_early(&mut self, ino: Ino, handle: Handle) -> Option<Attributes> {
        let attributes = self.cache.attributes(ino).filter(|attributes| attributes.lease > MIN_LEASE_TO_OPEN)?;
        self.unannounced.insert(handle, ino);
        Some(attributes)
    }

    /// Makes a file and opens it for writing, if its directory is delegated to this node.
    ///
    /// The server gives the file its true times, so the attributes that this returns have no lease.
    pub fn create_early(&mut self, place: &Place, mode: u32, handle: Handle) -> Option<Attributes> {
        let parent = place.parent;
        if self.delegations.is_used_up(parent) {
            // The server makes this file, and delegates the directory anew.
            self.return_directory(parent);
        }
        let is_free = self.cache.target(place) == Some(None) && self.cache.has_room_for_name(parent);
        // A snapshot would lack the file, and yet have what other nodes do after hearing of it.
        if !is_free || self.pause.is_some() {
            return None;
        }
        let directory = self.cache.attributes(parent)?;
        let (ino, now) = self.delegations.begin_file(parent)?;
        let time = now.max(Time(directory.changed.0 + 1));
        self.cache.note_name_change(place.clone(), Some((ino, Kind::File)));
        self.note_own_change(&Attributes { modified: time, changed: time, ..directory });

        let attributes = Attributes {
            ino,
            kind: Kind::File,
            mode: mode & 0o7777,
            links: 1,
            size: 0,
            allocated: 0,
            accessed: time,
            modified: time,
            changed: time,
            lease: Duration::ZERO,
        };
        self.opened(handle, true, &attributes, true, false);
        self.handles
            .entry(handle)
            .and_modify(|opened| opened.private = Some(Private { directory: parent, written: 0 }));
        self.call_soon(Request::CreateEarly { place: place.clone(), ino, mode, handle, time }, move |link, answer| {
            link.delegations.confirm_file(parent);
            if let Err(error) = answer {
                tracing::error!("the volume's server has not taken a new file: {error:?}");
                link.cache.forget(parent);
                link.handles.entry(handle).and_modify(|opened| opened.error = Some(error));
            }
        });
        Some(attributes)
    }

    pub fn return_directory(&mut self, directory: Ino) {
        if !self.delegations.remove(directory) {
            return;
        }
        for opened in self.handles.values_mut() {
            opened.private.take_if(|private| private.directory == directory);
        }
        self.tell(&ToServer::DirectoryReturned(directory));
    }

    /// A file is about to get a name by which other nodes could reach it without recalling its directory.
    pub fn end_privacy(&mut self) {
        for opened in self.handles.values_mut() {
            opened.private = None;
        }
    }
}
