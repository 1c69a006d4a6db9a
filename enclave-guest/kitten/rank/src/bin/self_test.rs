//! The job that `secmpi vm up` runs: ping-pong and an allreduce over the bare link, with every byte checked.

use secmpi_kitten_rank::{Job, Ranks};

const PING_SIZES: [usize; 4] = [1, 100, 5000, 60_000];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (mut ranks, job) = (Ranks::connect()?, Job::get());
    ping_pong(job, &mut ranks)?;
    allreduce(job, &mut ranks)?;
    ranks.finish()?;
    if job.rank() == 0 {
        println!("ping-pong and allreduce are correct; VMs tested: {}", job.size());
    }
    Ok(())
}

/// Rank 0 pings each other rank, which answers with the bytes reversed.
fn ping_pong(job: &Job, ranks: &mut Ranks) -> Result<(), &'static str> {
    for size in PING_SIZES {
        let ping: Vec<u8> = (0..251).cycle().take(size).collect();
        let pong: Vec<u8> = ping.iter().copied().rev().collect();
        let correct = if job.rank() == 0 {
            (1..job.size()).all(|rank| {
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
fn allreduce(job: &Job, ranks: &mut Ranks) -> Result<(), &'static str> {
    let (own, size) = (job.rank(), job.size());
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
