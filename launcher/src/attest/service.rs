//! `secmpi attest serve` and `log`.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;

use anyhow::{Context, Result};
use secmpi_attest::{Service, ServiceFiles, check_audit_log};
use secmpi_wire::PublicKey;
use tokio::signal::unix::{SignalKind, signal};

use crate::console;

#[derive(clap::Args)]
pub(crate) struct ServeArgs {
    /// Admit nodes by the policy in this file. On SIGHUP the service reads the policy and the owners again
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// Serve the owners whose public keys this file lists, one on each line
    #[arg(long, value_name = "FILE")]
    owners: PathBuf,
    /// Keep the service's key, audit log and certificate cache in this directory
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// Listen at this address for secmpi commands
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:7410")]
    listen: SocketAddr,
    /// Answer GET /health and GET /metrics at this address, in plain HTTP [default: off]
    #[arg(long, value_name = "ADDRESS:PORT")]
    metrics: Option<SocketAddr>,
    /// Accept this many calls a second from each owner, in bursts of up to ten times as many. Admitting a node takes
    /// two or three calls
    #[arg(long, value_name = "CALLS", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    rate_limit: u32,
}

#[derive(clap::Args)]
pub(crate) struct LogArgs {
    /// The audit log, or the service's state directory
    #[arg(value_name = "FILE")]
    log: PathBuf,
    /// Require that the service with this public key signed the log
    #[arg(long, value_name = "KEY")]
    key: Option<PublicKey>,
    /// Require that the log still holds the entry with this hash, which an earlier check printed as the head
    #[arg(long, value_name = "HASH", value_parser = |text: &str| <[u8; 32] as hex::FromHex>::from_hex(text))]
    head: Option<[u8; 32]>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn serve(ServeArgs { policy, owners, state, listen, metrics, rate_limit }: ServeArgs) -> Result<ExitCode> {
    crate::console::block_on(async {
        let (mut reload, mut terminate, mut interrupt) =
            (signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        // A limit on the size of files then fails a write to the log, as a full disk does, instead of ending us.
        let _file_too_large = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
        let (socket, metrics) = (bind(listen)?, metrics.map(bind).transpose()?);
        let service = Service::open(ServiceFiles { policy, owners, state }, rate_limit)?;
        start(&service, socket, metrics)?;
        loop {
            tokio::select! {
                _ = reload.recv() => match service.reload() {
                    Ok(()) => console::note("reloaded the policy and the owners"),
                    Err(error) => console::note(format_args!("kept the old policy and owners: {error}")),
                },
                _ = terminate.recv() => return Ok(ExitCode::SUCCESS),
                _ = interrupt.recv() => return Ok(ExitCode::SUCCESS),
            }
        }
    })
}

fn bind(address: SocketAddr) -> Result<TcpListener> {
    let socket = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    // The standard library's backlog would drop connections when many launchers come at once.
    rustix::net::listen(&socket, 4096)?;
    Ok(socket)
}

fn start(service: &Service, socket: TcpListener, metrics: Option<TcpListener>) -> Result<()> {
    if let Some(socket) = metrics {
        console::note(format_args!("health and metrics at http://{}", socket.local_addr()?));
        let service = service.clone();
        thread::spawn(move || service.serve_metrics(&socket));
    }
    let address = socket.local_addr()?;
    let address = if address.ip().is_unspecified() { format!("HOST:{}", address.port()) } else { address.to_string() };
    console::note(format_args!("serving; use it with --attest {}@{address}", service.key()));
    let service = service.clone();
    thread::spawn(move || service.serve(&socket));
    Ok(())
}

pub(super) fn log(args: &LogArgs) -> Result<String> {
    let path = if args.log.is_dir() { args.log.join("audit.log") } else { args.log.clone() };
    let summary = check_audit_log(&path, args.key.as_ref(), args.head.as_ref())?;
    if summary.unfinished_bytes > 0 {
        console::note(format_args!("the log ends in {} bytes of an unfinished entry", summary.unfinished_bytes));
    }
    if args.json {
        return Ok(serde_json::to_string_pretty(&summary)?);
    }
    let (entries, head) = (summary.entries, hex::encode(summary.head));
    let service = summary.service.context("the log names no service")?;
    Ok(format!("the log is intact\nentries  {entries}\nservice  {service}\nhead     {head}"))
}
