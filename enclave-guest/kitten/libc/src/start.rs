//! The program's start and end.

use secmpi_kitten::Agent;
use std::ffi::{CString, c_char, c_int};
use std::sync::{Arc, OnceLock};

/// These come after the owner's own settings, and so hold. Kitten has no /proc, /sys, signals or shared libraries.
const SETTINGS: [&str; 12] = [
    "UCX_TLS=sectcp,self",
    "UCX_MEM_EVENTS=no",
    "UCX_MEM_MMAP_HOOK_MODE=none",
    "UCX_MEM_MALLOC_HOOKS=no",
    "UCX_RCACHE_ENABLE=no",
    "UCX_MEMTYPE_CACHE=no",
    "UCX_HANDLE_ERRORS=none",
    "UCX_ALLOC_PRIO=heap",
    "UCX_ADAPTIVE_PROGRESS=no",
    "UCX_WARN_UNUSED_ENV_VARS=no",
    "HWLOC_SYNTHETIC=pack:1 core:1 pu:1",
    "HWLOC_COMPONENTS=synthetic,stop",
];

static AGENT: OnceLock<Arc<Agent>> = OnceLock::new();

unsafe extern "C" {
    fn __real_main(count: c_int, arguments: *mut *mut c_char, environment: *mut *mut c_char) -> c_int;
    /// The transport's: puts sectcp into UCX, and says why if it cannot.
    safe fn sectcp_register() -> bool;
    static mut stdout: *mut libc::FILE;
    static mut environ: *mut *mut c_char;
}

/// The agent, once the job has started, which is before any of the program's own code runs.
pub fn agent() -> Option<&'static Arc<Agent>> {
    AGENT.get()
}

/// Runs before the constructors, since UCX's read the environment and the program's may print.
#[unsafe(no_mangle)]
#[unsafe(link_section = ".preinit_array")]
static SECMPI_BEFORE_CONSTRUCTORS: extern "C" fn() = join_job;

extern "C" fn join_job() {
    // SAFETY: the process has one thread, and has not used stdout.
    unsafe {
        // Kitten never reuses unmapped memory, and does not clear what `brk` takes back and gives again.
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IOLBF, 0);
    }
    let agent = AGENT.get_or_init(|| Arc::new(Agent::boot()));
    for setting in agent.assignment().environment.iter().map(Vec::as_slice).chain(SETTINGS.map(str::as_bytes)) {
        // SAFETY: the process has one thread, and the string lives for ever.
        unsafe { libc::putenv(leak(setting)) };
    }
}

fn leak(text: &[u8]) -> *mut c_char {
    CString::new(text).unwrap_or_default().into_raw()
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_main() -> c_int {
    let Some(agent) = agent().filter(|_| sectcp_register()) else { return libc::EXIT_FAILURE };
    let given = &agent.assignment().arguments;
    let arguments: Vec<_> = given.iter().map(|argument| leak(argument)).chain([std::ptr::null_mut()]).collect();
    // SAFETY: both lists end in a null pointer, and live for ever.
    unsafe { __real_main(given.len() as c_int, arguments.leak().as_mut_ptr(), environ) }
}

#[unsafe(no_mangle)]
extern "C" fn __wrap__exit(status: c_int) -> ! {
    let Some(agent) = agent() else { Agent::halt() };
    agent.exit(status as u8)
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_abort() -> ! {
    // An agent that has panicked may hold its own lock.
    let Some(agent) = agent().filter(|_| !std::thread::panicking()) else { Agent::halt() };
    agent.fail(format!("{} aborted", agent.name()))
}
