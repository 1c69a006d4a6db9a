//! One node of a job, before it is reached.

use std::net::IpAddr;

use super::route::Route;

#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub name: String,
    pub route: Route,
    pub slots: Option<u32>,
    pub max_slots: Option<u32>,
    /// If not empty, the only addresses at which other nodes try to reach it.
    pub addresses: Vec<IpAddr>,
}
