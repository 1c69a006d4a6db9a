//! The indices of a job array, as `sbatch --array` writes them.

use std::collections::BTreeSet;
use std::str::FromStr;

/// Slurm's own default. Each task needs a few of the 4096 streams that a login carries.
const MAX_TASKS: usize = 1001;

#[derive(Clone, Debug)]
pub(in crate::job) struct Array {
    /// As it was typed, with any limit on the tasks that run at once.
    pub text: String,
    pub indices: Vec<u32>,
}

impl FromStr for Array {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let advice = || format!("write at most {MAX_TASKS} indices, as in 1-100, 1,4,9, 0-30:10 or 1-100%8");
        Ok(Self { text: text.into(), indices: indices(text).ok_or_else(advice)? })
    }
}

fn indices(text: &str) -> Option<Vec<u32>> {
    let (ranges, at_once) = text.split_once('%').unwrap_or((text, "1"));
    at_once.parse::<u32>().ok()?;
    let mut indices = BTreeSet::new();
    for range in ranges.split(',') {
        let (range, step) = range.split_once(':').unwrap_or((range, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let first: u32 = first.parse().ok()?;
        let last: u32 = last.parse().ok().filter(|&last| last >= first)?;
        let step: usize = step.parse().ok().filter(|&step| step > 0)?;
        indices.extend((first..=last).step_by(step).take(MAX_TASKS + 1));
    }
    (indices.len() <= MAX_TASKS).then(|| indices.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indices_are_read_as_sbatch_reads_them() {
        assert_eq!(indices("7,1-3,0-30:15%2").unwrap(), [0, 1, 2, 3, 7, 15, 30]);
        for bad in ["", "3-1", "1-9:0", "a", "1,", "1%", "1-4000000000", "1;id"] {
            assert_eq!(indices(bad), None, "{bad}");
        }
    }
}
