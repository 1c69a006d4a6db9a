//! Packets that a job sends on its private network.
#![no_main]

use secmpi_mesh::{Addresses, Route, address_of, route};

const NODES: usize = 2;
/// The virtio header, which comes before each packet.
const OFFLOAD_HEADER: usize = 10;
/// Where a packet has its IPv4 addresses.
const SOURCE: std::ops::Range<usize> = OFFLOAD_HEADER + 12..OFFLOAD_HEADER + 16;
const DESTINATION: std::ops::Range<usize> = OFFLOAD_HEADER + 16..OFFLOAD_HEADER + 20;

libfuzzer_sys::fuzz_target!(|packet: &[u8]| {
    match route(packet, &Addresses { nodes: NODES, ..Addresses::default() }) {
        Route::Node(node) => {
            assert!(node < NODES, "a packet went to a node that the job lacks");
            assert_eq!(packet[DESTINATION], address_of(node).octets(), "a packet went to the wrong node");
        }
        Route::Refused { answer, .. } => {
            assert_eq!(answer[DESTINATION], packet[SOURCE], "a refusal went to another than the sender");
        }
        Route::Dropped => {}
    }
});
