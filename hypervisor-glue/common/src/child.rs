//! Child processes that cannot outlive their parent.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, Stdio};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, set_parent_process_death_signal};

/// Killed when dropped, and when the thread that started it ends.
pub struct Child(pub process::Child);

impl Child {
    /// Runs `command` in the directory of `log`, to which its messages are added, and passes it `sockets`.
    ///
    /// Its arguments can then name files by relative paths, so that no user's path is ever parsed as an option.
    pub fn spawn(command: &mut Command, log: &Path, sockets: &[&impl AsFd]) -> std::io::Result<Self> {
        command.current_dir(log.parent().ok_or(std::io::ErrorKind::InvalidInput)?);
        let log = File::options().create(true).append(true).open(log)?;
        let inherited: Vec<RawFd> = sockets.iter().map(|socket| socket.as_fd().as_raw_fd()).collect();
        let prepare = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            for &fd in &inherited {
                // SAFETY: `sockets` stays open until `spawn` below has returned.
                fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::empty())?;
            }
            Ok(())
        };
        // SAFETY: between fork and exec, `prepare` makes only system calls.
        unsafe { command.pre_exec(prepare) };
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn().map(Self)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
