//! Gathers the mentions of hosts into a list that has each host once.

use std::collections::HashMap;

use super::entry::{Entry, Flaw, identity};
use super::error::Error;
use super::host::{Host, MAX_HOSTS};

/// Hosts in the order of their first mention.
#[derive(Default)]
pub(crate) struct Hosts {
    pub(crate) list: Vec<Host>,
    positions: HashMap<String, usize>,
}

impl Hosts {
    /// The position of a host, which is added unless it is known.
    pub(crate) fn include(&mut self, host: &Host) -> Result<usize, Error> {
        if !self.positions.contains_key(&identity(&host.host)) {
            self.add(Entry::from(host.clone())).map_err(Error::List)?;
        }
        Ok(self.positions[&identity(&host.host)])
    }

    pub(super) fn add(&mut self, entry: Entry) -> Result<(), Flaw> {
        let position = *self.positions.entry(identity(&entry.host.host)).or_insert(self.list.len());
        match self.list.get_mut(position) {
            Some(known) => entry.add_to(known),
            None if position == MAX_HOSTS => Err(Flaw::TooManyHosts),
            None => {
                self.list.push(entry.host);
                Ok(())
            }
        }
    }
}
