//! What secmpi itself says on standard error, and the owner's terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Mutex, MutexGuard};

use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use secmpi_proto::stdio::WindowSize;
pub(crate) use secmpi_proto::text::{counted, size};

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

/// Runs a future that talks to agents. Another thread writes its notes: a standard error that nobody reads must not
/// stop heartbeats.
pub(crate) fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (sender, notes) = sync_channel::<String>(MAX_QUEUED);
    let writer =
        std::thread::spawn(|| notes.into_iter().for_each(|text| drop(io::stderr().write_all(text.as_bytes()))));
    *queue() = Some(sender);
    let result = runtime.block_on(future);
    *queue() = None;
    let _ = writer.join();
    // A thread may be waiting for standard input.
    runtime.shutdown_background();
    result
}

/// Prints a line on standard output, without control characters.
pub(crate) fn print(line: &str) -> io::Result<()> {
    print_result(&line.replace(char::is_control, " ")).map(drop)
}

/// Prints a command's result. A reader that has seen enough, such as `head`, is no error.
pub(crate) fn print_result(text: &str) -> io::Result<ExitCode> {
    match writeln!(io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// A line for each distinct message, headed by the nodes that it is about.
pub(crate) fn by_message<'a>(messages: impl IntoIterator<Item = (&'a str, String)>) -> Vec<String> {
    let mut groups: Vec<(Vec<&str>, String)> = Vec::new();
    for (name, message) in messages {
        match groups.iter_mut().find(|(_, known)| *known == message) {
            Some((names, _)) => names.push(name),
            None => groups.push((vec![name], message)),
        }
    }
    groups.into_iter().map(|(names, message)| format!("{}: {message}", names.join(", "))).collect()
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
