//! The host program's hold on a sandbox.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpListener, UdpSocket, UnixListener, UnixStream};
use tokio::process::Child;
use tokio::sync::{Mutex, OnceCell};

use crate::connection_attempts::ConnectionAttempts;
use crate::layout::{SESSION, SHM};
use crate::message::{self, Call, Found, Program, RawPath, Reply};
use crate::plan::Plan;
use crate::spec::{Command, Devices, Isolation, Place, Spec};
use crate::{directory, spawn};

/// The first argument with which the host program is started again, to call [`crate::init`].
pub const INIT_VERB: &str = "sandbox";

const GONE: &str = "the job's sandbox has ended";

struct Socket(AsyncFd<OwnedFd>);

impl Socket {
    /// Also returns the other end, which blocks.
    fn pair() -> io::Result<(Self, OwnedFd)> {
        let (near, far) = message::pair()?;
        rustix::io::ioctl_fionbio(&near, true)?;
        // SAFETY: the descriptor is owned, and never closed or replaced while it is registered.
        Ok((Self(unsafe { AsyncFd::register(near) }?), far))
    }

    async fn send(&self, body: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.0.async_io(Interest::WRITABLE, |socket| message::send(socket, body, descriptors)).await
    }

    async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        self.0.async_io(Interest::READABLE, |socket| message::receive(socket)).await
    }

    async fn reply<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        let (reply, descriptors) = self.receive::<Reply<T>>().await.map_err(explain)?;
        Ok((reply.map_err(anyhow::Error::msg)?, descriptors))
    }
}

fn explain(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => anyhow!(GONE),
        _ => anyhow::Error::new(error).context("cannot reach the job's sandbox"),
    }
}

/// Dropping it ends the job too, but does not wait.
pub struct Sandbox {
    plan: Plan,
    socket: Socket,
    keeper: Mutex<Child>,
    loss: OnceCell<String>,
    is_destroyed: AtomicBool,
    leaves_nothing: bool,
}

impl Sandbox {
    /// Makes the job's directory, with `work`, `session` and `tmp` in it.
    pub async fn start(spec: Spec) -> Result<(Self, Devices)> {
        let (plan, (socket, far)) = (Plan::new(spec)?, Socket::pair()?);
        let mut command = tokio::process::Command::new("/proc/self/exe");
        command.arg0("secmpi-keeper").arg(INIT_VERB).stdin(far).stdout(Stdio::null()).stderr(Stdio::null());
        let stand_apart = || {
            // Slurm signals every process of a step, and a terminal every process of a group.
            spawn::block_signals(true);
            Ok(rustix::process::setsid().map(drop)?)
        };
        // SAFETY: `stand_apart` only makes system calls.
        let mut keeper = unsafe { command.pre_exec(stand_apart) }.spawn().context("cannot start the job's sandbox")?;
        drop(command);
        socket.send(&plan, &[]).await.map_err(explain)?;
        match socket.reply().await {
            Ok((leaves_nothing, mut devices)) => {
                let fuse = plan.volume.and_then(|_| devices.pop().zip(devices.pop()));
                let fuse = fuse.map(|(processes, device)| [device, processes]);
                let tun = (!devices.is_empty()).then_some(devices);
                let (keeper, loss) = (Mutex::new(keeper), OnceCell::new());
                Ok((
                    Self { plan, socket, keeper, loss, is_destroyed: false.into(), leaves_nothing },
                    Devices { tun, fuse },
                ))
            }
            Err(error) => {
                drop(socket);
                let _ = keeper.wait().await;
                Err(error)
            }
        }
    }

    /// Whether the node's files are read-only, since the job does not work in place.
    pub fn leaves_nothing(&self) -> bool {
        self.leaves_nothing
    }

    /// Where `work` in the job's directory leads.
    pub fn work_directory(&self) -> PathBuf {
        self.plan.work_directory()
    }

    /// Returns the socket that the reply comes on.
    async fn begin(&self, call: Call, descriptors: &[BorrowedFd<'_>]) -> Result<Socket> {
        let (near, far) = Socket::pair()?;
        self.socket.send(&call, &[&[far.as_fd()], descriptors].concat()).await.map_err(explain)?;
        Ok(near)
    }

    async fn call(&self, call: Call, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        self.begin(call, descriptors).await?.reply::<()>().await.map(drop)
    }

    async fn call_for_socket<T: From<OwnedFd>>(&self, call: Call) -> Result<T> {
        let ((), mut sockets) = self.begin(call, &[]).await?.reply().await?;
        let socket = sockets.pop().context("the sandbox sent no socket")?;
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(socket.into())
    }

    /// Writes a file in the job's directory.
    pub async fn write(&self, name: &str, contents: &[u8], mode: u32) -> Result<()> {
        self.call(Call::Write { name: name.into(), contents: contents.into(), mode }, &[]).await
    }

    /// Copies an executable file into the job's directory. Unlike a link's target, a container sees it.
    pub async fn copy(&self, name: &str, source: std::fs::File) -> Result<()> {
        self.call(Call::Copy { name: name.into() }, &[source.as_fd()]).await
    }

    /// Makes a symbolic link in the job's directory.
    pub async fn link(&self, name: &str, target: &Path) -> Result<()> {
        self.call(Call::Link { name: name.into(), target: RawPath::new(target) }, &[]).await
    }

    /// Listens on a socket in the job's directory.
    pub async fn listen(&self, name: &str) -> Result<UnixListener> {
        Ok(UnixListener::from_std(self.call_for_socket(Call::Listen { name: name.into() }).await?)?)
    }

    /// Connects, as the job's user, to a socket that the job has made in its `session` directory.
    pub async fn connect(&self, name: &str) -> Result<UnixStream> {
        Ok(UnixStream::from_std(self.call_for_socket(Call::Connect { name: format!("{SESSION}/{name}") }).await?)?)
    }

    /// Listens inside the job's network, on any port.
    pub async fn listen_tcp(&self, address: SocketAddr) -> Result<TcpListener> {
        Ok(TcpListener::from_std(self.call_for_socket(Call::ListenTcp(address)).await?)?)
    }

    /// Watches for the TCP connections that this node is asked for inside the job's network.
    pub async fn connection_attempts(&self) -> Result<ConnectionAttempts> {
        Ok(ConnectionAttempts(UdpSocket::from_std(self.call_for_socket(Call::WatchConnectionAttempts).await?)?))
    }

    /// What `/proc/self/ns/user` leads to for the job's processes, unless they start a container.
    pub async fn user_namespace(&self) -> Result<String> {
        Ok(self.begin(Call::UserNamespace, &[]).await?.reply().await?.0)
    }

    /// An absent path is just not enterable. One that the node has, but that the sandbox hides, is an error.
    pub async fn inspect(&self, path: &Path) -> Result<Place> {
        let (found, _) = self.begin(Call::Inspect(RawPath::new(path)), &[]).await?.reply().await?;
        let Found { real, is_enterable, is_writable, network, is_shared, is_memory } = found;
        let may_be_hidden = !is_enterable && network.is_none() || *real == *Path::new(SHM);
        if self.plan.isolation != Isolation::Bare && may_be_hidden && (!is_shared || is_enterable) {
            ensure!(
                !tokio::fs::canonicalize(path).await.is_ok_and(|outside| outside.starts_with(SHM)),
                "{} is in the node's {SHM}, and a job has a {SHM} of its own: move it, stage it, or name a directory \
                 below {SHM} with `--share`",
                path.display()
            );
        }
        Ok(Place { real: real.to_path_buf(), is_enterable, is_writable, network, is_shared, is_memory })
    }

    /// Starts a process in a session of its own, with default signal actions and no descriptor but its streams.
    pub async fn spawn(&self, command: Command) -> Result<Process> {
        let Command { program: name, arguments, environment, directory, umask, streams, terminal } = command;
        let program = Program { name, arguments, environment, directory: RawPath::new(directory), umask, terminal };
        let socket = self.begin(Call::Spawn(program), &streams.each_ref().map(AsFd::as_fd)).await?;
        let (id, _) = socket.reply().await?;
        Ok(Process { id, socket, status: OnceCell::new() })
    }

    /// Signals every process of the job. `except` has IDs as the job sees them.
    pub async fn signal_all(&self, signal: i32, except: &[i32]) -> Result<()> {
        self.call(Call::SignalAll { signal, except: except.into() }, &[]).await
    }

    /// Whether the job has no process. One whose sandbox has ended has none.
    pub async fn is_empty(&self) -> bool {
        let ask = async { self.begin(Call::IsEmpty, &[]).await?.reply().await };
        ask.await.map_or(true, |(is_empty, _)| is_empty)
    }

    /// Returns when no process is left. The files stay, and new processes can be started.
    pub async fn kill_all(&self) {
        if self.call(Call::KillAll, &[]).await.is_err() {
            // Init is gone, and the keeper ends when the job has.
            self.destroy_quietly().await;
        }
    }

    /// Says why, if the sandbox ends before [`Self::destroy`].
    pub async fn lost(&self) -> String {
        let listen = || async { self.socket.reply::<()>().await.err().map_or(GONE.into(), |error| error.to_string()) };
        let reason = self.loss.get_or_init(listen).await;
        if self.is_destroyed.load(Ordering::Relaxed) {
            std::future::pending::<()>().await;
        }
        reason.clone()
    }

    /// Processes and files are gone when this returns.
    pub async fn destroy(&self) {
        self.is_destroyed.store(true, Ordering::Relaxed);
        self.destroy_quietly().await;
    }

    async fn destroy_quietly(&self) {
        let _ = rustix::net::shutdown(&self.socket.0, rustix::net::Shutdown::Write);
        let mut keeper = self.keeper.lock().await;
        if !keeper.wait().await.is_ok_and(|status| status.success()) {
            // The keeper was killed. The socket closes when init has ended the job.
            let _ = self.socket.0.async_io(Interest::READABLE, |socket| self.drain(socket)).await;
            let paths: Vec<_> = self.plan.paths_on_node().map(Path::to_owned).collect();
            let _ =
                tokio::task::spawn_blocking(move || paths.iter().for_each(|path| drop(directory::erase(path)))).await;
        }
    }

    /// Reads to the socket's end, and keeps the first reason for [`Self::lost`].
    fn drain(&self, socket: &OwnedFd) -> io::Result<()> {
        loop {
            if let (Err(reason), _) = message::receive::<Reply<()>>(socket)? {
                let _ = self.loss.set(reason);
            }
        }
    }
}

/// Dropping it leaves the process running.
pub struct Process {
    id: i32,
    socket: Socket,
    status: OnceCell<u8>,
}

impl Process {
    /// As the job sees it.
    pub fn id(&self) -> i32 {
        self.id
    }

    /// The exit status, or 128 and the signal. It may be cancelled, and asked again.
    pub async fn wait(&self) -> u8 {
        // If init dies, so does the job.
        let killed = 128 + libc::SIGKILL as u8;
        *self.status.get_or_init(|| async { self.socket.receive().await.map_or(killed, |(status, _)| status) }).await
    }

    pub fn signal_group(&self, signal: i32) {
        let _ = message::send(&self.socket.0, &signal, &[]);
    }
}
