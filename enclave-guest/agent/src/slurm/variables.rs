//! The variables that Slurm sets for a batch script and its steps.

use anyhow::{Context, Result};

/// `None` if the variable is not set.
pub(super) fn number_in(variable: &str) -> Result<Option<u32>> {
    let value = std::env::var(variable).ok();
    value.map(|value| value.parse().with_context(|| format!("{variable} is {value:?}, not a number"))).transpose()
}
