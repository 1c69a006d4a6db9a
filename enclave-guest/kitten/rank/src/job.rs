//! This rank's place in its job, as its agent tells it.

use std::error::Error;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use secmpi_proto::frame;
use secmpi_proto::rank::{Grant, MAX_GRANT, Report};
use secmpi_proto::stdio::Bytes;
use secmpi_stream::calls::Inbox;
use secmpi_stream::{Address, Stack};
use secmpi_wire::SigningKey;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::calls::{self, Give, Take};
use crate::frames::{Frames, Neighbour};
use crate::ring::Ring;

pub struct Job {
    pub(crate) grant: Grant,
    pub(crate) key: SigningKey,
    pub(crate) stack: Stack,
    /// The bytes that this rank has encrypted. The agent reads them from here.
    pub(crate) sealed_bytes: &'static AtomicU64,
    size: usize,
}

impl Job {
    /// The first call waits for every rank's. Outside a Kitten VM, it ends the process.
    pub fn get() -> &'static Self {
        static JOB: OnceLock<Job> = OnceLock::new();
        JOB.get_or_init(|| {
            Self::join().unwrap_or_else(|error| {
                eprintln!("secmpi: this program runs only in a Kitten VM of this version of secmpi: {error}");
                std::process::exit(1)
            })
        })
    }

    fn join() -> Result<Self, Box<dyn Error>> {
        let given = calls::take_all(Take::Grant)?.ok_or("it has no grant")?;
        let rest = &mut &given[..];
        let grant: Grant = frame::read(rest, MAX_GRANT)?;
        let inboxes: Vec<Inbox> = frame::read(rest, MAX_GRANT)?;
        let counter_address: usize = frame::read(rest, MAX_GRANT)?;
        let key = SigningKey::from_seed((*rest).try_into()?)?;
        // SAFETY: the agent has mapped a page there for the counter alone, and it stays until the rank ends.
        let sealed_bytes = unsafe { AtomicU64::from_ptr(counter_address as *mut u64) };

        let vm = |rank: usize| Address::from_ip(grant.addresses.get(rank)?.first()?.ip);
        let (own, all) =
            (vm(grant.node).ok_or("it has no address")?, exchange(&inboxes, || calls::give(Give::Wait, &[]))?);
        let mut neighbours = Vec::new();
        for (address, theirs) in all.iter().enumerate().filter_map(|(rank, theirs)| Some((vm(rank)?, theirs))) {
            let pair =
                inboxes.iter().find(|ours| ours.vm == address.vm).zip(theirs.iter().find(|its| its.vm == own.vm));
            if let Some((ours, theirs)) = pair.filter(|_| address.node == own.node) {
                let places = [ours.address as usize, calls::outbox(address.vm, theirs.handle)?];
                // SAFETY: the agent has mapped both for good, and each VM wipes its inboxes before a job.
                let [inbox, outbox] = places.map(|place| unsafe { Ring::at(place) });
                neighbours.push(Neighbour { address, inbox, outbox });
            }
        }
        let stack = Stack::new(Frames::new(neighbours, all.len()), u32::from_ne_bytes(secmpi_wire::random()));
        Ok(Self { grant, key, stack, sealed_bytes, size: all.len() })
    }

    pub fn rank(&self) -> usize {
        self.grant.node
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Waits until every rank has given an entry, and returns them all in the ranks' order. Frames move meanwhile.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(&self, entry: &T) -> io::Result<Vec<T>> {
        exchange(entry, || self.stack.wait())
    }

    pub(crate) fn report(&self, report: &Report) -> bool {
        calls::give_message(Give::Report, report).is_ok()
    }
}

fn exchange<T: Serialize + DeserializeOwned>(entry: &T, wait: impl Fn() -> io::Result<()>) -> io::Result<Vec<T>> {
    calls::give_message(Give::Offer, entry)?;
    loop {
        if let Some(all) = calls::take_all(Take::Collect)? {
            let entries: Vec<Bytes> = frame::read(&mut &all[..], all.len())?;
            return entries.iter().map(|entry| frame::read(&mut &entry.0[..], entry.0.len())).collect();
        }
        wait()?;
    }
}
