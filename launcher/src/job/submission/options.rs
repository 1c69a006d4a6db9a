//! The options that submit a job to Slurm.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::array::Array;
use crate::vm::submitted::ImageArgs;

/// Options of sbatch that would take the job out of secmpi's hands: the long name, the letter, and what to do instead.
const REFUSED: [(&str, Option<char>, &str); 7] = [
    ("array", Some('a'), "give --array to secmpi itself"),
    ("chdir", Some('D'), "the job runs in a private directory, or in its volume"),
    ("clusters", Some('M'), "name that cluster's login node with --slurm"),
    ("wait", Some('W'), "secmpi waits for the job by itself"),
    ("wrap", None, "name the program after secmpi's options"),
    ("test-only", None, "run `sbatch --test-only` on the cluster"),
    ("help", Some('h'), "run `sbatch --help` on the cluster"),
];

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Submitting to Slurm from this machine")]
pub(in crate::job) struct SlurmArgs {
    /// Submit the job to a Slurm cluster, by logging in to this node of it with ssh. Write it as [USER@]HOST
    #[arg(long = "slurm", value_name = "LOGIN", group = "nodes")]
    pub login: Option<String>,
    /// Give these options to sbatch, such as '-N 4 -t 2:00:00'. They are split into words, and no shell reads them
    #[arg(long, value_name = "OPTIONS", requires = "login", allow_hyphen_values = true)]
    pub sbatch: Vec<String>,
    /// Run one job for each index, such as 1-100 or 1-100%8. In --receipt and --write, %a stands for the index
    #[arg(long, value_name = "INDICES", requires = "login")]
    pub array: Option<Array>,
    /// Keep the job's encrypted output and results in this directory until you fetch them. All nodes of the cluster must
    /// share it [default: ~/.local/state/secmpi on the cluster]
    #[arg(long, value_name = "DIR", requires = "login")]
    pub storage: Option<PathBuf>,
    #[command(flatten)]
    pub vms: ImageArgs,
}

impl SlurmArgs {
    /// `--sbatch` and `--array` as sbatch's arguments. Quotes group words as in a shell, and nothing else is special.
    pub fn sbatch_words(&self) -> Result<Vec<String>> {
        let mut words = Vec::from_iter(self.array.iter().map(|array| format!("--array={}", array.text)));
        for text in &self.sbatch {
            let given = shlex::split(text)
                .context("--sbatch has a quote that is never closed: close it, or put a backslash before it")?;
            check(&given)?;
            if self.vms.image.is_some() {
                check_for_vms(&given)?;
            }
            words.extend(given);
        }
        Ok(words)
    }
}

/// Each word as the name of an option, with what would be its value.
fn as_options(words: &[String]) -> impl Iterator<Item = (&str, &str)> {
    words.iter().enumerate().map(|(at, word)| {
        let next_word = words.get(at + 1).map_or("", String::as_str);
        word.split_once('=').unwrap_or((word, next_word))
    })
}

fn check(words: &[String]) -> Result<()> {
    for (name, value) in as_options(words) {
        for (long, letter, advice) in REFUSED {
            let is_short = letter.is_some_and(|letter| name.starts_with(&format!("-{letter}")));
            if is_short || name.strip_prefix("--") == Some(long) {
                bail!("--sbatch cannot hold --{long}: {advice}");
            }
        }
        let signals_the_script = value.split_once(':').is_some_and(|(flags, _)| flags.contains('B'));
        if name == "--signal" && signals_the_script {
            bail!("--signal={value} would signal only the batch script: leave B: out, as in --signal=TERM@300");
        }
    }
    Ok(())
}

/// Refuses what a node could use and its VM cannot.
fn check_for_vms(words: &[String]) -> Result<()> {
    for (name, value) in as_options(words) {
        let asks_for_gpus =
            name.starts_with("-G") || name.starts_with("--gpus") || name == "--gres" && value.contains("gpu");
        if asks_for_gpus {
            bail!("--sbatch asks for GPUs with {name}, and the VMs of --image have none: leave out one of the two");
        }
        let signal = value.rsplit(':').next().and_then(|rest| rest.split('@').next()).unwrap_or_default();
        let is_sigterm = ["TERM", "SIGTERM", "15"].contains(&signal.to_ascii_uppercase().as_str());
        if name == "--signal" && !is_sigterm {
            bail!("--signal={value} would not reach a program in a VM, since only TERM does: use --signal=TERM@300");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Result<Vec<String>> {
        SlurmArgs { sbatch: vec![text.into()], ..SlurmArgs::default() }.sbatch_words()
    }

    #[test]
    fn quotes_group_words_and_nothing_is_expanded() {
        assert_eq!(words("-N 2 -J 'a b' --comment=$(id);*").unwrap(), ["-N", "2", "-J", "a b", "--comment=$(id);*"]);
        assert!(words("--wait-all-nodes=1 --signal=TERM@300").is_ok());
    }

    #[test]
    fn options_that_would_lose_the_job_are_refused() {
        for text in ["-a1-3", "--array 1", "--wrap=id", "-W", "-D /tmp", "--signal B:TERM@9", "-J 'open"] {
            assert!(words(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_job_in_vms_gets_no_gpu_and_no_signal_but_sigterm() {
        let is_accepted = |text| check_for_vms(&shlex::split(text).unwrap()).is_ok();
        for text in ["-N 2 -p gpu", "--signal=TERM@300", "--signal R:15", "--gres=tmp:10G"] {
            assert!(is_accepted(text), "{text}");
        }
        for text in ["-G2", "--gpus-per-node 1", "--gres gpu:2", "--signal=USR1@60"] {
            assert!(!is_accepted(text), "{text}");
        }
    }
}
