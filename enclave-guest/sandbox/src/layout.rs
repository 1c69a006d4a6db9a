//! Where a job's own files are.
//!
//! The job's directory holds secmpi's libraries and sockets. It is a hidden directory in `/dev/shm`, since containers
//! keep that, and the job can write only to its `session` and `tmp`. Scripts empty `/dev/shm`, so the job's results are
//! mounted elsewhere, below [`MOUNT_POINTS`].

pub(crate) const SHM: &str = "/dev/shm";

/// A read-only directory that exists only in the sandbox.
pub(crate) const MOUNT_POINTS: &str = "/run/secmpi";
/// The private working directory of a job that has a private network.
pub(crate) const WORK: &str = "/run/secmpi/work";
/// The same in every job, since software that was installed there names its own path.
pub const VOLUME: &str = "/run/secmpi/volume";
/// A link to [`VOLUME`]. Software that was installed in a volume under release 0.2.0 names this path.
pub const VOLUME_LINK: &str = "/dev/shm/volume";

// The rest are names within the job's directory.

/// The sockets and shared memory of MPI's launchers and ranks.
pub(crate) const SESSION: &str = "session";
pub(crate) const TEMPORARY: &str = "tmp";
/// It comes first in the job's `PATH`.
pub const PROGRAMS: &str = "bin";
/// A link to the private working directory.
pub(crate) const WORK_LINK: &str = "work";
/// The working directory's parent, which takes no new entry: a file there would be erased with the job.
pub(crate) const DATA: &str = "data";
pub(crate) const WORK_CONTENTS: &str = "data/work";
/// What the job writes to its own `/tmp` and the like.
pub(crate) const SCRATCH: &str = "data/scratch";
