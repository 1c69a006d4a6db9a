//! Connections between ranks outlast an outage. `SECMPI_TEST_OUTAGE` sets its seconds.

use std::time::{Duration, Instant};

use secmpi_tests::{Job, Lab, Run, Sandbox, repository};

/// Scripts that begin and end an outage of the ranks' port on one host, which the agents do not see.
const DROPPED: [&str; 2] = [
    "nft 'table inet cut { chain in { type filter hook input priority 0; tcp dport 9000 drop; tcp sport 9000 drop; }; }'",
    "nft delete table inet cut",
];
const NO_ROUTE: [&str; 2] = [
    "for end in sport dport; do ip rule add ipproto tcp $end 9000 unreachable; done",
    "for end in sport dport; do ip rule del ipproto tcp $end 9000 unreachable; done",
];

fn seconds() -> u64 {
    std::env::var("SECMPI_TEST_OUTAGE").map_or(8, |seconds| seconds.parse().unwrap())
}

fn start(lab: &Lab, program: &str) -> Job {
    lab.secmpi("run", "node0:1,node1:1").words("--ports 9000-9000 nice -n 19").words(program).start()
}

fn on_both(lab: &Lab, script: &str) {
    (0..2).for_each(|node| drop(lab.admin(node, script)));
}

/// The program checks that each of its numbered messages arrives once, and in order.
fn stream_through([begin, end]: [&str; 2], length: usize) {
    let lab = Lab::new(Sandbox::new().with_program("stream.c"), 2);
    let mut job = start(&lab, &format!("./stream {length} stop"));
    job.await_line("rank 1 streams");
    on_both(&lab, begin);
    std::thread::sleep(Duration::from_secs(seconds()));
    lab.sandbox.write("stop", "");
    assert!(job.is_running());
    on_both(&lab, end);
    job.finish().succeeds().prints("stream ok: 2 ranks on 2 hosts");
}

#[test]
fn packets_are_dropped() {
    stream_through(DROPPED, 1 << 20);
}

#[test]
fn there_is_no_route() {
    stream_through(NO_ROUTE, 1000);
}

#[test]
fn the_first_call_falls_into_an_outage() {
    let lab = Lab::new(Sandbox::new().with_program("stream.c"), 2);
    on_both(&lab, DROPPED[0]);
    lab.sandbox.write("stop", "");
    let mut job = start(&lab, "./stream 1000 stop");
    std::thread::sleep(Duration::from_secs(seconds()));
    assert!(job.is_running());
    on_both(&lab, DROPPED[1]);
    job.finish().succeeds().prints("stream ok: 2 ranks on 2 hosts");
}

/// The link is cut for the agents too. The program checks every byte of each of its 16 streams.
#[test]
fn sockets_on_the_private_network_resume() {
    let lab = Lab::new(Sandbox::new(), 2);
    lab.sandbox.write("streams.py", std::fs::read(repository("tests/mpi/streams.py")).unwrap());
    let mut job = lab.secmpi("run", "node0:1,node1:1").words("/usr/bin/python3 streams.py stop").start();
    job.await_line("all streams flow");
    lab.cut_link(1);
    std::thread::sleep(Duration::from_secs(seconds()));
    lab.sandbox.write("stop", "");
    let mended = Instant::now();
    lab.mend_link(1);
    job.await_line_within("all streams ended whole", Duration::from_secs(180));
    println!("the last stream ended {:.1?} after an outage of {} s", mended.elapsed(), seconds());
    job.finish().succeeds();
}
