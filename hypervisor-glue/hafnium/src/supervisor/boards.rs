//! A cluster's boards, from one boot until they are powered off.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use secmpi_glue::Switch;
use secmpi_glue::supervisor::{NodeState, NodeStatus};
use secmpi_stream::{Address, Gate, Stack, frame};

use super::port::HostPort;
use crate::machine::Machine;
use crate::spec::{ClusterSpec, board_directory};

/// How often the boards' consoles are searched for a failure.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// The status of each VM, board after board. It lasts across resets, and so do the agents' ports.
pub(super) struct StatusTable(Mutex<Vec<NodeStatus>>);

impl StatusTable {
    pub(super) fn new(spec: &ClusterSpec) -> Self {
        let mut statuses = Vec::new();
        for node in 1..=spec.nodes {
            for (vm, name) in (0..).zip(&spec.vms) {
                let IpAddr::V4(address) = Address { node, vm }.to_ip() else { unreachable!("VMs have IPv4 addresses") };
                let name = format!("node{node}/{name}");
                statuses.push(NodeStatus { name, agent: None, address, state: NodeState::starting("launching") });
            }
        }
        Self(Mutex::new(statuses))
    }

    pub(super) fn all(&self) -> Vec<NodeStatus> {
        self.lock().clone()
    }

    pub(super) fn stop_all(&self, cause: &str) {
        for status in self.lock().iter_mut() {
            status.state = NodeState::Stopped { cause: cause.to_owned() };
        }
    }

    fn lock(&self) -> MutexGuard<'_, Vec<NodeStatus>> {
        self.0.lock().expect("nothing panics while it holds the table")
    }
}

pub(super) struct Boards<'a> {
    statuses: &'a StatusTable,
    stack: Stack,
    /// Those that have not failed, each with its number.
    machines: Vec<(u16, Machine)>,
    /// Those that have not stopped.
    vms: Vec<RunningVm>,
}

struct RunningVm {
    /// Its place in the status table.
    index: usize,
    node: u16,
    gate: Gate,
}

impl<'a> Boards<'a> {
    /// Powers the boards on. They run until this is dropped, or the calling thread ends.
    pub(super) fn boot(spec: &ClusterSpec, statuses: &'a StatusTable) -> Result<Self> {
        let began = Instant::now();
        let state_directory = std::env::current_dir()?;
        let switch = Switch::new(None);
        let mut machines = Vec::new();
        let mut vms = Vec::new();
        for node in 1..=spec.nodes {
            let mut machine = Machine::boot(&board_directory(&state_directory, node), &spec.board, frame::mac(node))?;
            switch.plug(frame::mac(node), machine.network()?)?;
            for vm in 0..spec.vms.len() as u16 {
                let index = vms.len();
                let status = &mut statuses.lock()[index];
                let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
                let gate = Gate::open(status.agent.unwrap_or(any_port), Address { node, vm })?;
                status.agent = Some(gate.address()?);
                status.state = NodeState::booted(machine.pid(), began.elapsed());
                vms.push(RunningVm { index, node, gate });
            }
            machines.push((node, machine));
        }
        let stack = Stack::new(HostPort::new(switch), u32::from_ne_bytes(secmpi_wire::random()));
        Ok(Self { statuses, stack, machines, vms })
    }

    /// Carries the owner's connections to the VMs, and records which VMs stop.
    pub(super) fn run_until(&mut self, must_stop: &AtomicBool) -> Result<()> {
        let mut last_check = Instant::now();
        while !must_stop.load(Ordering::Relaxed) {
            self.stack.wait()?;
            let mut crashed = Vec::new();
            for vm in &mut self.vms {
                if !vm.gate.turn(&self.stack) {
                    crashed.push(vm.index);
                }
            }
            // The console tells more about a crash than the network does, so it is read first.
            if !crashed.is_empty() || last_check.elapsed() >= CHECK_INTERVAL {
                self.check_machines();
                last_check = Instant::now();
            }
            self.stop_vms("it has crashed", |vm| crashed.contains(&vm.index));
        }
        Ok(())
    }

    /// Powers off each board that has failed.
    fn check_machines(&mut self) {
        for (node, mut machine) in std::mem::take(&mut self.machines) {
            match machine.check() {
                Ok(()) => self.machines.push((node, machine)),
                Err(error) => self.stop_vms(&error.to_string(), |vm| vm.node == node),
            }
        }
    }

    /// The cause is recorded before the VM's port closes, so an owner who finds it closed can learn why.
    fn stop_vms(&mut self, cause: &str, has_stopped: impl Fn(&RunningVm) -> bool) {
        for vm in self.vms.extract_if(.., |vm| has_stopped(vm)) {
            self.statuses.lock()[vm.index].state = NodeState::Stopped { cause: cause.to_owned() };
        }
    }
}
