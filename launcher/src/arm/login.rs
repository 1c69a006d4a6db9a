//! `secmpi vm login`: the console of a node, on which a Linux primary has a shell.

use std::io::{self, IsTerminal, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use secmpi_hafnium::Machine;

use super::cluster::ArmCluster;
use crate::console::{self, RawMode};

/// Ctrl-].
const ESCAPE: u8 = 0x1d;
/// After the last input, the console is shown until it has been quiet for so long.
const QUIET: Duration = Duration::from_secs(2);

impl ArmCluster {
    /// Returns at the end of standard input.
    pub(crate) fn login(&self, name: &str) -> Result<()> {
        // This tells if the whole cluster is off.
        self.supervisor()?;
        let directory = name.strip_prefix("node").and_then(|number| Some(self.board(number.parse().ok()?)));
        let directory = directory
            .filter(|path| path.exists())
            .with_context(|| format!("it has no node {name:?}; its nodes are named node1, node2 and so on"))?;
        let mut line = Machine::open_console(&directory)
            .with_context(|| format!("{name} is off; `secmpi vm reset` boots it again"))?;
        console::note("this is the node's console, which has a shell under a Linux primary; Ctrl-] leaves it");
        let _raw = io::stdin().is_terminal().then(RawMode::enter);
        line.set_read_timeout(Some(QUIET))?;
        let (mut from_node, is_leaving) = (line.try_clone()?, AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut buffer = [0; 4096];
                loop {
                    match from_node.read(&mut buffer) {
                        Ok(length @ 1..) => {
                            io::stdout().write_all(&buffer[..length]).and_then(|()| io::stdout().flush())?
                        }
                        Err(error) if error.kind() == io::ErrorKind::WouldBlock && !is_leaving.load(Relaxed) => {}
                        _ => return io::Result::Ok(()),
                    }
                }
            });
            let typed = io::stdin().lock().bytes().map_while(|byte| byte.ok().filter(|&byte| byte != ESCAPE));
            let sent = std::iter::once(b'\n').chain(typed).try_for_each(|byte| line.write_all(&[byte]));
            is_leaving.store(true, Relaxed);
            Ok(sent?)
        })
    }
}
