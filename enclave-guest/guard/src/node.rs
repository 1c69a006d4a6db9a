//! What the agent tells the guard about this node, in the file `guard` beside its socket.

use std::ffi::{CStr, CString, OsStr};
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::environment;

const SOCKET_VARIABLE: &[u8] = b"SECMPI_AGENT_SOCKET";
const DAEMON_PROGRAMS: [&str; 6] = ["orterun", "orted", "orte-dvm", "prte", "prted", "prterun"];

static NODE: OnceLock<Node> = OnceLock::new();

#[derive(Default)]
pub(crate) struct Node {
    /// The job's private directory on this node.
    pub directory: PathBuf,
    /// The same on the first node, where mpirun runs.
    pub first_directory: PathBuf,
    pub name: CString,
    /// This node's address on the interface that only daemons see.
    pub address: Option<Ipv4Addr>,
    pub preloads: Vec<Vec<u8>>,
    /// `NAME=value` for every process.
    pub forced: Vec<CString>,
    /// `NAME=value` for mpirun and its daemons, or `NAME` for one that they must not see. Ranks would stumble over
    /// these, so they stay out of the environment.
    pub forced_in_daemons: Vec<CString>,
    pub is_daemon: bool,
}

/// This node, if the process belongs to a job.
pub(crate) fn get() -> Option<&'static Node> {
    NODE.get()
}

/// This node, if the process is mpirun or one of its daemons in a job.
pub(crate) fn daemon() -> Option<&'static Node> {
    get().filter(|node| node.is_daemon)
}

pub(crate) extern "C" fn load() {
    let Some(socket) = environment::find(SOCKET_VARIABLE) else { return };
    let directory = Path::new(OsStr::from_bytes(socket.to_bytes())).parent().unwrap_or(Path::new("/"));
    let program = std::env::current_exe().unwrap_or_default();
    if program.ends_with("mpiexec.hydra") {
        refuse("MPICH's launcher would send the job in clear: name Open MPI's with --mpirun");
    }
    let is_daemon = is_daemon(&program);
    match std::fs::read(directory.join("guard")) {
        Ok(text) => drop(NODE.set(Node { directory: directory.to_owned(), is_daemon, ..Node::parse(&text) })),
        Err(error) if is_daemon => {
            refuse(&format!("Open MPI would run unprotected: cannot read {}/guard: {error}", directory.display()))
        }
        Err(_) => {}
    }
}

fn refuse(why: &str) -> ! {
    eprintln!("secmpi: {why}");
    // SAFETY: nothing of the program has run, so nothing needs to be cleaned up.
    unsafe { libc::_exit(1) }
}

impl Node {
    /// Reads entries of the form `KIND VALUE\0`, as the agent's `open_mpi` module writes them.
    pub fn parse(text: &[u8]) -> Self {
        let mut node = Self::default();
        for entry in text.split(|&byte| byte == 0) {
            let mut parts = entry.splitn(2, |&byte| byte == b' ');
            let (Some(kind), Some(value)) = (parts.next(), parts.next()) else { continue };
            let string = || CString::new(value).unwrap_or_default();
            match kind {
                b"first" => node.first_directory = OsStr::from_bytes(value).into(),
                b"name" => node.name = string(),
                b"address" => node.address = String::from_utf8_lossy(value).parse().ok(),
                b"preload" => node.preloads.push(value.to_vec()),
                b"force" => node.forced.push(string()),
                b"daemon" => node.forced_in_daemons.push(string()),
                _ => {}
            }
        }
        node
    }

    /// The Unix socket that stands for a daemon's TCP port.
    pub fn port_path(&self, port: u16) -> PathBuf {
        self.directory.join(format!("ports/{port}"))
    }

    /// mpirun names its own working directory to all daemons, but each node has its own private one.
    pub fn own_path(&self, path: &CStr) -> Option<CString> {
        let rest = Path::new(OsStr::from_bytes(path.to_bytes())).strip_prefix(&self.first_directory).ok()?;
        CString::new(self.directory.join(rest).as_os_str().as_bytes()).ok()
    }
}

/// Known by their libraries, since sites rename them, and by name, since static builds export no symbols.
fn is_daemon(program: &Path) -> bool {
    // SAFETY: the name is a C string, and the address is only compared.
    let has = |symbol: &CStr| unsafe { !libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()).is_null() };
    let by_library = has(c"prte_init") || (has(c"orte_init") && !has(c"MPI_Init"));
    // SAFETY: takes no argument. It clears the failed look-ups, which the program must not find.
    unsafe { libc::dlerror() };
    by_library || DAEMON_PROGRAMS.iter().any(|name| program.ends_with(name))
}
