//! The way to a VM's agent where a firewall keeps the login node from its port: a step on the VM's own node.

use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;

use anyhow::Result;
use secmpi_proto::control::{BANNER, NO_AGENT};
use secmpi_session::splice;
use tokio::net::TcpStream;

use crate::runtime::{block_on, ignore_the_programs_signals, standard_streams};

/// Joins the standard streams to the agent that listens at `agent`.
pub(crate) fn run(agent: SocketAddr) -> Result<()> {
    ignore_the_programs_signals();
    block_on(async {
        let connection = match TcpStream::connect(agent).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Ok(io::stdout().write_all(NO_AGENT)?),
            connection => connection?,
        };
        connection.set_nodelay(true)?;
        io::stdout().write_all(BANNER)?;
        splice(standard_streams()?, connection).await;
        Ok(())
    })
}
