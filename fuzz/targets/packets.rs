//! Packets that a job sends on its private network. A pair of datagram sockets stands in for the device.
#![no_main]

use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::Duration;

use secmpi_mesh::{Addresses, Dialler, Events, Router, address_of};
use secmpi_proto::session::SessionKind;
use secmpi_session::Pipe;

const NODES: usize = 2;
/// The virtio header, which comes before each packet.
const OFFLOAD_HEADER: usize = 10;
/// Where a message has its IPv4 addresses.
const SOURCE: std::ops::Range<usize> = OFFLOAD_HEADER + 12..OFFLOAD_HEADER + 16;
const DESTINATION: std::ops::Range<usize> = OFFLOAD_HEADER + 16..OFFLOAD_HEADER + 20;

struct Agent;

impl Events for Agent {
    /// The peer has no address, so nothing is sent anywhere.
    fn open(&self, node: usize) -> Pipe {
        assert!(node < NODES, "a session was opened with a node that the job lacks");
        let key = Arc::new(secmpi_fuzz::key(0));
        let peer = secmpi_fuzz::key(1).public();
        let dialler = Dialler { key, peer, addresses: Vec::new(), detour: None };
        secmpi_session::dial(SessionKind::Packets, 600, None, dialler.into_dial())
    }

    fn blocked(&self, _wanted: String) {}
}

async fn route(message: &[u8]) {
    let (job, device) = UnixDatagram::pair().unwrap();
    job.set_nonblocking(true).unwrap();
    device.set_nonblocking(true).unwrap();
    let router = Router::new(device.into(), Addresses { nodes: NODES, ..Addresses::default() }).unwrap();
    if job.send(message).is_err() {
        return;
    }
    // The clock is paused, so this ends as soon as the router has nothing to do.
    let failure = tokio::time::timeout(Duration::from_secs(1), router.run(Agent)).await;
    assert!(failure.is_err(), "a packet ended the router: {failure:?}");

    let is_for_a_node = (0..NODES).any(|node| message.get(DESTINATION) == Some(&address_of(node).octets()));
    assert!(is_for_a_node || router.traffic().private_network == 0, "a packet for no node was sent on");
    let mut answer = vec![0; 1 << 16];
    if job.recv(&mut answer).is_ok() {
        assert_eq!(answer[DESTINATION], message[SOURCE], "a refusal went to another than the sender");
    }
}

libfuzzer_sys::fuzz_target!(|message: &[u8]| {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
    runtime.block_on(route(message));
});
