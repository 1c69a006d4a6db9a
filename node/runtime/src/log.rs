//! The agent's log. It stays in memory, and only the job's owner can fetch it.
//!
//! It must hold no key and nothing of the job's data: no argument, variable, file name or output. So only the crates
//! that keep to that rule reach it.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use tracing::{Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;

const MAX_BYTES: usize = 256 << 10;
const CRATES: [&str; 5] = ["secmpi_node_runtime", "secmpi_session", "secmpi_mesh", "secmpi_agent", "secmpi_kitten"];

#[derive(Clone, Default)]
pub struct AgentLog(Arc<Mutex<Lines>>);

#[derive(Default)]
struct Lines {
    kept: VecDeque<String>,
    bytes: usize,
    dropped: u64,
}

impl AgentLog {
    /// The platform installs this, so that `tracing` writes here.
    pub fn subscriber(&self) -> impl Subscriber + Send + Sync + use<> {
        let filter = Targets::new().with_targets(CRATES.map(|name| (name, Level::DEBUG)));
        let lines = tracing_subscriber::fmt().with_max_level(Level::DEBUG).with_target(false);
        lines.with_writer(self.clone()).finish().with(filter)
    }

    /// A job's owner sees nothing of the jobs before it.
    pub(crate) fn clear(&self) {
        *self.lock() = Lines::default();
    }

    pub(crate) fn text(&self) -> String {
        let lines = self.lock();
        let mut text = String::new();
        if lines.dropped > 0 {
            text = format!("({} earlier lines are no longer kept)\n", lines.dropped);
        }
        text.extend(lines.kept.iter().map(String::as_str));
        text
    }

    fn lock(&self) -> MutexGuard<'_, Lines> {
        self.0.lock().expect("nothing panics while it holds the log")
    }
}

impl MakeWriter<'_> for AgentLog {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        self.clone()
    }
}

impl io::Write for AgentLog {
    /// The subscriber writes each line whole.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line).into_owned();
        let mut lines = self.lock();
        lines.bytes += text.len();
        lines.kept.push_back(text);
        while lines.bytes > MAX_BYTES
            && let Some(oldest) = lines.kept.pop_front()
        {
            lines.bytes -= oldest.len();
            lines.dropped += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_keeps_its_newest_lines_and_takes_none_from_other_crates() {
        let log = AgentLog::default();
        tracing::subscriber::with_default(log.subscriber(), || {
            (0..20_000).for_each(|number| tracing::info!(number, "a line"));
            tracing::error!(target: "secmpi_volume", "the name of a file");
        });
        let text = log.text();
        assert!(text.len() < MAX_BYTES + 100);
        assert!(text.lines().next().unwrap().ends_with("earlier lines are no longer kept)"));
        assert!(text.ends_with("a line number=19999\n"));
    }
}
