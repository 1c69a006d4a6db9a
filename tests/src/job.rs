//! Running a command, watching its output, and judging how it ended.

use std::fmt;
use std::io::{self, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::{PATIENCE, eventually};

/// Ways to start a [`Command`].
pub trait Run {
    /// Adds arguments that hold no spaces.
    fn words(&mut self, words: &str) -> &mut Self;

    /// Starts it in a process group of its own, with pipes for all three streams and SIGINT at its default.
    fn start(&mut self) -> Job;

    /// Runs it to its end, without input.
    fn run(&mut self) -> Outcome {
        self.start().finish()
    }
}

impl Run for Command {
    fn words(&mut self, words: &str) -> &mut Self {
        self.args(words.split_whitespace())
    }

    fn start(&mut self) -> Job {
        self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        // SAFETY: the function only calls `signal`, which is allowed between `fork` and `exec`.
        unsafe { self.pre_exec(heed_interrupts) };
        let mut child = self.spawn().unwrap_or_else(|error| panic!("{self:?}: {error}"));
        let streams = [Stream::collect(child.stdout.take().unwrap()), Stream::collect(child.stderr.take().unwrap())];
        let words = [self.get_program()].into_iter().chain(self.get_args());
        Job { command: words.map(|word| word.to_string_lossy() + " ").collect(), child, streams }
    }
}

/// Tests that a shell has started in the background ignore SIGINT, and their commands would inherit that.
fn heed_interrupts() -> io::Result<()> {
    // SAFETY: the default action is no handler, so no code of this process will run for the signal.
    match unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) } {
        libc::SIG_ERR => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// A running command. Dropping it kills its process group.
pub struct Job {
    command: String,
    child: Child,
    streams: [Stream; 2],
}

impl Job {
    pub fn send(&mut self, input: impl AsRef<[u8]>) -> &mut Self {
        self.child.stdin.as_mut().unwrap().write_all(input.as_ref()).unwrap();
        self
    }

    /// Waits for a whole line of standard output or error that contains `text`, and returns it.
    #[track_caller]
    pub fn await_line(&mut self, text: &str) -> String {
        self.await_line_within(text, PATIENCE)
    }

    #[track_caller]
    pub fn await_line_within(&mut self, text: &str, limit: Duration) -> String {
        let find = |streams: &[Stream; 2]| {
            let output = streams[0].text() + &streams[1].text();
            output.split_inclusive('\n').find(|line| line.contains(text) && line.ends_with('\n')).map(str::to_owned)
        };
        eventually(limit, || find(&self.streams).is_some() || self.streams.iter().all(Stream::has_ended));
        let Some(line) = find(&self.streams) else { panic!("no line has {text:?}\n{}", self.outcome()) };
        line.trim_end().into()
    }

    /// Waits for each of several lines, which may come in any order.
    #[track_caller]
    pub fn await_lines<const N: usize>(&mut self, texts: [&str; N]) {
        for text in texts {
            self.await_line(text);
        }
    }

    /// Signals the command alone.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Does what a terminal does on Ctrl-C.
    pub fn interrupt(&self) {
        kill_process_group(Pid::from_child(&self.child), Signal::INT).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Closes its input and waits for its end.
    #[track_caller]
    pub fn finish(&mut self) -> Outcome {
        self.finish_within(PATIENCE)
    }

    #[track_caller]
    pub fn finish_within(&mut self, limit: Duration) -> Outcome {
        drop(self.child.stdin.take());
        let ended = eventually(limit, || !self.is_running());
        assert!(ended, "still running after {limit:?}\n{}", self.outcome());
        // A process that outlives the command may keep the pipes open.
        eventually(Duration::from_secs(5), || self.streams.iter().all(Stream::has_ended));
        self.outcome()
    }

    fn outcome(&mut self) -> Outcome {
        let status = self.child.try_wait().unwrap();
        let code = status.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
        Outcome { command: self.command.clone(), code, stdout: self.streams[0].text(), stderr: self.streams[1].text() }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.is_running() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

struct Stream {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Stream {
    fn collect(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let (sink, mut buffer) = (bytes.clone(), vec![0; 64 << 10]);
        let reader = thread::spawn(move || {
            while let Ok(length @ 1..) = pipe.read(&mut buffer) {
                sink.lock().unwrap().extend_from_slice(&buffer[..length]);
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }

    fn has_ended(&self) -> bool {
        self.reader.is_finished()
    }
}

/// How a command ended. A failed check shows the command and its output.
pub struct Outcome {
    command: String,
    /// As a shell reports it: a signal is 128 plus its number.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        self.check(self.code == Some(code), &format!("exit status {code}"))
    }

    #[track_caller]
    pub fn succeeds(&self) -> &Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn fails(&self) -> &Self {
        self.check(self.code != Some(0), "a failure")
    }

    /// Standard output contains `text`.
    #[track_caller]
    pub fn prints(&self, text: &str) -> &Self {
        self.check(self.stdout.contains(text), &format!("{text:?} on standard output"))
    }

    /// Standard error contains `text`.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        self.check(self.stderr.contains(text), &format!("{text:?} on standard error"))
    }

    /// Neither stream contains `text`.
    #[track_caller]
    pub fn lacks(&self, text: &str) -> &Self {
        self.check(!self.stdout.contains(text) && !self.stderr.contains(text), &format!("no {text:?}"))
    }

    /// As the run's last line gives them, which is rounded to a tenth of its unit.
    #[track_caller]
    pub fn bytes_by_sectcp(&self) -> usize {
        self.size_before(" encrypted by sectcp")
    }

    /// The size, such as "900 bytes" or "1.6 GiB", that stands before the last `text` on standard error.
    #[track_caller]
    pub fn size_before(&self, text: &str) -> usize {
        let before = self.says(text).stderr.rsplit_once(text).unwrap().0;
        let mut words = before.rsplit(' ');
        let unit = words.next().unwrap();
        let number = words.next().unwrap();
        let unit = if unit.starts_with("byte") { "B" } else { unit };
        format!("{number} {unit}").parse::<bytesize::ByteSize>().unwrap().as_u64() as usize
    }

    #[track_caller]
    pub fn check(&self, holds: bool, expected: &str) -> &Self {
        assert!(holds, "expected {expected}\n{self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { command, code, stdout, stderr } = self;
        write!(f, "$ {command}\n--- status: {code:?}\n--- stdout:\n{stdout:.6000}--- stderr:\n{stderr:.6000}")
    }
}
