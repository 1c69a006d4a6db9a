//! libfabric as a device. It is loaded at run time, and its headers are not needed to build this.

mod abi;
mod endpoint;
mod info;
#[cfg(test)]
mod layout_test;
mod library;

pub(crate) use endpoint::OpenEndpoint;
pub(crate) use info::providers;
