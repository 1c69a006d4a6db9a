//! The grace period. On `SIGTERM` a launcher would kill its ranks within a second, and stop carrying their output. So
//! while the job is being stopped it does not hear that signal, and what it sends its ranks has to wait.
//!
//! Open MPI 5 can hang where `SIGTERM` or `SIGHUP` should end it, so the agent hears of both.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use libc::{SIGHUP, SIGTERM, sighandler_t, siginfo_t};

use crate::agent;
use crate::next::next;
use crate::node::{self, Node};

const POLL: Duration = Duration::from_millis(20);

type Action = libc::sigaction;
type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// What the launcher wants done on `SIGTERM`.
static ON_TERMINATE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);
static ON_HANGUP: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

/// Whether this launcher has had a `SIGTERM`. Its children inherit this.
static WAS_TERMINATED: AtomicBool = AtomicBool::new(false);

pub(crate) fn load() {
    if node::daemon().is_some() {
        // SAFETY: this installs the filter below, in front of the default action.
        unsafe { signal(SIGTERM, libc::SIG_DFL) };
    }
}

/// Whether the job is being stopped, and this launcher is older than that. One that a script starts in answer to the
/// signal is left to do its work.
pub(crate) fn is_stopping_this_launcher() -> bool {
    WAS_TERMINATED.load(Relaxed) && node::daemon().is_some_and(is_stopping)
}

fn is_stopping(node: &Node) -> bool {
    agent::tell(node, format_args!("stopping?"))
}

/// Where the launcher's own handler is kept, if this signal is filtered in this process.
fn handler_of(number: c_int) -> Option<&'static AtomicUsize> {
    node::daemon()?;
    match number {
        SIGTERM => Some(&ON_TERMINATE),
        SIGHUP => Some(&ON_HANGUP),
        _ => None,
    }
}

unsafe extern "C" fn filter(number: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let (Some(node), Some(handler)) = (node::daemon(), handler_of(number)) else { return };
    if number == SIGHUP {
        agent::tell(node, format_args!("hangup"));
    } else {
        WAS_TERMINATED.store(true, Relaxed);
        if agent::tell(node, format_args!("terminated")) {
            return;
        }
    }
    // SAFETY: the handler is the launcher's own, and one that takes a single argument ignores the other two.
    unsafe {
        match handler.load(Relaxed) {
            libc::SIG_DFL => {
                next!(signal: fn(c_int, sighandler_t) -> sighandler_t)(number, libc::SIG_DFL);
                libc::raise(number);
            }
            handler => std::mem::transmute::<sighandler_t, Handler>(handler)(number, info, context),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(number: c_int, new: *const Action, old: *mut Action) -> c_int {
    // SAFETY: the arguments and the type are sigaction's.
    unsafe {
        let install = next!(sigaction: fn(c_int, *const Action, *mut Action) -> c_int);
        let Some(handler) = handler_of(number) else { return install(number, new, old) };
        let (before, ours) = (handler.load(Relaxed), filter as Handler as sighandler_t);
        let filtered = new.as_ref().filter(|new| new.sa_sigaction != libc::SIG_IGN).map(|new| {
            handler.store(new.sa_sigaction, Relaxed);
            Action { sa_sigaction: ours, sa_flags: new.sa_flags | libc::SA_SIGINFO | libc::SA_RESTART, ..*new }
        });
        let result = install(number, filtered.as_ref().map_or(new, std::ptr::from_ref), old);
        if let Some(old) = old.as_mut().filter(|old| old.sa_sigaction == ours) {
            old.sa_sigaction = before;
        }
        result
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn signal(number: c_int, handler: sighandler_t) -> sighandler_t {
    // SAFETY: the arguments and the type are signal's, and zeros are a valid action.
    unsafe {
        if handler_of(number).is_none() {
            return next!(signal: fn(c_int, sighandler_t) -> sighandler_t)(number, handler);
        }
        let (new, mut old) = (Action { sa_sigaction: handler, ..std::mem::zeroed() }, std::mem::zeroed());
        if sigaction(number, &new, &mut old) == 0 { old.sa_sigaction } else { libc::SIG_ERR }
    }
}

/// When the first rank exits after its checkpoint, the launcher sets out to kill those that are still writing theirs.
#[unsafe(no_mangle)]
unsafe extern "C" fn kill(pid: libc::pid_t, number: c_int) -> c_int {
    if matches!(number, SIGTERM | libc::SIGKILL) && node::daemon().is_some_and(is_stopping) {
        if number == SIGTERM {
            return 0;
        }
        // The agent kills everything when the period is over.
        while is_running(pid.unsigned_abs()) {
            std::thread::sleep(POLL);
        }
    }
    // SAFETY: the type is kill's.
    unsafe { next!(kill: fn(libc::pid_t, c_int) -> c_int)(pid, number) }
}

/// Whether a rank, which is this process's child, has yet to end. Its status stays for the launcher.
fn is_running(child: libc::id_t) -> bool {
    // SAFETY: zeros are a valid `siginfo_t`, and stay if the child has not ended.
    unsafe {
        let mut info: siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_PID, child, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT) == 0
            && info.si_pid() == 0
    }
}
