//! The host's port on the network between emulated nodes. Like any network, that is not trusted.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use secmpi_glue::Switch;
use secmpi_stream::frame::{Packet, mac};
use secmpi_stream::{Address, Carrier};

/// The owner's connections are looked at this often.
const TICK: Duration = Duration::from_millis(4);

pub(super) struct HostPort {
    switch: Arc<Switch>,
    inbox: Receiver<Arc<[u8]>>,
    /// The frame that ended a wait, and the one that was last given out.
    held: Option<Arc<[u8]>>,
    given: Arc<[u8]>,
}

impl HostPort {
    pub fn new(switch: Arc<Switch>) -> Self {
        Self { inbox: switch.listen(mac(Address::OWNER.node)), switch, held: None, given: Arc::default() }
    }
}

impl Carrier for HostPort {
    fn send(&mut self, to: Address, payload: &[u8]) -> io::Result<()> {
        let frame = Packet { from: Address::OWNER, to, payload }.to_ethernet();
        self.switch.forward(mac(Address::OWNER.node), &frame.into());
        Ok(())
    }

    fn receive(&mut self) -> io::Result<Option<(Address, &[u8])>> {
        self.given = self.held.take().or_else(|| self.inbox.try_recv().ok()).unwrap_or_default();
        Ok(Packet::from_ethernet(&self.given).map(|packet| (packet.from, packet.payload)))
    }

    fn wait(&mut self) -> io::Result<()> {
        self.held = self.held.take().or_else(|| self.inbox.recv_timeout(TICK).ok());
        Ok(())
    }
}
