//! A node and images for the tests.

use secmpi_hafnium::{Images, NodeLayout};

pub fn node() -> NodeLayout {
    node_with("")
}

pub fn node_with(settings: &str) -> NodeLayout {
    let vms = "vm = [{ name = 'a', memory_mib = 128 }, { name = 'b', memory_mib = 64, cores = 2 }]";
    NodeLayout::parse(&format!("version = 1\nmemory_mib = 512\n{settings}\n{vms}")).unwrap()
}

/// The ELF header of a static arm64 program, and one segment of `size` bytes.
pub fn program(size: u64) -> Vec<u8> {
    let mut file = vec![0; 120];
    file[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    for (offset, value) in [(16, 2), (18, 183), (32, 64), (54, 56), (56, 1), (64, 1)] {
        file[offset] = value;
    }
    file[104..112].copy_from_slice(&size.to_le_bytes());
    file
}

pub fn images(agent: &[u8]) -> Images<'_> {
    Images { hafnium: b"hafnium", primary_kernel: b"primary!", relay: b"odd", secondary_kernel: b"kitten", agent }
}
