//! Which names and attributes the kernel may believe without asking, and for how long.
//!
//! Making it drop attributes takes no lock, so it may keep those for a whole lease. Making it drop a name takes the
//! directory's lock, which a request may hold that is itself waiting for the node that recalls the name. Such a name
//! has to run out instead, so names get short lifetimes, which grow while a program keeps using them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::messages::{Attributes, GRACE, Ino, Kind, LEASE, MAX_NAME_TTL, Name, Place, Time};

/// As the offset of an invalidation, this tells the kernel to keep the inode's pages.
pub(super) const ATTRIBUTES_ONLY: i64 = -1;
const MIN_NAME_TTL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub(super) struct CachedName {
    first_asked: Instant,
    /// When it runs out, if the process that asked woke up at once. `None` if it never had a lifetime.
    pub until: Option<Instant>,
    pub is_missing: bool,
}

struct CachedAttributes {
    version: Time,
    last_told: Instant,
    until: Option<Instant>,
}

#[derive(Default)]
pub(super) struct KernelCache {
    /// By directory.
    names: HashMap<Ino, HashMap<Name, CachedName>>,
    attributes: HashMap<Ino, CachedAttributes>,
}

/// Whether a lease is one that is never recalled.
pub(super) fn is_permanent(lease: Duration) -> bool {
    lease > LEASE
}

/// The lifetime for a name or attributes that could not be recalled from the kernel for certain.
pub(super) fn ttl_without_recall(lease: Duration) -> Duration {
    if is_permanent(lease) { lease } else { Duration::ZERO }
}

fn may_be_alive(until: Option<Instant>, now: Instant) -> bool {
    until.is_some_and(|until| now < until + GRACE)
}

impl KernelCache {
    /// The kernel is about to be told of a name in a directory with this `lease`. Returns the name's lifetime.
    pub fn tell_name(&mut self, place: &Place, is_missing: bool, lease: Duration) -> Duration {
        if lease.is_zero() || is_permanent(lease) {
            return lease;
        }
        let now = Instant::now();
        let names = self.names.entry(place.parent).or_default();
        let is_new = !names.contains_key(&place.name);
        let name = names.entry(place.name.clone()).or_insert(CachedName { first_asked: now, until: None, is_missing });
        // A name that is missing for the first time is most often about to be made, perhaps by all nodes at once.
        if is_new && is_missing {
            return Duration::ZERO;
        }
        let ttl = (now - name.first_asked).clamp(MIN_NAME_TTL, MAX_NAME_TTL).min(lease);
        name.until = name.until.max(Some(now + ttl));
        name.is_missing = is_missing;
        ttl
    }

    /// The kernel is about to be told attributes along with a name. Returns their lifetime.
    ///
    /// It may not have the inode yet, and would then overlook a recall that came before the asking process woke up.
    pub fn tell_attributes_with_name(&mut self, attributes: &Attributes) -> Duration {
        if !attributes.lease.is_zero() && !is_permanent(attributes.lease) {
            self.note_version(attributes);
        }
        ttl_without_recall(attributes.lease)
    }

    /// The kernel has asked for these attributes. Returns their lifetime.
    ///
    /// It drops a file's old pages when it takes in a new version, but ignores an answer that a recall overtakes. So a
    /// file's version gets no lifetime, and needs no recall, when it is first told.
    pub fn tell_attributes(&mut self, attributes: &Attributes) -> Duration {
        if attributes.lease.is_zero() || is_permanent(attributes.lease) {
            return attributes.lease;
        }
        let was_told = self.attributes.get(&attributes.ino).is_some_and(|told| told.version == attributes.changed);
        let told = self.note_version(attributes);
        if !was_told && attributes.kind == Kind::File {
            return Duration::ZERO;
        }
        told.until = told.until.max(Some(told.last_told + attributes.lease));
        attributes.lease
    }

    fn note_version(&mut self, attributes: &Attributes) -> &mut CachedAttributes {
        let (version, last_told) = (attributes.changed, Instant::now());
        let told =
            self.attributes.entry(attributes.ino).or_insert(CachedAttributes { version, last_told, until: None });
        told.version = version;
        told.last_told = last_told;
        told
    }

    /// Whether the kernel may have the attributes. The caller has them dropped.
    pub fn take_attributes(&mut self, ino: Ino) -> bool {
        self.attributes.remove(&ino).is_some_and(|told| may_be_alive(told.until, Instant::now()))
    }

    /// The name, if the kernel may have it.
    pub fn name(&self, place: &Place) -> Option<CachedName> {
        let name = self.names.get(&place.parent)?.get(&place.name)?;
        may_be_alive(name.until, Instant::now()).then_some(*name)
    }

    /// In a rename, the kernel gives the new name the old one's lifetime.
    pub fn note_rename(&mut self, from: &Place, to: &Place) {
        let Some(old) = self.name(from) else { return };
        let new = self.names.entry(to.parent).or_default().entry(to.name.clone()).or_insert(old);
        new.until = new.until.max(old.until);
        new.is_missing = false;
    }

    /// How long the kernel may still have any name in this directory.
    pub fn names_left(&self, directory: Ino) -> Duration {
        let names = self.names.get(&directory).into_iter().flat_map(HashMap::values);
        let end = names.filter_map(|name| name.until).max();
        end.map_or(Duration::ZERO, |end| (end + GRACE).saturating_duration_since(Instant::now()))
    }

    /// Frees the memory of what has run out.
    pub fn sweep(&mut self) {
        let now = Instant::now();
        self.attributes.retain(|_, told| may_be_alive(told.until.max(Some(told.last_told)), now));
        self.names.retain(|_, names| {
            names.retain(|_, name| may_be_alive(name.until.max(Some(name.first_asked)), now));
            !names.is_empty()
        });
    }
}
