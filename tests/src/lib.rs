//! The harness of the end-to-end tests. They drive the tree that `make` builds, so run them with `make test`.
//!
//! A [`Sandbox`] is one user's home and working directory. A [`Lab`] adds hosts whose network a test may change.
//! [`Run`] starts a command as a [`Job`], which ends in an [`Outcome`].

mod advice;
mod capture;
mod cluster;
mod help;
mod job;
mod lab;
mod page;
mod programs;
mod s3;
mod sandbox;
mod slurm;
mod ssh;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use advice::{advice, advised_command};
pub use capture::{assert_secret, markers};
pub use cluster::SlurmCluster;
pub use help::undescribed;
pub use job::{Job, Outcome, Run};
pub use lab::Lab;
pub use page::Page;
pub use programs::{Mpi, assert_is_io_file, optional};
pub use s3::S3;
pub use sandbox::Sandbox;

/// How long a test waits for what should take a moment. It only turns a hang into a failure, so it is generous.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// A path in the checkout.
pub fn repository(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(relative)
}

/// A path in the built tree, which must exist.
pub fn built(relative: &str) -> PathBuf {
    let path = repository("build").join(relative);
    assert!(path.exists(), "{} is missing: run the tests with `make test`", path.display());
    path
}

/// Where a program is, looking also where Debian keeps daemons.
pub fn which(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).chain(["/usr/sbin".into()]).map(|dir| dir.join(program)).find(|path| path.exists())
}

/// Says that the calling test is about to return without having run. Under `SECMPI_TEST_ALL=1` that is a failure.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("SECMPI_TEST_ALL").is_none(), "this test cannot run: {reason}");
    let line = format!("SKIPPED {}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
    // Not `eprintln!`, whose output is hidden when a test passes; and in one piece, since CI reads it.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Whether `condition` comes to hold within `limit`.
pub fn eventually(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    true
}
