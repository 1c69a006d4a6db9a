//! The encrypted link's round trip and bandwidth, between the first rank and the last.

use crate::figure::{Figure, Outcome};
use secmpi_kitten_rank::{Job, Ranks};
use std::time::{Duration, Instant};

const LONG: usize = 60_000;
const WINDOW: usize = 16;
/// Pays for the handshake, and for the emulator's first translation of the code.
const WARM_UP: Duration = Duration::from_millis(100);

pub(crate) fn measure(ranks: &mut Ranks, place: &str, time: Duration) -> Outcome<Vec<Figure>> {
    let (long, peer) = (Vec::from_iter((0..LONG).map(|index| (index % 251) as u8)), Job::get().size() - 1);
    if Job::get().rank() == peer {
        return answer(ranks, &long).map(|()| Vec::new());
    } else if Job::get().rank() > 0 {
        // On a core of its own it would poll, and so take one of the host's.
        std::thread::sleep(2 * (time + 2 * WARM_UP));
        return Ok(Vec::new());
    }
    let mut seconds_for =
        |burst: &[&[u8]]| exchange(ranks, peer, burst, WARM_UP).and_then(|_| exchange(ranks, peer, burst, time));
    let (round_trip, window) = (seconds_for(&[])?, seconds_for(&[&long[..]; WINDOW])?);
    ranks.send(peer, &[]);
    let (value, rate) = (round_trip * 1e6, (LONG * WINDOW) as f64 / window / 1e6);
    Ok(vec![
        Figure { group: "latency", measure: format!("round trip {place}"), unit: "us", value },
        Figure { group: "bandwidth", measure: format!("bandwidth {place}"), unit: "MB/s", value: rate },
    ])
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
