//! The job that `secmpi vm up` runs: ping-pong and an allreduce over the bare link, with every byte checked.

use crate::ranks::Ranks;
use crate::{Agent, Output};
use std::sync::Arc;

/// Every ping is made of this, so that a look at the frames shows whether they are in clear.
pub const MARKER: &[u8] = b"secmpi self-test marker ";
const PING_SIZES: [usize; 4] = [1, 100, 5000, 60_000];

pub fn run(agent: Agent) -> ! {
    let agent = Arc::new(agent);
    let outcome = Ranks::connect(&agent).and_then(|mut ranks| {
        ping_pong(&agent, &mut ranks)?;
        allreduce(&agent, &mut ranks)?;
        agent.count(ranks.stats());
        Ok(ranks)
    });
    match outcome {
        Ok(_open_link) => {
            if agent.rank() == 0 {
                let line = format!("ping-pong and allreduce are correct; VMs tested: {}\n", agent.roster().nodes.len());
                agent.print(Output::Standard, line.as_bytes());
            }
            agent.exit(0)
        }
        Err(error) => agent.fail(format!("the self-test failed on rank {}: {error}", agent.rank())),
    }
}

/// Rank 0 pings each other rank, which answers with the bytes reversed.
fn ping_pong(agent: &Agent, ranks: &mut Ranks) -> Result<(), &'static str> {
    for size in PING_SIZES {
        let ping: Vec<u8> = MARKER.iter().copied().cycle().take(size).collect();
        let pong: Vec<u8> = ping.iter().copied().rev().collect();
        let correct = if agent.rank() == 0 {
            (1..agent.roster().nodes.len()).all(|rank| {
                ranks.send(rank, &ping);
                ranks.receive(rank) == pong
            })
        } else {
            let correct = ranks.receive(0) == ping;
            ranks.send(0, &pong);
            correct
        };
        correct.then_some(()).ok_or("ping-pong gave wrong data")?;
    }
    Ok(())
}

/// Every rank sends its vector to every other, so that each pair has shaken hands.
fn allreduce(agent: &Agent, ranks: &mut Ranks) -> Result<(), &'static str> {
    let (own, size) = (agent.rank(), agent.roster().nodes.len());
    let mut sums: Vec<f64> = (0..512).map(|index| (index * (own + 1)) as f64).collect();
    let bytes: Vec<u8> = sums.iter().flat_map(|term| term.to_le_bytes()).collect();
    let others = || (0..size).filter(|&rank| rank != own);
    others().for_each(|rank| ranks.send(rank, &bytes));
    for rank in others() {
        let terms = ranks.receive(rank);
        sums.iter_mut().zip(terms.as_chunks().0).for_each(|(sum, term)| *sum += f64::from_le_bytes(*term));
    }
    let correct = sums.iter().enumerate().all(|(index, &sum)| sum == (index * size * (size + 1) / 2) as f64);
    correct.then_some(()).ok_or("the allreduce gave wrong sums")
}
