//! A cluster's supervisor: it runs the boards, is their switch, and gives each VM's agent a port on loopback.

mod port;

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use secmpi_glue::Switch;
use secmpi_stream::{Address, Gate, Stack, frame};

use self::port::Port;
use crate::control::{Control, RESET, RUNNING, STATES, Spec, VmState};
use crate::machine::Machine;

const CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// Runs in the cluster's state directory, with the lock on standard input.
pub fn supervise() -> Result<()> {
    let spec: Spec = serde_json::from_str(&std::env::args().nth(1).context("only `secmpi vm up` starts this")?)?;
    let state = |vm: Address, name: &str| VmState {
        name: format!("node{}/{name}", vm.node),
        agent: SocketAddr::from((Ipv4Addr::LOCALHOST, 0)),
        address: vm.to_ip(),
        stopped: None,
    };
    let of_node = |node| (0..).zip(&spec.vms).map(move |(vm, name)| state(Address { node, vm }, name));
    let mut states = Vec::from_iter((1..=spec.nodes).flat_map(of_node));
    while Path::new(RUNNING).exists() {
        run(&spec, &mut states)?;
    }
    Ok(())
}

/// From one boot until the end or a reset.
fn run(spec: &Spec, states: &mut [VmState]) -> Result<()> {
    let (control, switch) = (Control(std::env::current_dir()?), Switch::new(None));
    let boot = |node| {
        let mut machine = Machine::boot(&control.machine(node), &spec.board, frame::mac(node))?;
        switch.plug(frame::mac(node), machine.network()?)?;
        Ok(Some(machine))
    };
    let mut machines = (1..=spec.nodes).map(boot).collect::<Result<Vec<_>>>()?;
    let stack = Stack::new(Port::new(switch), u32::from_ne_bytes(secmpi_wire::random()));
    let mut gates = Vec::new();
    for state in &mut *states {
        let gate = Gate::open(state.agent, Address::from_ip(state.address).context("it has no address")?)?;
        (state.agent, state.stopped) = (gate.address()?, None);
        gates.push(Some(gate));
    }
    publish(states)?;
    let _ = fs::remove_file(RESET);

    while Path::new(RUNNING).exists() && !Path::new(RESET).exists() {
        let (start, mut causes) = (Instant::now(), vec![None; gates.len()]);
        while start.elapsed() < CHECK_INTERVAL && causes.iter().all(Option::is_none) {
            stack.wait()?;
            for (gate, cause) in gates.iter_mut().zip(&mut causes) {
                if gate.as_mut().is_some_and(|gate| !gate.turn(&stack)) {
                    *cause = Some("it has crashed".to_owned());
                }
            }
        }
        for (machine, causes) in machines.iter_mut().zip(causes.chunks_mut(spec.vms.len())) {
            if let Some(Err(error)) = machine.as_mut().map(Machine::check) {
                causes.fill(Some(error.to_string()));
                *machine = None;
            }
        }
        if causes.iter().any(Option::is_some) {
            states.iter_mut().zip(causes).for_each(|(state, cause)| state.stopped = state.stopped.take().or(cause));
            publish(states)?;
            // An owner knows a dead node by its closed port.
            gates.iter_mut().zip(&*states).for_each(|(gate, state)| _ = gate.take_if(|_| state.stopped.is_some()));
        }
    }
    Ok(())
}

fn publish(states: &[VmState]) -> Result<()> {
    let next = Path::new(STATES).with_extension("new");
    Ok(fs::write(&next, serde_json::to_vec(states)?).and_then(|()| fs::rename(&next, STATES))?)
}
