//! The carrier as a process: its conversation with the agent, and its loop.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use secmpi_proto::descriptors::receive_descriptors;
use secmpi_proto::fabric::{Choice, Endpoint, Peers, Report, Task};
use secmpi_proto::frame;

use crate::carrier::Carrier;
use crate::failure::Failure;
use crate::idle::{IdlePolicy, shorten_time_slice};
use crate::libfabric::{self, OpenEndpoint};

const MAX_MESSAGE: usize = 4 << 20;
const TICK: Duration = Duration::from_secs(1);
/// How often a busy carrier looks for ranks that have come or gone.
const SOCKET_INTERVAL: Duration = Duration::from_millis(1);

/// Serves the agent at the other end of `agent`, until it hangs up. An error means that it could not be told.
pub fn serve(mut agent: UnixStream) -> Result<()> {
    rustix::thread::set_name(c"secmpi-carrier")?;
    // No process of the same user may reach the device by tracing this one.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let describe = |error: &anyhow::Error| format!("{error:#}");
    let choice = match frame::read(&mut agent, MAX_MESSAGE)? {
        Task::List => {
            let answer = libfabric::providers().map_err(|error| describe(&error));
            return Ok(agent.write_all(&frame::encode(&answer))?);
        }
        Task::Open(choice) => choice,
    };
    let opened = open(&choice);
    agent.write_all(&frame::encode(&opened.as_ref().map(|(_, endpoint)| endpoint).map_err(describe)))?;
    let Ok((device, _)) = opened else { return Ok(()) };
    // The agent hangs up instead if the job is given up before it starts.
    let Ok(peers) = frame::read(&mut agent, MAX_MESSAGE) else { return Ok(()) };
    match carry(device, &peers, &mut agent) {
        Ok(()) => Ok(()),
        Err(failure) => Ok(agent.write_all(&frame::encode(&Report::from(failure)))?),
    }
}

fn open(choice: &Choice) -> Result<(OpenEndpoint, Endpoint)> {
    let device = OpenEndpoint::open(choice)?;
    let mut token = [0; 8];
    File::open("/dev/urandom").and_then(|mut random| random.read_exact(&mut token)).context("/dev/urandom")?;
    let endpoint =
        Endpoint { provider: device.provider().into(), address: device.address()?, token: u64::from_le_bytes(token) };
    Ok((device, endpoint))
}

fn carry(mut device: OpenEndpoint, peers: &Peers, agent: &mut UnixStream) -> Result<(), Failure> {
    for (node, endpoint) in peers.endpoints.iter().enumerate() {
        device.add_node(&endpoint.address).map_err(|error| Failure::Link { node, why: format!("{error:#}") })?;
    }
    let mut carrier = Carrier::new(device, peers)?;
    shorten_time_slice();
    let started = Instant::now();
    let mut idle = IdlePolicy::new(started);
    let mut next_tick = started + TICK;
    let mut next_look = started;
    loop {
        let has_worked = carrier.poll()?;
        let now = Instant::now();
        if now >= next_tick {
            // Time in which this process was stopped does not count against the other nodes.
            next_tick = now + TICK;
            for report in carrier.tick()? {
                agent.write_all(&frame::encode(&report)).context("cannot reach the agent")?;
            }
        }
        if has_worked {
            idle.note_work(now);
        }
        let sleeps = !has_worked && idle.should_sleep(now);
        if !sleeps && now < next_look {
            continue;
        }
        next_look = now + SOCKET_INTERVAL;
        let limit = if sleeps { next_tick - now } else { Duration::ZERO };
        if carrier.wait(&*agent, limit)? {
            let sockets = receive_descriptors(&*agent).context("cannot take a rank's connection")?;
            if sockets.is_empty() {
                return Ok(());
            }
            sockets.into_iter().for_each(|socket| carrier.open_port(socket.into()));
        }
    }
}
