//! What the agent tells the guard about this node, in the file `guard` beside its socket.

use std::ffi::{CStr, CString, OsStr};
use std::net::Ipv4Addr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::variables;

const SOCKET_VARIABLE: &[u8] = b"SECMPI_AGENT_SOCKET";
const HYDRA: &str = "mpiexec.hydra";
pub(crate) const HYDRA_DAEMON: &str = "hydra_pmi_proxy";
const DAEMON_PROGRAMS: [&str; 8] = ["orterun", "orted", "orte-dvm", "prte", "prted", "prterun", HYDRA, HYDRA_DAEMON];

static NODE: OnceLock<Node> = OnceLock::new();

#[derive(Default)]
pub(crate) struct Node {
    /// The job's private directory on this node.
    pub directory: PathBuf,
    /// The agent's socket for what launchers do.
    pub events: PathBuf,
    pub name: CString,
    /// Only in a job without a private network: this node's address on the device that stands in for one.
    pub address: Option<Ipv4Addr>,
    /// The index of this node, if there are several and they share no volume.
    pub apart: Option<i32>,
    pub preloads: Vec<Vec<u8>>,
    /// `NAME=value` for every process.
    pub forced: Vec<CString>,
    /// `NAME=value` for mpirun and its daemons, or `NAME` for one that they must not see. Ranks would stumble over
    /// these, so they stay out of the environment.
    pub forced_in_daemons: Vec<CString>,
    /// `NAME=value` that does not count, since this process is in no container, and what counts in its place.
    pub only_for_containers: Vec<CString>,
    pub outside_containers: Vec<CString>,
    /// `NAME=value` that a shell may have dropped on the way to a daemon.
    pub restored: Vec<CString>,
    pub is_daemon: bool,
    /// The job's `ssh` is a script that runs the agent's program.
    pub agent_program: CString,
    pub ssh_program: CString,
}

/// This node, if the process belongs to a job.
pub(crate) fn get() -> Option<&'static Node> {
    NODE.get()
}

/// This node, if the process is mpirun or one of its daemons in a job.
pub(crate) fn daemon() -> Option<&'static Node> {
    get().filter(|node| node.is_daemon)
}

/// This node, if the process belongs to a job that has no private network.
pub(crate) fn without_network() -> Option<&'static Node> {
    get().filter(|node| node.address.is_some())
}

pub(crate) fn load() {
    // SAFETY: this runs as the library is loaded, before the program has threads or changes its environment.
    let Some(socket) = (unsafe { variables::find(SOCKET_VARIABLE) }) else { return };
    let directory = Path::new(OsStr::from_bytes(socket.to_bytes())).parent().unwrap_or(Path::new("/"));
    let program = std::env::current_exe().unwrap_or_default();
    let is_daemon = is_daemon(&program);
    match std::fs::read(directory.join("guard")) {
        Ok(text) => {
            let path_of = |name| CString::new(directory.join(name).into_os_string().into_vec()).unwrap_or_default();
            let mut node = Node {
                directory: directory.to_owned(),
                events: directory.join("events"),
                is_daemon,
                agent_program: path_of("secmpi-agent"),
                ssh_program: path_of("bin/ssh"),
                ..Node::parse(&text)
            };
            if std::fs::read_link("/proc/self/ns/user").ok() != node.directory.join("user-namespace").read_link().ok() {
                node.only_for_containers.clear();
            }
            let node = NODE.get_or_init(|| node);
            if node.address.is_some() && program.ends_with(HYDRA) {
                refuse("MPICH needs the job's private network, which these nodes cannot make: see `secmpi doctor`");
            }
        }
        Err(error) if is_daemon => refuse(&format!(
            "mpirun would run without its settings: cannot read {}/guard: {error}",
            directory.display()
        )),
        Err(_) => {}
    }
}

pub(crate) fn refuse(why: &str) -> ! {
    eprintln!("secmpi: {why}");
    // SAFETY: it only ends the process, whose launcher clears up after it.
    unsafe { libc::_exit(1) }
}

impl Node {
    /// Reads entries of the form `KIND VALUE\0`, as the agent's `mpi` module writes them.
    pub fn parse(text: &[u8]) -> Self {
        let mut node = Self::default();
        for entry in text.split(|&byte| byte == 0) {
            let mut parts = entry.splitn(2, |&byte| byte == b' ');
            let (Some(kind), Some(value)) = (parts.next(), parts.next()) else { continue };
            let string = || CString::new(value).unwrap_or_default();
            match kind {
                b"name" => node.name = string(),
                b"address" => node.address = String::from_utf8_lossy(value).parse().ok(),
                b"apart" => node.apart = String::from_utf8_lossy(value).parse().ok(),
                b"preload" => node.preloads.push(value.to_vec()),
                b"force" => node.forced.push(string()),
                b"contained" => node.only_for_containers.push(string()),
                b"uncontained" => node.outside_containers.push(string()),
                b"restore" => node.restored.push(string()),
                b"daemon" => node.forced_in_daemons.push(string()),
                _ => {}
            }
        }
        node
    }

    /// The Unix socket that stands for a daemon's TCP port.
    pub fn port_path(&self, port: u16) -> PathBuf {
        self.directory.join(format!("session/port-{port}"))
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
