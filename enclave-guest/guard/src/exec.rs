//! Starting a program: its environment is repaired, and a rank does not stray into the home directory.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};

use crate::next::next;
use crate::node::{self, Node};
use crate::{agent, environment, ranks, ssh, variables};

type List = *const *const c_char;

/// Calls `start` with the environment that the new program is to get.
///
/// # Safety
/// `list` is null or a null-terminated array of C strings.
unsafe fn guarded(list: List, start: impl FnOnce(List) -> c_int) -> c_int {
    let Some(node) = node::get() else { return start(list) };
    // SAFETY: by the contract.
    let entries = unsafe { variables::entries(list) };
    ranks::note_start(entries.clone());
    if environment::is_intact(node, entries.clone()) || !sees_preloads(node) {
        return start(list);
    }
    let repaired = environment::repaired(node, entries);
    let pointers: Vec<_> = repaired.iter().map(|entry| entry.as_ptr()).chain([std::ptr::null()]).collect();
    start(pointers.as_ptr())
}

/// A container may hide them, and the loader would then complain of each.
fn sees_preloads(node: &Node) -> bool {
    node.directory.join("guard").exists()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execve(path: *const c_char, argv: List, list: List) -> c_int {
    // SAFETY: the arguments and the type are execve's.
    unsafe {
        guarded(list, |list| next!(execve: fn(*const c_char, List, List) -> c_int)(ssh::redirect(path), argv, list))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvpe(file: *const c_char, argv: List, list: List) -> c_int {
    // SAFETY: the arguments and the type are execvpe's.
    unsafe {
        guarded(list, |list| next!(execvpe: fn(*const c_char, List, List) -> c_int)(ssh::redirect(file), argv, list))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: *const c_char, argv: List) -> c_int {
    // SAFETY: execv is execve with this process's environment.
    unsafe { execve(path, argv, variables::current()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(file: *const c_char, argv: List) -> c_int {
    // SAFETY: execvp is execvpe with this process's environment.
    unsafe { execvpe(file, argv, variables::current()) }
}

macro_rules! spawn_function {
    ($name:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            pid: *mut libc::pid_t,
            path: *const c_char,
            actions: *const c_void,
            attributes: *const c_void,
            argv: List,
            list: List,
        ) -> c_int {
            // SAFETY: the arguments and the type are those of posix_spawn and posix_spawnp.
            unsafe {
                let spawn = next!($name: fn(*mut libc::pid_t, *const c_char, *const c_void, *const c_void, List, List) -> c_int);
                guarded(list, |list| spawn(pid, ssh::redirect(path), actions, attributes, argv, list))
            }
        }
    };
}
spawn_function!(posix_spawn);
spawn_function!(posix_spawnp);

thread_local! {
    static LAST_CHDIR_FAILED: Cell<bool> = const { Cell::new(false) };
}

/// A daemon of Open MPI that cannot enter mpirun's working directory goes on to the home directory, where a rank's
/// files would stay behind in clear. It gets the private working directory instead, which the owner fetches.
#[unsafe(no_mangle)]
unsafe extern "C" fn chdir(path: *const c_char) -> c_int {
    // SAFETY: the argument and the type are chdir's.
    unsafe {
        let chdir = next!(chdir: fn(*const c_char) -> c_int);
        let Some(node) = node::daemon().filter(|_| !path.is_null()) else { return chdir(path) };
        if LAST_CHDIR_FAILED.take() && variables::find(b"HOME") == Some(CStr::from_ptr(path)) {
            agent::tell(node, format_args!("strayed"));
            return if std::env::set_current_dir(node.directory.join("work")).is_ok() { 0 } else { -1 };
        }
        let result = chdir(path);
        LAST_CHDIR_FAILED.set(result < 0);
        result
    }
}

/// mpirun and its child both set the child's group, and mpirun warns if the child was quick enough to `exec` first.
#[unsafe(no_mangle)]
unsafe extern "C" fn setpgid(pid: libc::pid_t, group: libc::pid_t) -> c_int {
    // SAFETY: the type is setpgid's.
    let result = unsafe { next!(setpgid: fn(libc::pid_t, libc::pid_t) -> c_int)(pid, group) };
    let too_late = result < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EACCES);
    if too_late && node::daemon().is_some() { 0 } else { result }
}
