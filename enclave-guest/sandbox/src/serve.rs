//! Init's answers to the host program's calls. It gives them as the job's user, and sees what the job sees.

use std::fs::{File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{Access, access};
use rustix::process::Signal;

use crate::bind::Held;
use crate::message::{self, Call, Found, RawPath, Reply};
use crate::mounts::{Mounts, is_below};
use crate::plan::Plan;
use crate::spec::Isolation;
use crate::{connection_attempts, processes, spawn};

pub(crate) struct Server<'a> {
    pub plan: &'a Plan,
    /// Without links.
    pub shares: Vec<PathBuf>,
    /// The job's directory, which is writable only this way.
    pub store: Held,
    pub leaves_nothing: bool,
}

fn signal_from(number: i32) -> Result<Signal> {
    Signal::from_named_raw(number).with_context(|| format!("{number} is not a signal"))
}

impl Server<'_> {
    /// The first descriptor is the caller's socket.
    pub fn answer(&self, call: Call, mut descriptors: Vec<OwnedFd>) {
        let caller = descriptors.remove(0);
        if let Err(error) = self.carry_out(call, descriptors, &caller) {
            message::send_failure(&caller, &error);
        }
    }

    fn carry_out(&self, call: Call, mut brought: Vec<OwnedFd>, caller: &OwnedFd) -> Result<()> {
        let mut made: Option<OwnedFd> = None;
        match call {
            Call::Write { name, contents, mode } => self.at(&name, |path| create(path, mode)?.write_all(&contents))?,
            Call::Copy { name } => {
                let mut source = File::from(brought.pop().context("the file to copy is missing")?);
                self.at(&name, |path| io::copy(&mut source, &mut create(path, 0o755)?))?;
            }
            Call::Link { name, target } => self.at(&name, |path| symlink(&*target, path))?,
            Call::Listen { name } => made = Some(self.at(&name, |path| UnixListener::bind(path))?.into()),
            Call::Connect { name } => made = Some(self.at(&name, |path| UnixStream::connect(path))?.into()),
            Call::ListenTcp(address) => {
                ensure!(self.plan.network.is_some(), "the job has no network on this node");
                let listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
                // Every rank may connect at once.
                rustix::net::listen(&listener, libc::SOMAXCONN)?;
                made = Some(listener.into());
            }
            Call::WatchConnectionAttempts => {
                made = Some(connection_attempts::open().context("cannot watch the job's connections")?)
            }
            Call::UserNamespace => {
                // A kernel without user namespaces has no such link.
                let name = std::fs::read_link("/proc/self/ns/user").unwrap_or_default().display().to_string();
                return Ok(message::send(caller, &Reply::Ok(name), &[])?);
            }
            Call::Inspect(path) => return Ok(message::send(caller, &Reply::Ok(self.inspect(&path)?), &[])?),
            Call::Spawn(program) => {
                let streams = brought.try_into().map_err(|_| anyhow!("a standard stream is missing"))?;
                let limits =
                    if self.leaves_nothing { self.plan.limits.without_core_service() } else { self.plan.limits };
                let pid = spawn::start(program, streams, limits, self.plan.file_limit, caller)?;
                while let Ok((number, _)) = message::receive(caller) {
                    if let Ok(signal) = signal_from(number) {
                        processes::signal(signal, |process| process.group == pid);
                    }
                }
                spawn::outlive(pid);
                return Ok(());
            }
            Call::SignalAll { signal, except } => {
                processes::signal(signal_from(signal)?, |process| !except.contains(&process.pid));
            }
            Call::IsEmpty => return Ok(message::send(caller, &Reply::Ok(processes::is_empty()), &[])?),
            Call::KillAll => processes::kill_all(spawn::reap),
        }
        Ok(message::send(caller, &Reply::Ok(()), made.as_ref().map(AsFd::as_fd).as_slice())?)
    }

    /// Acts on a name in the job's directory.
    fn at<T>(&self, name: &str, action: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
        let is_inside = Path::new(name).components().all(|part| matches!(part, std::path::Component::Normal(_)));
        ensure!(is_inside, "{name:?} is not a name within the job's directory");
        action(&self.store.path().join(name))
            .with_context(|| format!("cannot use {}", self.plan.directory.join(name).display()))
    }

    fn inspect(&self, path: &Path) -> Result<Found> {
        let entered = access(path, Access::EXEC_OK);
        if entered == Err(rustix::io::Errno::LOOP) && is_below(path, &Mounts::read()?.automounters) {
            bail!(
                "{} is mounted on demand, and was not mounted when the job started: add it to PATH, so that secmpi \
                 mounts it first",
                path.display()
            );
        }
        let (real, mounts) = (path.canonicalize().unwrap_or_else(|_| path.to_owned()), Mounts::read()?);
        let mount = mounts.holding(&real);
        let network = mount.filter(|mount| !mount.is_local()).map(|mount| mount.kind.clone());
        let is_shared = is_below(&real, &self.shares);
        // `access` does not ask Landlock.
        let is_closed_by_landlock =
            self.plan.isolation == Isolation::Bare && !is_shared && (self.leaves_nothing || network.is_some());
        Ok(Found {
            is_enterable: entered.is_ok(),
            is_writable: access(path, Access::WRITE_OK).is_ok() && !is_closed_by_landlock,
            network,
            is_shared,
            is_memory: mount.is_some_and(|mount| mount.is_memory()),
            real: RawPath::new(real),
        })
    }
}

fn create(path: &Path, mode: u32) -> io::Result<File> {
    let file = OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(path)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    Ok(file)
}
