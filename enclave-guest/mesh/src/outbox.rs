//! The packets on their way to one peer. Any worker may add some.
//!
//! While the socket keeps up, a packet is sealed straight from the buffer that it was read into. Otherwise it joins the
//! backlog, which the connection's own task sends as the socket makes room.

use std::io;
use std::sync::{Mutex, MutexGuard};

use secmpi_proto::status::Traffic;
use secmpi_wire::record::RecordKind;
use tokio::sync::Notify;

use crate::backlog::Backlog;
use crate::budget::Budget;
use crate::packet;
use crate::writer::Writer;

/// The bytes that are sealed and then sent at once. They should stay in the processor's cache meanwhile.
const BATCH: usize = 192 << 10;
/// A turn of the backlog that is no longer than this is probably a message that somebody waits for.
const SHORT: usize = 8 << 10;

pub(crate) struct Outbox {
    state: Mutex<State>,
    /// Tells the connection's task that the socket did not take a batch.
    pub overflow: Notify,
}

struct State {
    writer: Option<Writer>,
    /// Whether a new packet may be sealed at once. Then the backlog is empty.
    is_flowing: bool,
    backlog: Backlog,
    traffic: Traffic,
}

/// What [`Outbox::drain`] has left to do.
#[derive(PartialEq, Eq)]
pub(crate) enum Drained {
    Partly,
    Wholly,
}

impl Outbox {
    pub fn new(budget: &Budget) -> Self {
        let backlog = Backlog::new(budget.share());
        let state = State { writer: None, is_flowing: false, backlog, traffic: Traffic::default() };
        Self { state: Mutex::new(state), overflow: Notify::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while it holds the outbox")
    }

    /// What has been sealed so far.
    pub fn traffic(&self) -> Traffic {
        self.state().traffic
    }

    /// Takes a packet. Call [`Self::flush`] after the last of a batch.
    pub fn push(&self, packet: &[u8]) {
        let state = &mut *self.state();
        let Some(writer) = state.writer.as_mut().filter(|_| state.is_flowing) else {
            return state.backlog.push(packet);
        };
        seal_packet(writer, packet, &mut state.traffic);
        if writer.unsent() >= BATCH {
            self.send_batch(state);
        }
    }

    pub fn flush(&self) {
        let state = &mut *self.state();
        if state.is_flowing {
            self.send_batch(state);
        }
    }

    fn send_batch(&self, state: &mut State) {
        let Some(writer) = &mut state.writer else { return };
        // If the socket is broken rather than full, the connection's task meets the same error.
        if writer.send().is_err() {
            state.is_flowing = false;
            self.overflow.notify_one();
        }
    }

    /// Changes the connection. Packets wait until the backlog has been drained.
    pub fn connect(&self, writer: Option<Writer>) {
        let mut state = self.state();
        state.writer = writer;
        state.is_flowing = false;
    }

    /// Keeps new packets in the backlog, and sends what is already sealed. Fails with `WouldBlock` if the socket is full.
    pub fn hold_back(&self) -> io::Result<Drained> {
        let mut state = self.state();
        state.is_flowing = false;
        state.writer.as_mut().ok_or(io::ErrorKind::NotConnected)?.send()?;
        Ok(Drained::Wholly)
    }

    /// Sends the next part of the backlog. Fails with `WouldBlock` if the socket is full.
    pub fn drain(&self) -> io::Result<Drained> {
        let state = &mut *self.state();
        state.is_flowing = false;
        let writer = state.writer.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        writer.send()?;
        writer.ensure_room()?;
        state.backlog.take_turn(|packet| seal_packet(writer, packet, &mut state.traffic));
        if writer.unsent() <= SHORT {
            writer.send_apart()?;
        } else {
            writer.send()?;
        }
        state.is_flowing = state.backlog.is_empty();
        Ok(if state.is_flowing { Drained::Wholly } else { Drained::Partly })
    }

    /// Adds a heartbeat, and frees the memory that is not in use.
    pub fn beat(&self) {
        let mut state = self.state();
        state.backlog.shrink();
        let Some(writer) = &mut state.writer else { return };
        writer.shrink();
        // Any other record serves as well.
        if writer.unsent() == 0 {
            writer.seal(RecordKind::Message, &[]);
        }
    }

    /// Adds the session's last record.
    pub fn say_farewell(&self, reason: &str) {
        let mut state = self.state();
        state.is_flowing = false;
        let reason = &reason[..reason.floor_char_boundary(packet::MAX_PACKET)];
        if let Some(writer) = &mut state.writer {
            writer.seal(RecordKind::Close, reason.as_bytes());
        }
    }
}

fn seal_packet(writer: &mut Writer, packet: &[u8], traffic: &mut Traffic) {
    writer.seal(RecordKind::Message, packet);
    traffic.private_network += packet::length(packet) as u64;
    traffic.slow_path += packet::program_data(packet) as u64;
}
