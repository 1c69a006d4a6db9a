//! What one MPI needs of a job.

/// The agent's own program, in the job's private directory.
pub(crate) const AGENT: &str = "secmpi-agent";
/// The job's `ssh`, likewise.
pub(super) const SSH: &str = "bin/ssh";

#[derive(Default)]
pub(super) struct Needs {
    /// Files of the job's private directory, with their modes.
    pub files: Vec<(&'static str, String, u32)>,
    /// Variables that every process has, whatever flags and files say.
    pub forced: Vec<(String, String)>,
    /// Variables that the owner's environment overrides.
    pub defaults: Vec<(&'static str, String)>,
    /// `NAME=value` for launchers and their daemons alone, or `NAME` for one that they must not see.
    pub in_daemons: Vec<String>,
}
