//! The logins that lead to an agent of one job: the one that started it, and those by which its owner returns.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, SocketAddr};

use anyhow::{Context, Result};
use secmpi_proto::control::{BANNER, NO_AGENT};
use secmpi_proto::login::Announcement;
use secmpi_wire::PublicKey;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader, DuplexStream};
use tokio::net::{UnixListener, UnixStream};

use crate::facts;
use crate::runtime::{ignore_the_programs_signals, standard_streams};

const BUFFER: usize = 128 << 10;

/// Goes on in a child, which the end of the login cannot harm. The parent, which the login waits for, exits when the
/// returned pipe closes.
pub(crate) fn leave() -> Result<PipeWriter> {
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: there are no threads yet.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()).context("cannot fork"),
        0 => Ok(rustix::process::setsid().map(|_| writer)?),
        _ => {
            drop(writer);
            let _ = rustix::thread::set_name(c"secmpi-login");
            ignore_the_programs_signals();
            let _ = reader.read(&mut [0]);
            std::process::exit(0)
        }
    }
}

/// The standard streams as a connection. When it is dropped, nothing of the agent holds the login open.
pub(crate) fn take_streams(parent: Option<PipeWriter>) -> Result<DuplexStream> {
    io::stdout().write_all(BANNER)?;
    let (streams, (near, far)) = (standard_streams()?, tokio::io::duplex(BUFFER));
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    tokio::spawn(async move {
        secmpi_session::splice(after_line_ends(streams).await, far).await;
        let _ = rustix::stdio::dup2_stderr(&null);
        drop(parent);
    });
    Ok(near)
}

/// The owner has been sending these, in case a login script reads its input.
async fn after_line_ends<S: AsyncRead + Unpin>(streams: S) -> BufReader<S> {
    let mut streams = BufReader::new(streams);
    while let Ok(ahead @ [b'\n', ..]) = streams.fill_buf().await {
        let count = ahead.iter().take_while(|&&byte| byte == b'\n').count();
        streams.consume(count);
    }
    streams
}

/// Says where the agent listens, and lets go of the login.
pub(crate) fn announce(key: PublicKey, port: u16, parent: Option<PipeWriter>) -> Result<()> {
    let ips = facts::addresses()?.into_iter().map(|address| address.ip);
    writeln!(io::stdout(), "\n{}", Announcement::new(std::env::var("SLURMD_NODENAME").ok(), key, port, ips))?;
    if parent.is_some() {
        let null = File::options().write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdout(&null)?;
        rustix::stdio::dup2_stderr(&null)?;
    }
    // What Slurm carries to other nodes comes here too, and would wait for this one.
    std::thread::spawn(|| io::copy(&mut io::stdin(), &mut io::sink()));
    Ok(())
}

/// It has no file, so nothing is left of it. Anyone on the node can connect, and meets the same handshake as on TCP.
fn address(key: PublicKey) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("secmpi/{key}"))
}

pub(crate) fn listen(key: PublicKey) -> io::Result<UnixListener> {
    let listener = net::UnixListener::bind_addr(&address(key)?)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// Joins a new login to the agent that has this key.
pub(crate) async fn relay(key: PublicKey) -> Result<()> {
    let agent = match net::UnixStream::connect_addr(&address(key)?) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return Ok(io::stdout().write_all(NO_AGENT)?),
        agent => agent?,
    };
    agent.set_nonblocking(true)?;
    io::stdout().write_all(BANNER)?;
    secmpi_session::splice(after_line_ends(standard_streams()?).await, UnixStream::from_std(agent)?).await;
    Ok(())
}
