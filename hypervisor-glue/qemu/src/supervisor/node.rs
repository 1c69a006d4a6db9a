//! A node's life: start, watch, stop, and start again when told.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use secmpi_glue::Switch;
use secmpi_glue::supervisor::{NodeState, NodeStatus};
use secmpi_proto::text::size;

use super::machine::{Machine, POLL};
use super::watchdog::{processor_time, verdict};
use crate::spec::{AGENT_ENDED, Security, Spec};

/// Heartbeats come every second.
const OVERDUE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    Start,
    Stop,
}

pub(super) struct SupervisedGuest {
    spec: Arc<Spec>,
    index: u8,
    agent: SocketAddr,
    switch: Arc<Switch>,
    control: Mutex<GuestControl>,
}

/// What a guest's thread and the supervisor's requests tell each other.
struct GuestControl {
    state: NodeState,
    order: Option<Order>,
}

impl SupervisedGuest {
    pub(super) fn new(spec: Arc<Spec>, index: u8, agent: SocketAddr, switch: Arc<Switch>) -> Self {
        let control = Mutex::new(GuestControl { state: NodeState::starting("launching"), order: Some(Order::Start) });
        Self { spec, index, agent, switch, control }
    }

    fn control(&self) -> MutexGuard<'_, GuestControl> {
        self.control.lock().expect("nothing panics while it holds the lock")
    }

    pub(super) fn status(&self) -> NodeStatus {
        let state = self.control().state.clone();
        NodeStatus {
            name: self.spec.name(self.index),
            agent: Some(self.agent),
            address: self.spec.address(self.index),
            state,
        }
    }

    pub(super) fn order(&self, order: Order) {
        *self.control() = GuestControl { state: NodeState::starting("launching"), order: Some(order) };
    }

    /// News of a run that has been ordered to end is dropped.
    fn publish(&self, state: NodeState) {
        let mut control = self.control();
        if control.order.is_none() {
            control.state = state;
        }
    }

    fn check_orders(&self) -> Result<()> {
        ensure!(self.control().order.is_none(), "it was told to stop");
        Ok(())
    }

    /// Returns when it has been ordered to stop.
    pub(super) fn run(&self) {
        let mut saved = false;
        loop {
            let order = self.control().order.take();
            match order {
                None => sleep(POLL),
                Some(Order::Stop) => return,
                Some(Order::Start) => {
                    let Err(cause) = self.start(&mut saved).and_then(|machine| self.watch(machine));
                    self.publish(NodeState::Stopped { cause: format!("{cause:#}") });
                }
            }
        }
    }

    fn start(&self, saved: &mut bool) -> Result<Machine> {
        let began = Instant::now();
        let go_on = || {
            let limit = self.spec.boot_timeout;
            ensure!(began.elapsed() < limit, "it was not ready after {} s (see --boot-timeout)", limit.as_secs());
            self.check_orders()
        };
        let restored = *saved;
        let mut machine = Machine::launch(&self.spec, self.index, self.agent, &self.switch, restored)?;
        if restored {
            self.publish(NodeState::starting("restoring its saved state"));
            // If that state is damaged, the next start is a boot.
            *saved = false;
            while !machine.is_running()? {
                go_on()?;
                sleep(POLL);
            }
            *saved = true;
        } else {
            self.publish(NodeState::starting("booting"));
            while machine.report()?.as_deref() != Some("checkpoint") {
                go_on()?;
                ensure!(!machine.firmware_gave_up(), "the firmware cannot boot the image");
            }
            *saved = self.save(&mut machine);
        }
        self.publish(NodeState::starting("starting its agent"));
        machine.resume()?;
        while machine.report()?.as_deref() != Some("ready") {
            go_on()?;
        }
        let start_seconds = began.elapsed().as_secs_f64();
        self.publish(NodeState::Ready { pid: machine.pid(), start_seconds, restored, silent_seconds: 0 });
        Ok(machine)
    }

    /// Only here, before any job: what a guest asks for later is never saved. SEV-SNP lets no host read its guest.
    fn save(&self, machine: &mut Machine) -> bool {
        if self.spec.security != Security::Tpm || self.spec.one_job.is_some() {
            return false;
        }
        self.publish(NodeState::starting("saving its measured state"));
        machine
            .save()
            .inspect_err(|error| eprintln!("{}: {error:#}; a reset will boot it", self.spec.name(self.index)))
            .is_ok()
    }

    /// Returns why the guest is gone.
    fn watch(&self, mut machine: Machine) -> Result<std::convert::Infallible> {
        let mut silence = Duration::ZERO;
        let mut used = processor_time(machine.pid());
        loop {
            self.check_orders()?;
            match machine.report()?.as_deref() {
                Some("alive") => (silence, used) = (Duration::ZERO, processor_time(machine.pid())),
                Some("out-of-memory") => {
                    bail!("it ran out of its {} of memory", size(u64::from(self.spec.memory_mib) << 20))
                }
                Some("agent-ended") => bail!(AGENT_ENDED),
                // Counted in polls, so that time in which the whole host stood still is left out.
                _ => silence += POLL,
            }
            if let NodeState::Ready { silent_seconds, .. } = &mut self.control().state {
                *silent_seconds = if silence < OVERDUE { 0 } else { silence.as_secs() };
            }
            let limit = self.spec.watchdog;
            if silence >= limit
                && let Some(cause) = verdict(limit, silence, processor_time(machine.pid()).saturating_sub(used))
            {
                bail!(cause);
            }
        }
    }
}
