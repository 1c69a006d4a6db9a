//! What the schedule needs of a workload.

use anyhow::Result;

use super::sample::Sample;
use crate::job::Testbed;
use crate::links::Link;

/// One turn of a link: usually one MPI job. It yields samples only if its results were verified.
pub(crate) trait Workload {
    fn name(&self) -> String;

    fn runs_on(&self, link: &Link) -> bool;

    /// Whether its targets are so close that its rounds go on until the ratios are precise.
    fn is_worth_more_rounds(&self) -> bool {
        false
    }

    /// The user's own binary, if it is one. Those run for `--app-rounds`.
    fn foreign_program(&self) -> Option<&str> {
        None
    }

    /// Runs once on each link before the first turn, for a check that would disturb the timing.
    fn validate(&self, _testbed: &Testbed, _link: &Link) -> Result<()> {
        Ok(())
    }

    fn run(&self, testbed: &Testbed, link: &Link) -> Result<Vec<Sample>>;
}
