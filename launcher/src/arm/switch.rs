//! The network between emulated nodes, with the owner on one of its ports. Like any network, it is not trusted.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use secmpi_hafnium::Machine;
use secmpi_stream::frame::{MAX_ETHERNET, Packet};
use secmpi_stream::{Address, Carrier};

/// Frames that wait for one port. More are dropped, so that a stuck node holds up no other.
const QUEUE: usize = 1024;
const TICK: Duration = Duration::from_millis(20);
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub(super) type Machines = Arc<Mutex<Vec<Machine>>>;

pub(super) struct Switch {
    /// By node, and so the owner's first.
    ports: Arc<[SyncSender<Vec<u8>>]>,
    inbox: Receiver<Vec<u8>>,
    /// The frame that ended a wait, and the one that was last given out.
    held: Option<Vec<u8>>,
    given: Vec<u8>,
    machines: Machines,
    checked: Instant,
}

impl Switch {
    /// Its threads end with the machines.
    pub(super) fn connect(machines: Machines) -> anyhow::Result<Self> {
        let cables: Result<Vec<_>, _> = lock(&machines).iter_mut().map(Machine::network).collect();
        let cables = cables?;
        let (ports, queues): (Vec<_>, Vec<_>) = (0..=cables.len()).map(|_| sync_channel(QUEUE)).unzip();
        let (ports, mut queues) = (Arc::<[_]>::from(ports), queues.into_iter());
        let inbox = queues.next().expect("the owner has a port");
        for (cable, queue) in cables.into_iter().zip(queues) {
            let (ports, incoming) = (ports.clone(), cable.try_clone()?);
            std::thread::spawn(move || take_frames(incoming, &ports));
            std::thread::spawn(move || give_frames(cable, queue));
        }
        Ok(Self { ports, inbox, held: None, given: Vec::new(), machines, checked: Instant::now() })
    }
}

pub(super) fn lock(machines: &Machines) -> std::sync::MutexGuard<'_, Vec<Machine>> {
    machines.lock().unwrap_or_else(PoisonError::into_inner)
}

fn take_frames(cable: UnixStream, ports: &[SyncSender<Vec<u8>>]) -> io::Result<()> {
    let mut cable = BufReader::with_capacity(64 << 10, cable);
    loop {
        let mut length = [0; 4];
        cable.read_exact(&mut length)?;
        let length = Some(u32::from_be_bytes(length) as usize).filter(|&length| length <= MAX_ETHERNET);
        let mut frame = vec![0; length.ok_or(ErrorKind::InvalidData)?];
        cable.read_exact(&mut frame)?;
        forward(frame, ports);
    }
}

fn give_frames(mut cable: UnixStream, queue: Receiver<Vec<u8>>) -> io::Result<()> {
    queue.iter().try_for_each(|frame| cable.write_all(&[&(frame.len() as u32).to_be_bytes(), &frame[..]].concat()))
}

fn forward(frame: Vec<u8>, ports: &[SyncSender<Vec<u8>>]) {
    if let Some(port) = Packet::from_ethernet(&frame).and_then(|packet| ports.get(usize::from(packet.to.node))) {
        let _ = port.try_send(frame);
    }
}

impl Carrier for Switch {
    fn send(&mut self, to: Address, payload: &[u8]) -> io::Result<()> {
        forward(Packet { from: Address::OWNER, to, payload }.to_ethernet(), &self.ports);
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
