//! Starting a program: its environment is repaired, and paths in the first node's directory become this node's.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::{environment, next, node};

type List = *const *const c_char;

/// Calls `start` with the path and environment that the new program is to get.
///
/// # Safety
/// `path` is a C string, and `list` is null or a null-terminated array of C strings.
unsafe fn guarded(path: *const c_char, list: List, start: impl FnOnce(*const c_char, List) -> c_int) -> c_int {
    let Some(node) = node::get() else { return start(path, list) };
    // SAFETY: by the contract.
    let (own_path, entries) = unsafe { (node.own_path(CStr::from_ptr(path)), environment::entries(list)) };
    let path = own_path.as_deref().map_or(path, CStr::as_ptr);
    if environment::is_intact(node, entries.clone()) {
        return start(path, list);
    }
    let repaired = environment::repaired(node, entries);
    let pointers: Vec<_> = repaired.iter().map(|entry| entry.as_ptr()).chain([std::ptr::null()]).collect();
    start(path, pointers.as_ptr())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execve(path: *const c_char, argv: List, list: List) -> c_int {
    // SAFETY: the arguments and the type are execve's.
    unsafe { guarded(path, list, |path, list| next!(execve: fn(*const c_char, List, List) -> c_int)(path, argv, list)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvpe(file: *const c_char, argv: List, list: List) -> c_int {
    // SAFETY: the arguments and the type are execvpe's.
    unsafe {
        guarded(file, list, |file, list| next!(execvpe: fn(*const c_char, List, List) -> c_int)(file, argv, list))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: *const c_char, argv: List) -> c_int {
    // SAFETY: execv is execve with this process's environment.
    unsafe { execve(path, argv, environment::current()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(file: *const c_char, argv: List) -> c_int {
    // SAFETY: execvp is execvpe with this process's environment.
    unsafe { execvpe(file, argv, environment::current()) }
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
                guarded(path, list, |path, list| spawn(pid, path, actions, attributes, argv, list))
            }
        }
    };
}
spawn_function!(posix_spawn);
spawn_function!(posix_spawnp);

#[unsafe(no_mangle)]
unsafe extern "C" fn chdir(path: *const c_char) -> c_int {
    // SAFETY: the argument and the type are chdir's.
    unsafe {
        let own_path = node::daemon().filter(|_| !path.is_null()).and_then(|node| node.own_path(CStr::from_ptr(path)));
        next!(chdir: fn(*const c_char) -> c_int)(own_path.as_deref().map_or(path, CStr::as_ptr))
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
