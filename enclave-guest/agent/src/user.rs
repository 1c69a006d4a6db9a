//! The user that a job's processes run as.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use tokio::net::UnixStream;

/// Linux allows more, but no directory service in use hands out more.
const MAX_GROUPS: usize = 4096;

#[derive(Clone, Debug, Default)]
pub(crate) struct User {
    pub uid: u32,
    pub gid: u32,
    pub shell: OsString,
    /// The variables that a login would set, if the agent is another user.
    pub login: Vec<(&'static str, OsString)>,
    /// Its groups, if the agent is another user.
    groups: Option<Vec<u32>>,
}

/// # Safety
/// `text` is a C string.
unsafe fn owned(text: *const libc::c_char) -> OsString {
    // SAFETY: by the contract.
    OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes()).to_owned()
}

impl User {
    /// Call this before there are threads.
    pub fn current() -> Self {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        // SAFETY: the entry is null or valid until the next look-up, and no other thread makes one.
        let shell = unsafe { libc::getpwuid(uid).as_ref().map(|entry| owned(entry.pw_shell)) };
        Self { uid, gid, shell: shell.unwrap_or_default(), ..Self::default() }
    }

    /// Call this before there are threads.
    pub fn named(name: &str) -> Result<Self> {
        let own = Self::current();
        let c_name = CString::new(name)?;
        // SAFETY: the entry is null or valid until the next look-up, and no other thread makes one.
        let entry = unsafe {
            libc::getpwnam(c_name.as_ptr()).as_ref().map(|e| (e.pw_uid, e.pw_gid, owned(e.pw_dir), owned(e.pw_shell)))
        };
        let (uid, gid, home, shell) = entry.with_context(|| format!("there is no user {name:?} to run jobs as"))?;
        if uid == own.uid {
            return Ok(own);
        }
        ensure!(own.uid == 0, "only root can run jobs as {name}: start the agent as root or as {name}");
        let (mut groups, mut count) = (vec![0; MAX_GROUPS], MAX_GROUPS as libc::c_int);
        // SAFETY: the list has room for `count` groups.
        unsafe { libc::getgrouplist(c_name.as_ptr(), gid, groups.as_mut_ptr(), &mut count) };
        groups.truncate(count as usize);
        let login = vec![("HOME", home), ("USER", name.into()), ("LOGNAME", name.into())];
        Ok(Self { uid, gid, shell, login, groups: Some(groups) })
    }

    pub fn is_another(&self) -> bool {
        self.groups.is_some()
    }

    /// Makes this process the user's. It only makes system calls, so it may run between `fork` and `exec`.
    pub fn assume(&self) -> io::Result<()> {
        let Some(groups) = &self.groups else { return Ok(()) };
        // SAFETY: the list has the stated length.
        let failed = unsafe {
            libc::setgroups(groups.len(), groups.as_ptr()) != 0
                || libc::setgid(self.gid) != 0
                || libc::setuid(self.uid) != 0
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Whether the other end of a socket is this user's. Root too is refused: it is no part of the job.
    pub fn is_peer(&self, stream: &UnixStream) -> bool {
        stream.peer_cred().is_ok_and(|peer| peer.uid() == self.uid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn another_local_user_is_not_a_peer() {
        let (stream, _other_end) = UnixStream::pair().unwrap();
        let own = User::current();
        assert!(own.is_peer(&stream));
        assert!(!User { uid: own.uid + 1, ..own }.is_peer(&stream));
    }
}
