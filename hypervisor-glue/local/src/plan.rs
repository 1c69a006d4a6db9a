//! What the library and its helper program agree on.

/// How a program inside a node reaches that node's TPM. Each node has its own loopback interface.
pub const TCTI: &str = "swtpm:host=127.0.0.1,port=2321";

/// The most nodes in one cluster. Every node holds a neighbour entry for each of the others.
pub const MAX_NODES: usize = 512;
