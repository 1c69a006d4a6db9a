//! A shell on the console, and its command `secmpi-vms`, which is this program under another name.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command, ExitCode};
use std::time::Duration;

use secmpi_relay::primary::Obey;

const SOCKET: &str = "/secmpi-vms.socket";
/// The VMs' frames wait meanwhile.
const PATIENCE: Duration = Duration::from_secs(1);
/// Begins the answer to a command that has failed.
const FAILED: &str = "secmpi-vms: ";

#[derive(Default)]
pub(crate) struct Login {
    shell: Option<Child>,
    listener: Option<UnixListener>,
}

impl Login {
    pub fn attend(&mut self, obey: Obey) {
        if self.listener.is_none() {
            self.listener = UnixListener::bind(SOCKET).ok().filter(|listener| listener.set_nonblocking(true).is_ok());
        }
        if !self.shell.as_mut().is_some_and(|shell| matches!(shell.try_wait(), Ok(None))) {
            self.shell =
                Command::new("/bin/busybox").args(["setsid", "-c", "/bin/sh"]).env("PATH", "/bin").spawn().ok();
        }
        if let Some(Ok((stream, _))) = self.listener.as_ref().map(UnixListener::accept) {
            let _ = answer(stream, obey);
        }
    }
}

fn answer(mut stream: UnixStream, obey: Obey) -> io::Result<()> {
    stream.set_read_timeout(Some(PATIENCE))?;
    let line = io::read_to_string((&stream).take(256))?;
    stream.write_all(obey(&line).unwrap_or_else(|why| format!("{FAILED}{why}\n")).as_bytes())
}

pub(crate) fn command() -> ExitCode {
    let ask = || {
        let mut stream = UnixStream::connect(SOCKET)?;
        stream.write_all(Vec::from_iter(std::env::args().skip(1)).join(" ").as_bytes())?;
        stream.shutdown(Shutdown::Write).and_then(|()| io::read_to_string(stream))
    };
    let answer = ask().unwrap_or_else(|error| format!("{FAILED}this runs only in a Linux primary: {error}\n"));
    if answer.starts_with(FAILED) {
        eprint!("{answer}");
        return ExitCode::FAILURE;
    }
    print!("{answer}");
    ExitCode::SUCCESS
}
