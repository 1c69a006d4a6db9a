//! What the rings and the carriers add to a short message. The fabric is in memory, and nothing is encrypted.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::channel;
use std::time::Instant;

use secmpi_fabric::FabricStream;
use secmpi_link::{Network, Token};

use crate::cluster::{Cluster, Rank};

/// The record of a message of up to 40 bytes.
const RECORD: [u8; 64] = [7; 64];
const MESSAGES: u32 = 20_000;
const ROUNDS: usize = 21;

/// Polls until a record has come, and calls `meanwhile` before each poll.
fn receive(rank: &mut Rank, stream: &mut FabricStream, tokens: &mut Vec<Token>, mut meanwhile: impl FnMut()) {
    tokens.clear();
    while tokens.is_empty() {
        meanwhile();
        rank.fabric.ready(tokens);
    }
    stream.read_exact(&mut [0; RECORD.len()]).unwrap();
}

/// Plays ping-pong, and returns the median time of one way in nanoseconds.
fn one_way(mut ranks: [Rank; 2], mut drive_carriers: impl FnMut(usize)) -> u128 {
    let mut tokens = Vec::new();
    let mut dialled = ranks[0].fabric.dial(&ranks[1].address).unwrap();
    dialled.write_all(&RECORD).unwrap();
    while ranks[1].poll().is_empty() {
        drive_carriers(0);
    }
    let mut streams = [dialled, ranks[1].fabric.accept().unwrap()];
    streams[1].read_exact(&mut [0; RECORD.len()]).unwrap();
    for (rank, stream) in ranks.iter_mut().zip(&streams) {
        rank.fabric.watch(stream, Token(0), false).unwrap();
    }
    let round = |_| {
        let started = Instant::now();
        for message in 0..MESSAGES as usize {
            let (sender, receiver) = (1 - message % 2, message % 2);
            streams[sender].write_all(&RECORD).unwrap();
            receive(&mut ranks[receiver], &mut streams[receiver], &mut tokens, || drive_carriers(sender));
        }
        (started.elapsed() / MESSAGES).as_nanos()
    };
    let mut times: [u128; ROUNDS] = std::array::from_fn(round);
    times.sort_unstable();
    times[ROUNDS / 2]
}

#[test]
#[ignore = "it measures, and judges nothing; run make bench-carrier"]
fn the_time_that_a_short_message_takes() {
    let mut cluster = Cluster::new(2);
    let ranks = [cluster.rank(0), cluster.rank(1)];
    let on_one_core = one_way(ranks, |sender| {
        cluster.carriers[sender].poll().unwrap();
        cluster.carriers[1 - sender].poll().unwrap();
    });
    println!("both ranks and both carriers on one core: {on_one_core} ns a message");

    let (offer, sockets) = channel();
    let is_over = AtomicBool::new(false);
    let on_two_cores = std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut cluster = Cluster::new(2);
            offer.send([cluster.socket(0), cluster.socket(1)]).unwrap();
            while !is_over.load(Relaxed) {
                cluster.carriers.iter_mut().for_each(|carrier| _ = carrier.poll().unwrap());
            }
        });
        let [first, second] = sockets.recv().unwrap();
        let time = one_way([Rank::attach(first, 0), Rank::attach(second, 1)], |_| {});
        is_over.store(true, Relaxed);
        time
    });
    println!("the ranks on one core and the carriers on another: {on_two_cores} ns from rank to rank");
}
