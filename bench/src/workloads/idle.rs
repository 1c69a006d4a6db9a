//! The cost of idle connections, which secmpi-link-bench measures below MPI, on this machine.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{install, shell};

#[derive(Deserialize, Serialize)]
pub(crate) struct Idle {
    pub idle_connections: u64,
    pub bytes_per_idle_connection: f64,
    pub latency_ns_alone: f64,
    pub latency_ns_with_idle: f64,
}

pub(super) fn program() -> Result<String> {
    install::find("libexec/secmpi/secmpi-link-bench")
}

pub(crate) fn run(program: &str, timeout: u32) -> Result<Idle> {
    let command = shell::within(timeout, program);
    serde_json::from_str(&shell::output(command)?).context("cannot read the output of secmpi-link-bench")
}
