//! Telling the agent of an event.

use std::fmt::Arguments;
use std::io::{self, Cursor, Read, Write};
use std::os::unix::net::UnixStream;

use crate::next::fail;
use crate::node::Node;

/// Waits until the agent has taken the event, and returns whether the job is in its grace period. It allocates
/// nothing and leaves `errno` alone, so it may run in a signal handler and after `fork`.
pub(crate) fn tell(node: &Node, event: Arguments) -> bool {
    let before = io::Error::last_os_error();
    let exchange = || {
        let (mut line, mut answer) = (Cursor::new([0; 128]), [0]);
        writeln!(line, "{event}")?;
        let mut agent = UnixStream::connect(&node.events)?;
        agent.write_all(&line.get_ref()[..line.position() as usize])?;
        agent.read_exact(&mut answer).map(|()| answer == [1])
    };
    let is_stopping = exchange().unwrap_or(false);
    fail(before.raw_os_error().unwrap_or(0));
    is_stopping
}
