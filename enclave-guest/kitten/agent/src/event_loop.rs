//! The loop that shares the VM's one core between the agent's tasks and the rank.

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use secmpi_node_runtime::{Agent, AgentLog, Listener};
use secmpi_wire::PublicKey;
use tokio::sync::Notify;
use tokio::task::LocalSet;

use crate::hardware::Hardware;
use crate::platform::{Attest, Kitten};
use crate::rank::{Turn, Vm};

/// A VM that owns its core stays awake for this long after a frame.
const AWAKE: Duration = Duration::from_millis(2);
/// It also stays awake if its rank's sleep ends within this time, since the next tick may come later than that.
const LONG_TICK: Duration = Duration::from_millis(50);

/// Serves `owner` until the VM fails.
pub fn serve(hardware: Hardware, owner: PublicKey, attest: Attest) -> Result<Infallible> {
    let log = AgentLog::default();
    let _logging = tracing::subscriber::set_default(log.subscriber());
    let vm = Rc::new(Vm::new(hardware)?);
    let agent = Agent::new(Kitten { vm, attest }, vec![owner], log)?;

    let tasks_wait = Arc::new(Notify::new());
    let on_park = tasks_wait.clone();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().on_thread_park(move || on_park.notify_one()).build()?;
    LocalSet::new().block_on(&runtime, take_turns(agent, &tasks_wait))
}

/// Each turn begins when no task can go on. The runtime never sleeps by itself, since only the mailbox can wake a VM.
async fn take_turns(agent: Rc<Agent<Kitten>>, tasks_wait: &Notify) -> Result<Infallible> {
    let vm = &agent.platform.vm;
    let listener = Listener::new(agent.clone());
    let mut last_frame = Instant::now();
    loop {
        tasks_wait.notified().await;
        if vm.frames.poll()? {
            last_frame = Instant::now();
            while let Some(connection) = vm.frames.accept() {
                listener.take(connection);
            }
            tasks_wait.notified().await;
            // The answers leave before the rank takes the core.
            vm.frames.poll()?;
            run_rank(&agent)?;
        } else if let Turn::Idle(wakes_at) = run_rank(&agent)? {
            let wakes_soon = wakes_at.is_some_and(|when| when < Instant::now() + LONG_TICK);
            let stays_awake = vm.owns_core && (wakes_soon || last_frame.elapsed() < AWAKE);
            if !stays_awake && !vm.frames.agent_has_work() {
                vm.frames.wait()?;
            }
            vm.naps.set(vm.naps.get() + 1);
        }
    }
}

fn run_rank(agent: &Agent<Kitten>) -> Result<Turn> {
    let Some(job) = agent.job() else { return Ok(Turn::Idle(None)) };
    let mut running = job.local.rank.borrow_mut();
    let Some((rank, _)) = running.as_mut() else { return Ok(Turn::Idle(None)) };
    let turn = rank.run()?;
    let Turn::Ended(end) = turn else { return Ok(turn) };
    if let Some((_, report_end)) = running.take() {
        // Nobody waits for it if the launcher has gone.
        let _ = report_end.send(end);
    }
    Ok(Turn::Busy)
}
