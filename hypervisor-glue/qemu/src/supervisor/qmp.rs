//! The little of the QEMU Machine Protocol that the supervisor needs.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

pub(super) struct Qmp {
    socket: BufReader<UnixStream>,
    /// What the events so far say of the guest's end.
    ending: Option<&'static str>,
}

impl Qmp {
    pub(super) fn connect(socket: UnixStream) -> Result<Self> {
        socket.set_read_timeout(Some(Duration::from_secs(100)))?;
        let mut qmp = Self { socket: BufReader::new(socket), ending: None };
        qmp.next()?;
        qmp.call("qmp_capabilities", json!({}))?;
        Ok(qmp)
    }

    pub(super) fn call(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = format!("{}\n", json!({ "execute": command, "arguments": arguments }));
        self.socket.get_mut().write_all(request.as_bytes())?;
        loop {
            let mut message = self.next()?;
            if let Some(result) = message.get_mut("return") {
                return Ok(result.take());
            } else if let Some(error) = message.get("error") {
                bail!("QEMU refused {command}: {}", error["desc"]);
            }
        }
    }

    /// Why the guest ended, if QEMU said so before it exited.
    pub(super) fn ending(&mut self) -> Option<&'static str> {
        while self.next().is_ok() {}
        self.ending
    }

    fn next(&mut self) -> Result<Value> {
        let mut line = String::new();
        ensure!(self.socket.read_line(&mut line)? > 0, "QEMU ended");
        let message: Value = serde_json::from_str(&line)?;
        if message["event"] == "SHUTDOWN" {
            self.ending = Some(match message["data"]["reason"].as_str() {
                Some("guest-panic") => "its kernel panicked",
                Some("guest-reset") => "it crashed or restarted itself",
                Some("guest-shutdown") => "it powered itself off",
                _ => "its QEMU was told to end",
            });
        }
        Ok(message)
    }
}
