//! Telling the agent of an event.

use std::fmt::Arguments;
use std::io::{self, Cursor, Read, Write};
use std::os::unix::net::UnixStream;

use crate::next::fail;
use crate::node::Node;

/// Waits until the agent has taken the event, and returns whether the job is in its grace period. It allocates
/// nothing and leaves `errno` alone, so it may run in a signal handler and after `fork`.
pub(crate) fn try_tell(node: &Node, event: Arguments) -> io::Result<bool> {
    let before = io::Error::last_os_error();
    let exchange = || {
        let mut line = Cursor::new([0; 128]);
        writeln!(line, "{event}")?;
        let mut agent = UnixStream::connect(&node.events)?;
        agent.write_all(&line.get_ref()[..line.position() as usize])?;
        let mut answer = [0];
        agent.read_exact(&mut answer)?;
        Ok(answer == [1])
    };
    let result = exchange();
    fail(before.raw_os_error().unwrap_or(0));
    result
}

/// As [`try_tell`], for an event whose loss cannot make a job pass: a rank that is not seen to end counts as failed.
pub(crate) fn tell(node: &Node, event: Arguments) -> bool {
    try_tell(node, event).unwrap_or(false)
}
