//! The `ssh` of a job. For one of the job's nodes it has the agent run the command in that node's sandbox. For any other
//! host it gives way to the node's own ssh.

mod arguments;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Error, Result, anyhow, bail};
use rustix::event::{PollFd, PollFlags, poll};
use secmpi_proto::frame;
use secmpi_proto::rank::SOCKET_VARIABLE;
use secmpi_proto::request::Reply;
use secmpi_proto::stdio::{Bytes, Input, Output};
use secmpi_sandbox::PROGRAMS;

use self::arguments::Arguments;

/// The name of the agent's socket for this program, in the job's private directory.
pub(crate) const SOCKET: &str = "ssh";
/// ssh's status for its own errors.
const FAILURE: u8 = 255;
/// Options that forward ports, or that use or make a connection without a command.
const UNSUPPORTED: &str = "DLNORWw";
/// Stands in for sshd's subsystem `sftp`, which `scp` uses. These are the server's places on Debian, Red Hat and SUSE.
const SFTP_SERVER: &str = r#"exec /bin/sh -c '
    for server in /usr/lib/openssh /usr/libexec/openssh /usr/lib/ssh /usr/libexec/ssh; do
        test -x $server/sftp-server && exec $server/sftp-server
    done
    echo "this node has no sftp-server: install it, or give scp the option -O" >&2; exit 127'"#;
const CHUNK: usize = 32 << 10;
const MAX_FRAME: usize = 1 << 20;

pub(crate) fn main(words: &[OsString]) -> ExitCode {
    run(words).unwrap_or_else(|error| {
        eprintln!("ssh: {error:#}");
        FAILURE.into()
    })
}

fn run(words: &[OsString]) -> Result<ExitCode> {
    let agent_socket =
        PathBuf::from(std::env::var_os(SOCKET_VARIABLE).context("this ssh works only inside a secmpi job")?);
    let directory = agent_socket.parent().context("the job has no directory")?;
    let Some(arguments) = Arguments::parse(words) else { return Err(become_real_ssh(directory, words)) };

    let mut agent = UnixStream::connect(directory.join(SOCKET)).context("cannot reach the job's agent")?;
    agent.write_all(&frame::encode(&(&arguments.host, address_of(&arguments.host))))?;
    let is_node: bool = frame::read(&mut agent, MAX_FRAME)?;
    if !is_node {
        return Err(become_real_ssh(directory, words));
    }
    if let Some(option) = arguments.find(UNSUPPORTED) {
        bail!(
            "within a secmpi job, ssh only runs commands, and takes no -{option}; connect to the node's port directly"
        );
    }
    let line = match (arguments.find("s"), &arguments.line) {
        (None, line) => line.clone(),
        (Some(_), Some(subsystem)) if subsystem == "sftp" => Some(SFTP_SERVER.into()),
        (Some(_), _) => bail!("within a secmpi job, the only subsystem of ssh is sftp"),
    };
    agent.write_all(&frame::encode(&line))?;
    frame::read::<Reply<()>>(&mut agent, MAX_FRAME)?.with_context(|| arguments.host.clone())?;

    // SAFETY: this process has only one thread so far.
    if arguments.find("f").is_some() && unsafe { libc::daemon(1, 1) } != 0 {
        return Err(io::Error::last_os_error()).context("cannot go to the background");
    }
    if arguments.find("fn").is_some() {
        // This fails if the command has ended already, and its output is there to be read.
        let _ = agent.write_all(&frame::encode(&Input::End));
    } else {
        let agent = agent.try_clone()?;
        std::thread::spawn(move || send_input(agent));
    }
    show_output(agent, &arguments.host)
}

/// The job's `/etc/hosts` has every name of its nodes.
fn address_of(host: &str) -> Option<Ipv4Addr> {
    (host, 0).to_socket_addrs().ok()?.find_map(|address| match address.ip() {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    })
}

/// Returns only if that fails.
fn become_real_ssh(directory: &Path, words: &[OsString]) -> Error {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let others = std::env::split_paths(&path).filter(|entry| *entry != directory.join(PROGRAMS));
    // The guard would lead the plain spelling `/usr/bin/ssh` back here.
    match others.map(|entry| entry.join("./ssh")).find(|program| program.is_file()) {
        Some(program) => Command::new(program).args(words).exec().into(),
        None => {
            anyhow!("that host is not a node of this job, and this node has no ssh with which to reach other hosts")
        }
    }
}

/// Fails once the command has ended, which is no fault.
fn send_input(mut agent: UnixStream) -> io::Result<()> {
    let mut chunk = vec![0; CHUNK];
    loop {
        match io::stdin().read(&mut chunk) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let stdin = io::stdin();
                poll(&mut [PollFd::new(&stdin, PollFlags::IN)], None)?;
            }
            // As with ssh, input that cannot be read has ended.
            Ok(0) | Err(_) => return agent.write_all(&frame::encode(&Input::End)),
            Ok(length) => agent.write_all(&frame::encode(&Input::Data(Bytes(chunk[..length].to_vec()))))?,
        }
    }
}

fn show_output(mut agent: UnixStream, host: &str) -> Result<ExitCode> {
    // Rust's own standard output would hold back what follows the last line's end.
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    loop {
        match frame::read(&mut agent, MAX_FRAME).with_context(|| format!("lost the command on {host}"))? {
            Output::Stdout(data) => write_all(&stdout, &data.0)?,
            Output::Stderr(data) => io::stderr().write_all(&data.0)?,
            Output::Exit(code) => return Ok(code.into()),
        }
    }
}

/// rsync and others hand ssh descriptors that do not block.
fn write_all(mut output: &File, mut data: &[u8]) -> io::Result<()> {
    while !data.is_empty() {
        match output.write(data) {
            Ok(length) => data = &data[length..],
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                poll(&mut [PollFd::new(output, PollFlags::OUT)], None)?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
