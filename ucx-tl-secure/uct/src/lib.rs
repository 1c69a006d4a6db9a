//! `libuct_sectcp.so`: sectcp as a transport of an unmodified UCX. This is the only code that knows UCX.
//!
//! UCX calls an interface from one thread at a time, and its callbacks call the interface again. So an interface is
//! only ever borrowed shared, and no cell stays borrowed across a callback.
#![cfg_attr(feature = "linked", allow(dead_code, unused_imports))]

mod address;
#[cfg(not(feature = "linked"))]
mod agent;
mod complain;
mod config;
mod devices;
#[cfg(not(feature = "linked"))]
mod entry;
mod ep;
mod events;
mod iface;
mod job;
mod limits;
#[cfg(feature = "linked")]
pub mod linked;
mod memory;
#[cfg(not(feature = "linked"))]
mod network;
mod objects;
mod operations;
mod pending;
mod plain_tcp;
mod query;
mod register;
mod ucx;

#[cfg(feature = "linked")]
pub(crate) use linked::agent;
