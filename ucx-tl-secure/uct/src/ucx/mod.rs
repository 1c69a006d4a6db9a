//! The UCX that this process has loaded: its types, its functions, and the layouts that differ between its versions.

pub(crate) mod abi;
mod library;
mod slots;

pub(crate) use library::{Library, Ucx};
pub(crate) use slots::{InternalOps, reachability_slot, unsupported};
