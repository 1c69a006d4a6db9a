//! Letting a command clean up after Ctrl-C.

use std::future::pending;

use anyhow::{Context, Result, bail};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;

/// `None` for a signal that the command was started to ignore, as `nohup` does.
fn catch(number: libc::c_int) -> Result<Option<Signal>> {
    // SAFETY: all zeros is a valid `sigaction`, and without a new action the call only fills in the present one.
    let is_ignored = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    };
    Ok(if is_ignored { None } else { Some(signal(SignalKind::from_raw(number))?) })
}

async fn arrival(signal: Option<Signal>) {
    match signal {
        Some(mut signal) => _ = signal.recv().await,
        None => pending().await,
    }
}

/// From its making on, the signals that would end the process are noted instead.
pub(super) struct Interrupts {
    runtime: tokio::runtime::Runtime,
    signals: [Option<Signal>; 3],
}

impl Interrupts {
    pub fn catch() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let signals = {
            let _context = runtime.enter();
            [catch(libc::SIGINT)?, catch(libc::SIGTERM)?, catch(libc::SIGHUP)?]
        };
        Ok(Self { runtime, signals })
    }

    /// Does `work` on another thread. A signal makes this fail at once, and the thread then ends with the process.
    pub fn run<T: Send + 'static>(self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let (sender, outcome) = oneshot::channel();
        // After a signal, nobody wants the outcome.
        std::thread::spawn(move || _ = sender.send(work()));
        let arrivals = self.signals.map(|signal| Box::pin(arrival(signal)));
        self.runtime.block_on(async {
            tokio::select! {
                outcome = outcome => outcome.context("the work ended in a panic")?,
                _ = futures_util::future::select_all(arrivals) => bail!("interrupted"),
            }
        })
    }
}
