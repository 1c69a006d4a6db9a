//! The command's own log, which `secmpi -v` shows.

use std::io;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::time::Uptime;
use tracing_subscriber::layer::SubscriberExt;

use crate::console;

/// Writes each line as a note, so that a node's text is made harmless and a full pipe stops no heartbeat.
struct Notes;

impl io::Write for Notes {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        console::note(String::from_utf8_lossy(line).trim());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn show_on_standard_error() {
    let lines = tracing_subscriber::fmt().with_max_level(Level::DEBUG).with_timer(Uptime::default()).with_target(false);
    // This is a prefix, and so takes every crate of secmpi's and none of its dependencies.
    let own_crates = Targets::new().with_target("secmpi", Level::DEBUG);
    let subscriber = lines.with_writer(|| Notes).finish().with(own_crates);
    tracing::subscriber::set_global_default(subscriber).expect("nothing else sets a subscriber");
}
