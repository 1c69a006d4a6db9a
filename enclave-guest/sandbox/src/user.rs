//! The user that a job's processes run as.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

/// Linux allows more, but no directory service in use hands out more.
const MAX_GROUPS: usize = 4096;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub shell: OsString,
    /// The variables that a login would set, if the host program is another user.
    #[serde(skip)]
    pub login: Vec<(&'static str, OsString)>,
    /// Its groups, if the host program is another user.
    groups: Option<Vec<u32>>,
    /// The names are empty if the node knows none.
    pub name: OsString,
    pub(crate) group_name: OsString,
    pub(crate) home: OsString,
}

/// # Safety
/// `text` is a C string.
unsafe fn owned(text: *const libc::c_char) -> OsString {
    // SAFETY: by the contract.
    OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes()).to_owned()
}

impl User {
    /// # Safety
    /// `entry` comes from the C library, and no other thread looks up a user or a group.
    unsafe fn from_entry(entry: &libc::passwd, gid: u32) -> Self {
        // SAFETY: by the contract.
        unsafe {
            let (name, home, shell) = (owned(entry.pw_name), owned(entry.pw_dir), owned(entry.pw_shell));
            let group_name = libc::getgrgid(gid).as_ref().map(|group| owned(group.gr_name)).unwrap_or_default();
            Self { uid: entry.pw_uid, gid, shell, name, group_name, home, ..Self::default() }
        }
    }

    /// Call this before there are threads.
    pub fn current() -> Self {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        // SAFETY: the entry is null or valid until the next look-up, and no other thread makes one.
        let known = unsafe { libc::getpwuid(uid).as_ref().map(|entry| Self::from_entry(entry, gid)) };
        known.unwrap_or(Self { uid, gid, ..Self::default() })
    }

    /// Call this before there are threads.
    pub fn named(name: &str) -> Result<Self> {
        let own = Self::current();
        let c_name = CString::new(name)?;
        // SAFETY: the entry is null or valid until the next look-up, and no other thread makes one.
        let user =
            unsafe { libc::getpwnam(c_name.as_ptr()).as_ref().map(|entry| Self::from_entry(entry, entry.pw_gid)) };
        let user = user.with_context(|| format!("there is no user {name:?} to run jobs as"))?;
        if user.uid == own.uid {
            return Ok(own);
        }
        ensure!(own.uid == 0, "only root can run jobs as {name}: start the agent as root or as {name}");
        let (mut groups, mut count) = (vec![0; MAX_GROUPS], MAX_GROUPS as libc::c_int);
        // SAFETY: the list has room for `count` groups.
        unsafe { libc::getgrouplist(c_name.as_ptr(), user.gid, groups.as_mut_ptr(), &mut count) };
        groups.truncate(count as usize);
        let login = vec![("HOME", user.home.clone()), ("USER", name.into()), ("LOGNAME", name.into())];
        Ok(Self { login, groups: Some(groups), ..user })
    }

    pub fn is_another(&self) -> bool {
        self.groups.is_some()
    }

    /// Makes this process the user's.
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
