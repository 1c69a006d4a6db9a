//! A job gets the answer that it would get on a cluster, or an error that names the cause and the fix.
//!
//! Each test runs one workflow under stock mpirun in a shared directory, and under secmpi in place, staged and on a
//! volume.

mod applications;
mod cluster;
mod files;
mod machine;
mod names;
mod remote_shell;
mod steps;
