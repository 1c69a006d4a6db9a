//! What the node's operator can do to the secondaries. It needs no trust: the primary could always stop them.

use crate::{Board, Relay};

impl<B: Board> Relay<B> {
    /// Obeys `list`, `start NAME` or `stop NAME`.
    pub fn command(&mut self, line: &str) -> Result<String, String> {
        let (name, is_paused) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["list"] => return Ok(self.listing()),
            [verb @ ("start" | "stop"), name] => (name, verb == "stop"),
            _ => return Err("usage: secmpi-vms list | start NAME | stop NAME".into()),
        };
        let found = (0..).zip(&mut self.vms).find(|(_, vm)| vm.name == name);
        let (number, vm) = found.ok_or_else(|| format!("there is no VM {name:?}; `secmpi-vms list` shows them"))?;
        if vm.down {
            return Err(format!("{name} is down, and only `secmpi vm reset` can boot it again"));
        }
        self.board.pause(number, is_paused).map_err(|error| error.to_string())?;
        vm.is_paused = is_paused;
        Ok(String::new())
    }

    fn listing(&self) -> String {
        let line = |vm: &crate::Vm| {
            let state = [(vm.down, "down"), (vm.is_paused, "stopped")].into_iter().find(|(holds, _)| *holds);
            format!("{} {} on core {}\n", vm.name, state.map_or("running", |(_, word)| word), vm.core)
        };
        self.vms.iter().map(line).collect()
    }
}
