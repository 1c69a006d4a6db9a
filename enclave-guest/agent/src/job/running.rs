//! What the owner can do to the job's program, on the first node.

use std::cell::{OnceCell, RefCell};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use anyhow::{Context, Result};
use rustix::termios::{Winsize, tcsetwinsize};
use secmpi_proto::control::WindowSize;
use secmpi_sandbox::Process;
use secmpi_session::Log;

use super::input::Input;

#[derive(Default)]
pub(crate) struct Running {
    /// While it runs.
    pub(super) process: RefCell<Option<Rc<Process>>>,
    pub(super) terminal: OnceCell<OwnedFd>,
    pub(super) input: OnceCell<Input>,
    pub output: Log,
}

impl Running {
    /// Signals its group, as a terminal would. A program that has ended ignores it.
    pub fn signal(&self, number: i32) {
        self.process.borrow().iter().for_each(|process| process.signal_group(number));
    }

    pub fn resize(&self, size: WindowSize) -> Result<()> {
        let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(tcsetwinsize(self.terminal.get().context("the program has no terminal")?, size)?)
    }

    pub fn input(&self) -> Result<&Input> {
        self.input.get().context("the program has not started")
    }
}
