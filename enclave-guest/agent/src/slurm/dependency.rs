//! Dependencies on the outcome of another job. Slurm is not told a program's status, so to it every job of secmpi's succeeds.

use anyhow::{Result, bail};

use super::queue::jobs_of_secmpi;

/// The kinds of `--dependency` that look at a job's exit status.
const BY_STATUS: [&str; 3] = ["afterok:", "afternotok:", "aftercorr:"];

/// Refuses options of sbatch that make a job depend on the status of one of secmpi's jobs.
pub(super) async fn check(options: &[String]) -> Result<()> {
    let awaited = jobs_awaited_by_status(options);
    if awaited.is_empty() {
        return Ok(());
    }
    let ours = jobs_of_secmpi().await?;
    if let Some(id) = ours.iter().map(|id| job_number(id)).find(|id| awaited.contains(id)) {
        bail!(
            "--sbatch cannot depend on the status of Slurm job {id}, since secmpi hides its status from Slurm: use \
             afterany:{id} to wait for its end, or `secmpi run ... && secmpi run ...` to wait for its success"
        );
    }
    Ok(())
}

/// Looks at every word, because sbatch takes the option in many spellings.
fn jobs_awaited_by_status(options: &[String]) -> Vec<&str> {
    let conditions = options.iter().flat_map(|word| word.split([',', '?']));
    let lists = conditions.filter_map(|condition| {
        let lowercase = condition.to_ascii_lowercase();
        let start = BY_STATUS.iter().find_map(|kind| Some(lowercase.find(kind)? + kind.len()))?;
        Some(&condition[start..])
    });
    lists.flat_map(|list| list.split(':')).map(job_number).collect()
}

/// An ID without the index of an array's task, or the number of a heterogeneous job's part.
fn job_number(id: &str) -> &str {
    id.split(['_', '+']).next().unwrap_or(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_jobs_whose_status_matters_are_found_in_any_spelling() {
        let options = ["-dafterok:1:2_7", "--dep", "afterany:3,AfterNotOk:4?after:5+10", "--dependency=aftercorr:6"];
        assert_eq!(jobs_awaited_by_status(&options.map(String::from)), ["1", "2", "4", "6"]);
    }
}
