//! Which nodes may cache what, and how that is recalled before a change. See `docs/internals/volume-coherence.md`.
//!
//! A lease on a file covers its attributes, and through them its data. A lease on a directory also covers its names,
//! and the names that it lacks. Every lease ends by itself, so a node that is silent or lost holds a change up only
//! until its own caches have run out.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tokio::time::Instant;

use crate::messages::{FOR_EVER, GRACE, Ino, LEASE, MAX_NAME_TTL, Name, ToClient};

/// After a recall, no lease is granted for this many times as long as it took. That limits the share of time that
/// nodes spend on recalls when they keep using one file.
const QUIET_FACTOR: u32 = 10;
const MIN_QUIET: Duration = Duration::from_millis(5);
const MAX_QUIET: Duration = Duration::from_secs(2);
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);

/// A recall that its node has yet to answer.
struct Recall {
    id: u64,
    sent: Instant,
    names: Vec<Name>,
    /// The node has moved a name into the directory since, of which its answer may not know.
    is_outdated: bool,
}

#[derive(Default)]
struct RecallHistory {
    open: Option<Recall>,
    /// The names that the node's kernel has dropped since the node last got a lease.
    dropped_names: HashSet<Name>,
}

struct Holder {
    node: usize,
    /// The end of its lease.
    lease_until: Instant,
    /// A recall takes only the names that are about to change from a kernel. It may keep the others until then.
    names_until: Instant,
    /// Most leases are never recalled, and there are very many.
    recalls: Option<Box<RecallHistory>>,
}

struct Record {
    holders: Vec<Holder>,
    quiet_until: Instant,
}

pub(super) struct Grants {
    records: HashMap<Ino, Record>,
    /// Whether one node can change what another has cached.
    is_shared: bool,
    last_recall: u64,
    next_sweep: Instant,
}

impl Holder {
    fn end(&self) -> Instant {
        self.lease_until.max(self.names_until)
    }

    fn is_being_recalled(&self) -> bool {
        self.recalls.as_ref().is_some_and(|recalls| recalls.open.is_some())
    }

    /// Whether it may have cached the inode's attributes, or one of these names in it.
    fn may_have_cached(&self, names: &[Name], now: Instant) -> bool {
        let is_dropped = |name| self.recalls.as_ref().is_some_and(|recalls| recalls.dropped_names.contains(name));
        now < self.lease_until || (now < self.names_until && !names.iter().all(is_dropped))
    }
}

impl Record {
    fn holder(&mut self, node: usize, now: Instant) -> &mut Holder {
        let known = self.holders.iter().position(|holder| holder.node == node);
        let index = known.unwrap_or_else(|| {
            self.holders.reserve_exact(1);
            self.holders.push(Holder { node, lease_until: now, names_until: now, recalls: None });
            self.holders.len() - 1
        });
        &mut self.holders[index]
    }

    fn drop_expired(&mut self, now: Instant) {
        self.holders.retain(|holder| now < holder.end());
    }
}

impl Grants {
    pub fn new(is_shared: bool) -> Self {
        Self { records: HashMap::new(), is_shared, last_recall: 0, next_sweep: Instant::now() }
    }

    fn record(&mut self, ino: Ino, now: Instant) -> &mut Record {
        let record = self.records.entry(ino).or_insert(Record { holders: Vec::new(), quiet_until: now });
        record.drop_expired(now);
        record
    }

    /// Returns how long the node may cache the inode, which is not at all while a change waits.
    pub fn grant(&mut self, node: usize, ino: Ino, is_directory: bool) -> Duration {
        if !self.is_shared {
            return FOR_EVER;
        }
        let now = Instant::now();
        let record = self.record(ino, now);
        if now < record.quiet_until || record.holders.iter().any(Holder::is_being_recalled) {
            return Duration::ZERO;
        }
        let holder = record.holder(node, now);
        holder.lease_until = now + LEASE + GRACE;
        holder.recalls = None;
        if is_directory {
            holder.names_until = holder.lease_until;
        }
        LEASE
    }

    fn holders(&self, ino: Ino) -> impl Iterator<Item = &Holder> {
        self.records.get(&ino).into_iter().flat_map(|record| &record.holders)
    }

    pub fn has_lease(&self, node: usize, ino: Ino) -> bool {
        let now = Instant::now();
        !self.is_shared || self.holders(ino).any(|holder| holder.node == node && now < holder.lease_until)
    }

    /// Whether the node has a lease, and no other has anything of the inode cached.
    pub fn is_sole_holder(&self, node: usize, ino: Ino) -> bool {
        let now = Instant::now();
        self.has_lease(node, ino) && self.holders(ino).all(|holder| holder.node == node || holder.end() <= now)
    }

    /// `node` is about to change the inode, and these `names` in it. Adds the recalls that this needs to `unsent`.
    ///
    /// Returns `None` if the change may go ahead, and otherwise the time at which one of the nodes in its way will
    /// have stopped caching even if it does not answer.
    pub fn recall_from_others(
        &mut self,
        node: usize,
        ino: Ino,
        names: &[Name],
        unsent: &mut Vec<(usize, ToClient)>,
    ) -> Option<Instant> {
        let record = self.records.get_mut(&ino)?;
        let now = Instant::now();
        let mut latest = None;
        for holder in &mut record.holders {
            if holder.node == node || !holder.may_have_cached(names, now) {
                continue;
            }
            latest = latest.max(Some(holder.end()));
            if holder.is_being_recalled() {
                continue;
            }
            self.last_recall += 1;
            let id = self.last_recall;
            let recall = Recall { id, sent: now, names: names.to_vec(), is_outdated: false };
            holder.recalls.get_or_insert_default().open = Some(recall);
            unsent.push((holder.node, ToClient::Recall { id, ino, names: names.to_vec() }));
        }
        latest
    }

    /// The node has answered a recall. Its kernel keeps other names of the directory for at most `names_left`.
    pub fn note_answer(&mut self, node: usize, ino: Ino, id: u64, names_left: Duration) {
        let Some(record) = self.records.get_mut(&ino) else { return };
        let Some(holder) = record.holders.iter_mut().find(|holder| holder.node == node) else { return };
        let Some(recalls) = &mut holder.recalls else { return };
        // An answer that comes after its lease has run out says nothing about a later lease.
        let Some(recall) = recalls.open.take_if(|recall| recall.id == id) else { return };

        let now = Instant::now();
        holder.lease_until = now;
        if !recall.is_outdated {
            holder.names_until = holder.names_until.min(now + names_left.min(LEASE));
            recalls.dropped_names.extend(recall.names);
        }
        let quiet = ((now - recall.sent) * QUIET_FACTOR).clamp(MIN_QUIET, MAX_QUIET);
        record.quiet_until = record.quiet_until.max(now + quiet);
    }

    /// The node has renamed a file into this directory. Its kernel goes on believing the new name for as long as it
    /// would have believed the old one, whether or not the node has a lease here.
    pub fn note_moved_name(&mut self, node: usize, directory: Ino, name: &Name) {
        if !self.is_shared {
            return;
        }
        let now = Instant::now();
        let holder = self.record(directory, now).holder(node, now);
        holder.names_until = holder.names_until.max(now + MAX_NAME_TTL + GRACE);
        let Some(recalls) = &mut holder.recalls else { return };
        recalls.dropped_names.remove(name);
        if let Some(recall) = &mut recalls.open {
            recall.is_outdated = true;
        }
    }

    /// Frees the memory of leases that have run out.
    pub fn sweep(&mut self) {
        let now = Instant::now();
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + SWEEP_INTERVAL;
        self.records.retain(|_, record| {
            record.drop_expired(now);
            !record.holders.is_empty() || now < record.quiet_until
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DIRECTORY: Ino = 7;

    /// Node 0 tries to change a name. Returns whether it must wait, and the ID of the recall that it has caused.
    fn change(grants: &mut Grants, name: &str) -> (bool, Option<u64>) {
        let mut unsent = Vec::new();
        let must_wait = grants.recall_from_others(0, DIRECTORY, &[Name::from(name)], &mut unsent).is_some();
        let id = unsent.pop().map(|message| match message {
            (1, ToClient::Recall { id, .. }) => id,
            _ => panic!("only node 1 is to be recalled"),
        });
        (must_wait, id)
    }

    fn leased_to_both() -> Grants {
        let mut grants = Grants::new(true);
        assert_eq!([0, 1].map(|node| grants.grant(node, DIRECTORY, true)), [LEASE; 2]);
        grants
    }

    #[test]
    fn a_change_waits_for_the_answer_to_its_own_recall_and_nobody_gets_a_lease_meanwhile() {
        let mut grants = leased_to_both();
        assert_eq!(change(&mut grants, "a"), (true, Some(1)));
        assert_eq!(grants.grant(2, DIRECTORY, true), Duration::ZERO);
        grants.note_answer(1, DIRECTORY, 99, Duration::ZERO);
        assert_eq!(change(&mut grants, "a"), (true, None));
        grants.note_answer(1, DIRECTORY, 1, Duration::ZERO);
        assert_eq!(change(&mut grants, "b"), (false, None));
        assert!(grants.is_sole_holder(0, DIRECTORY));
    }

    #[test]
    fn names_that_a_kernel_keeps_are_recalled_one_by_one() {
        let mut grants = leased_to_both();
        change(&mut grants, "a");
        grants.note_answer(1, DIRECTORY, 1, LEASE);
        assert_eq!(change(&mut grants, "a"), (false, None));
        assert_eq!(change(&mut grants, "b"), (true, Some(2)));
        assert!(!grants.is_sole_holder(0, DIRECTORY));
    }

    #[test]
    fn a_name_that_was_moved_in_during_a_recall_is_recalled_again() {
        let mut grants = leased_to_both();
        change(&mut grants, "a");
        grants.note_moved_name(1, DIRECTORY, &Name::from("a"));
        grants.note_answer(1, DIRECTORY, 1, Duration::ZERO);
        assert_eq!(change(&mut grants, "a"), (true, Some(2)));
    }
}
