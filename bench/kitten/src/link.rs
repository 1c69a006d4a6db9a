//! The encrypted link's round trip and bandwidth, from rank 0 to its neighbour, rank 1, and to another node's rank 2.

use crate::{Figure, Outcome};
use secmpi_kitten::ranks::Ranks;
use std::time::{Duration, Instant};

const LONG: usize = 60_000;
const WINDOW: usize = 16;
/// Pays for the handshake, and for the emulator's first translation of the code.
const WARM_UP: Duration = Duration::from_millis(100);

pub(crate) fn measure(ranks: &mut Ranks, rank: usize, time: Duration) -> Outcome<Vec<Figure>> {
    let long: Vec<u8> = (0..LONG).map(|index| (index % 251) as u8).collect();
    if rank != 0 {
        return answer(ranks, &long).map(|()| Vec::new());
    }
    let mut figures = Vec::new();
    for (peer, place) in [(1, "in a node"), (2, "between nodes")] {
        let mut seconds_for =
            |burst: &[&[u8]]| exchange(ranks, peer, burst, WARM_UP).and_then(|_| exchange(ranks, peer, burst, time));
        let (round_trip, window) = (seconds_for(&[])?, seconds_for(&[&long[..]; WINDOW])?);
        let (value, rate) = (round_trip * 1e6, (LONG * WINDOW) as f64 / window / 1e6);
        figures.push(Figure { group: "latency", measure: format!("round trip {place}"), unit: "us", value });
        figures.push(Figure { group: "bandwidth", measure: format!("bandwidth {place}"), unit: "MB/s", value: rate });
        ranks.send(peer, &[]);
    }
    Ok(figures)
}

/// The mean seconds for sending `burst` and then eight bytes, and getting those back.
fn exchange(ranks: &mut Ranks, peer: usize, burst: &[&[u8]], time: Duration) -> Outcome<f64> {
    let (start, mut count) = (Instant::now(), 0u64);
    while count == 0 || start.elapsed() < time {
        count += 1;
        burst.iter().for_each(|message| ranks.send(peer, message));
        ranks.send(peer, &count.to_le_bytes());
        if ranks.receive(peer) != count.to_le_bytes() {
            return Err("an answer had wrong data".into());
        }
    }
    Ok(start.elapsed().as_secs_f64() / count as f64)
}

fn answer(ranks: &mut Ranks, long: &[u8]) -> Outcome<()> {
    loop {
        let message = ranks.receive(0);
        match message.len() {
            0 => return Ok(()),
            8 => ranks.send(0, &message),
            _ if message == long => {}
            _ => return Err("a long message had wrong data".into()),
        }
    }
}
