//! What secmpi itself says on standard error, and the owner's terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Mutex, MutexGuard};

use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use secmpi_proto::control::WindowSize;

/// Notes beyond this many unwritten ones are dropped.
const MAX_QUEUED: usize = 16_384;

static QUEUE: Mutex<Option<SyncSender<String>>> = Mutex::new(None);
static RAW: AtomicBool = AtomicBool::new(false);

/// Prints a message. Parts of it may come from a node that is not yet trusted, so control characters become harmless.
pub(crate) fn note(message: impl Display) {
    let end = if RAW.load(Relaxed) { "\r\n" } else { "\n" };
    let printable = |line: &str| line.replace(|c: char| c.is_control() && c != '\t', "\u{fffd}");
    let text: String = message.to_string().lines().map(|line| format!("secmpi: {}{end}", printable(line))).collect();
    match &*queue() {
        Some(queue) => drop(queue.try_send(text)),
        None => drop(io::stderr().write_all(text.as_bytes())),
    }
}

fn queue() -> MutexGuard<'static, Option<SyncSender<String>>> {
    QUEUE.lock().expect("nothing panics while it holds the queue")
}

/// Runs `work` with its notes written by another thread: a standard error that nobody reads must not stop heartbeats.
pub(crate) fn without_blocking<T>(work: impl FnOnce() -> T) -> T {
    let (sender, notes) = sync_channel::<String>(MAX_QUEUED);
    let writer =
        std::thread::spawn(|| notes.into_iter().for_each(|text| drop(io::stderr().write_all(text.as_bytes()))));
    *queue() = Some(sender);
    let result = work();
    *queue() = None;
    let _ = writer.join();
    result
}

/// Prints a line on standard output, without control characters. A reader that has left is no error.
pub(crate) fn print(line: &str) -> io::Result<()> {
    match writeln!(io::stdout(), "{}", line.replace(char::is_control, " ")) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// `count` with its noun, such as "1 node" or "2 nodes".
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The size of the terminal, if both standard input and output are one.
pub(crate) fn window_size() -> Option<WindowSize> {
    let size = tcgetwinsize(stdin()).ok().filter(|_| io::stdout().is_terminal())?;
    Some(WindowSize { rows: size.ws_row, columns: size.ws_col })
}

/// While this lives, every key goes to the remote terminal as it is typed.
pub(crate) struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let before = tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Drain, &raw)?;
        RAW.store(true, Relaxed);
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Drain, &self.0);
        RAW.store(false, Relaxed);
    }
}
