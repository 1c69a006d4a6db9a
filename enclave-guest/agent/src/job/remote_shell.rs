//! `ssh NODE COMMAND` within a job. The request goes by way of the first node, which alone has links to all others.

use std::ffi::{OsStr, OsString};
use std::future::pending;
use std::net::Ipv4Addr;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};
use secmpi_proto::frame::{receive, send};
use secmpi_proto::peer::RemoteShell;
use secmpi_proto::stdio::Output;
use secmpi_sandbox::Command;
use secmpi_session::accept_call;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, copy, duplex, split};
use tokio::net::UnixStream;
use tokio::net::unix::pipe::Sender;
use tokio_util::either::Either;

use super::member::{Member, Started};
use super::state::{Job, live_member};
use super::stdin::Stdin;
use super::sync;

const LOCAL_BUFFER: usize = 64 << 10;

/// Serves the job's `ssh`. It names a host, hears whether that is a node, and then sends its command.
pub(super) async fn serve_client(job: Rc<Job>, mut client: UnixStream) -> Result<()> {
    let (host, address): (String, Option<Ipv4Addr>) = receive(&mut client).await?;
    let node = find_node(job.local.member()?, &host, address);
    send(&mut client, &node.is_some()).await?;
    let Some(node) = node else { return Ok(()) };
    let line = receive(&mut client).await?;
    serve(&job, RemoteShell { node, line }, client).await
}

fn find_node(member: &Member, host: &str, address: Option<Ipv4Addr>) -> Option<usize> {
    let by_address = |address: Ipv4Addr| match address.is_loopback() {
        true => Some(member.grant.node),
        false => member.addresses.node_at(address),
    };
    member.mpi.node_named(host).or_else(|| by_address(address?))
}

/// Runs the command here, or passes it on. A staged shell's directories are made the same before it and after it.
pub(crate) async fn serve(
    job: &Job,
    request: RemoteShell,
    mut client: impl AsyncRead + AsyncWrite + Unpin,
) -> Result<()> {
    sync::run(job).await;
    let command = accept_call::<RemoteShell, _>(&mut client, reach_command(job, request).await).await?;
    let (mut from_client, mut to_client) = split(client);
    let (mut from_command, mut to_command) = split(command);
    let until_client_leaves = async {
        // A command that has ended takes no more input, and its last output may still be on the way.
        if copy(&mut from_client, &mut to_command).await.is_err() {
            pending::<()>().await;
        }
    };
    let pass_output = async {
        loop {
            let piece: Output = receive(&mut from_command).await?;
            if matches!(piece, Output::Exit(_)) {
                sync::run(job).await;
                return Ok(send(&mut to_client, &piece).await?);
            }
            send(&mut to_client, &piece).await?;
        }
    };
    tokio::select! {
        () = until_client_leaves => Ok(()),
        result = pass_output => result,
    }
}

/// A stream that takes the command's [`Input`](secmpi_proto::stdio::Input) and gives its [`Output`].
async fn reach_command(job: &Job, request: RemoteShell) -> Result<impl AsyncRead + AsyncWrite + use<>> {
    let member = live_member(job)?;
    if request.node == member.grant.node {
        let (near, far) = duplex(LOCAL_BUFFER);
        job.spawn("ssh's command", attend(start(member, request.line).await?, far));
        return Ok(Either::Left(near));
    }
    let next_node = if member.is_first() { request.node } else { 0 };
    let link = job.link(next_node).context("there is no link to that node")?;
    Ok(Either::Right(link.open(request).await?))
}

/// As sshd does: in the user's shell and home directory. The environment is the job's, with what sshd would set.
async fn start(member: &Member, line: Option<OsString>) -> Result<Started> {
    let is_shell = member.user.shell.as_encoded_bytes().ends_with(b"sh") && Path::new(&member.user.shell).is_file();
    let shell = if is_shell { member.user.shell.clone() } else { "/bin/sh".into() };
    let arguments = line.map(|line| vec!["-c".into(), line]).unwrap_or_default();
    let mut directory = Path::new("/");
    if let Some(home) = member.mpi.environment.get(OsStr::new("HOME")).map(Path::new)
        && member.sandbox.inspect(home).await?.is_enterable
    {
        directory = home;
    }
    let log_in = |command: &mut Command| {
        command.directory = directory.into();
        command.environment.insert("PWD".into(), directory.into());
        command.environment.insert("SHELL".into(), shell.clone());
        for name in ["USER", "LOGNAME"] {
            command.environment.entry(name.into()).or_insert_with(|| member.user.name.clone());
        }
    };
    member.start_with(&shell, arguments, log_in).await
}

/// A command whose client has left goes on, as under sshd, and finds its streams closed.
async fn attend(Started { process, input, mut outputs }: Started, stream: DuplexStream) -> Result<()> {
    let (from_client, mut to_client) = split(stream);
    let send_output = async {
        while let Some(piece) = outputs.next().await {
            send(&mut to_client, &piece).await?;
        }
        Ok(send(&mut to_client, &Output::Exit(process.wait().await)).await?)
    };
    tokio::select! {
        result = send_output => result,
        result = take_input(from_client, input) => result,
    }
}

/// Returns only when the client has left.
async fn take_input(mut from_client: impl AsyncRead + Unpin, stdin: Sender) -> Result<()> {
    let mut stdin = Stdin::new(stdin);
    loop {
        stdin.take(receive(&mut from_client).await?).await;
    }
}
