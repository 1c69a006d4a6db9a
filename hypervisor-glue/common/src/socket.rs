//! Unix sockets in directories whose paths may be long.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

/// Connects to the socket `name` in `directory`.
pub fn connect_in(directory: &Path, name: &str) -> io::Result<UnixStream> {
    // A socket's path is limited to 107 bytes. One through the directory's descriptor is always short.
    let directory = File::open(directory)?;
    UnixStream::connect(format!("/proc/self/fd/{}/{name}", directory.as_raw_fd()))
}
