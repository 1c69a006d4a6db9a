//! The owner's port on the network between emulated nodes. Like any network, that is not trusted.

use std::io;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use secmpi_glue::Switch;
use secmpi_hafnium::Machine;
use secmpi_stream::frame::{Packet, mac};
use secmpi_stream::{Address, Carrier};

const TICK: Duration = Duration::from_millis(20);
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub(super) type Machines = Arc<Mutex<Vec<Machine>>>;

pub(super) struct Port {
    switch: Arc<Switch>,
    inbox: Receiver<Arc<[u8]>>,
    /// The frame that ended a wait, and the one that was last given out.
    held: Option<Arc<[u8]>>,
    given: Arc<[u8]>,
    machines: Machines,
    checked: Instant,
}

impl Port {
    /// Puts the machines, which are nodes 1, 2 and so on, on one switch with the owner.
    pub(super) fn connect(machines: Machines) -> anyhow::Result<Self> {
        let switch = Switch::new(None);
        let inbox = switch.listen(mac(Address::OWNER.node));
        let cables: Result<Vec<_>, _> = lock(&machines).iter_mut().map(Machine::network).collect();
        (1..).zip(cables?).try_for_each(|(node, cable)| switch.plug(mac(node), cable))?;
        Ok(Self { switch, inbox, held: None, given: Arc::default(), machines, checked: Instant::now() })
    }
}

pub(super) fn lock(machines: &Machines) -> std::sync::MutexGuard<'_, Vec<Machine>> {
    machines.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Carrier for Port {
    fn send(&mut self, to: Address, payload: &[u8]) -> io::Result<()> {
        let frame = Packet { from: Address::OWNER, to, payload }.to_ethernet();
        self.switch.forward(mac(Address::OWNER.node), &frame.into());
        Ok(())
    }

    fn receive(&mut self) -> io::Result<Option<(Address, &[u8])>> {
        self.given = self.held.take().or_else(|| self.inbox.try_recv().ok()).unwrap_or_default();
        Ok(Packet::from_ethernet(&self.given).map(|packet| (packet.from, packet.payload)))
    }

    /// Fails if a machine has stopped.
    fn wait(&mut self) -> io::Result<()> {
        self.held = self.held.take().or_else(|| self.inbox.recv_timeout(TICK).ok());
        if self.checked.elapsed() > CHECK_INTERVAL {
            self.checked = Instant::now();
            lock(&self.machines).iter_mut().try_for_each(Machine::check).map_err(io::Error::other)?;
        }
        Ok(())
    }
}
