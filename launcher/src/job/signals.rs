//! The signals that the owner sends to a command.

use std::io;
use std::time::Duration;

use futures_util::future::select_all;
use secmpi_proto::status::status_of_signal;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, timeout_at};

const ENDING_SIGNALS: [i32; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];
const OTHER_SIGNALS: [i32; 3] = [libc::SIGUSR1, libc::SIGUSR2, libc::SIGWINCH];
/// Signals that follow each other within this time count as one.
const REPEAT_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct Signals(Vec<(i32, Signal)>);

impl Signals {
    pub fn new() -> io::Result<Self> {
        // Under nohup, a hang-up is not meant to end this command.
        // SAFETY: the first call only reads an action into zeroed memory, and ignoring a signal installs no code.
        let ignores_hang_up = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action);
            // In the background, reading the terminal then fails, instead of stopping this process and its heartbeat.
            libc::signal(libc::SIGTTIN, libc::SIG_IGN);
            action.sa_sigaction == libc::SIG_IGN
        };
        let numbers = ENDING_SIGNALS
            .into_iter()
            .chain(OTHER_SIGNALS)
            .filter(|&number| number != libc::SIGHUP || !ignores_hang_up);
        numbers.map(|number| Ok((number, signal(SignalKind::from_raw(number))?))).collect::<Result<_, _>>().map(Self)
    }

    pub async fn next(&mut self) -> i32 {
        let (_, index, _) = select_all(self.0.iter_mut().map(|(_, signal)| Box::pin(signal.recv()))).await;
        self.0[index].0
    }

    /// As [`Self::interruption`], for the end of a job. After `SIGTERM`, fetching is the thing to do with the time that
    /// is left.
    pub async fn interruption_but_sigterm(&mut self) -> u8 {
        loop {
            let code = self.interruption().await;
            if code != status_of_signal(libc::SIGTERM) {
                return code;
            }
        }
    }

    /// Waits until the user interrupts once more. One Ctrl-C may arrive twice, from the terminal and from a wrapper.
    pub async fn another_interruption(&mut self) {
        let repeats_end = Instant::now() + REPEAT_LIMIT;
        while timeout_at(repeats_end, self.interruption()).await.is_ok() {}
        self.interruption().await;
    }

    /// Waits for a signal that ends a command, and returns the exit status that stands for it.
    pub async fn interruption(&mut self) -> u8 {
        loop {
            let number = self.next().await;
            if ENDING_SIGNALS.contains(&number) {
                return status_of_signal(number);
            }
        }
    }
}
