//! libsecmpi_guard.so: preloaded into every process of a job, it does what only a preload can. Secrecy does not rest
//! on it: the sandbox keeps a process in whether it has this library or not.
//!
//! * In every process, Open MPI reads the agent's settings whatever flags and files say (`environment`,
//!   `overrides`), and the settings and preloads survive `exec` (`exec`).
//! * Launchers and their daemons start well prepared (`launcher`), know the node by the job's name for it (`hostname`),
//!   tell the agent of each rank's start and end (`ranks`), and leave ranks their grace period (`grace`).
//! * `/usr/bin/ssh` reaches the job's nodes (`ssh`).
//! * A debugger within the job may attach to any of its processes (`debuggers`).
//! * In a staged shell, the nodes' directories are made the same before and after each mpirun (`sync`).
//! * MPI-IO across nodes is refused in a directory that they do not share (`shared_files`).
//! * The link `/dev/shm/volume` outlasts a script that empties `/dev/shm` (`volume_link`).
//! * Launchers' packets are marked (`sockets`), and ranks tell what makes their sockets (`slow_path`).
//! * Where a job has no private network, Unix sockets stand in for Open MPI's own TCP (`fallback`).
//!
//! Outside a job every function is the C library's.

mod agent;
mod debuggers;
mod environment;
mod exec;
mod fallback;
mod grace;
mod hostname;
mod launcher;
mod next;
mod node;
mod overrides;
mod ranks;
mod shared_files;
mod slow_path;
mod sockets;
mod ssh;
mod sync;
mod variables;
mod volume_link;

extern "C" fn load() {
    node::load();
    launcher::load();
    ranks::load();
    grace::load();
    debuggers::load();
    sync::load();
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = load;
