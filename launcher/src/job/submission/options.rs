//! The options that submit a job to Slurm.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::array::Array;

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
    /// Log in to this node of a cluster, as [USER@]HOST, and run the job in an allocation of its own
    #[arg(long = "slurm", value_name = "LOGIN", group = "nodes")]
    pub login: Option<String>,
    /// Give these options to sbatch, such as '-N 4 -t 2:00:00'; no shell reads them
    #[arg(long, value_name = "OPTIONS", requires = "login", allow_hyphen_values = true)]
    pub sbatch: Vec<String>,
    /// Run one job for each index, such as 1-100; %a in --receipt and --write stands for the index
    #[arg(long, value_name = "INDICES", requires = "login")]
    pub array: Option<Array>,
    /// Keep the sealed output and results in this directory, which the cluster's nodes share [default: ~/.local/state/secmpi there]
    #[arg(long, value_name = "DIR", requires = "login")]
    pub storage: Option<PathBuf>,
}

impl SlurmArgs {
    /// `--sbatch` and `--array` as sbatch's arguments. Quotes group words as in a shell, and nothing else is special.
    pub fn sbatch_words(&self) -> Result<Vec<String>> {
        let mut words = Vec::from_iter(self.array.iter().map(|array| format!("--array={}", array.text)));
        for text in &self.sbatch {
            let given = shlex::split(text).context("--sbatch has a quote that is never closed")?;
            check(&given)?;
            words.extend(given);
        }
        Ok(words)
    }
}

fn check(words: &[String]) -> Result<()> {
    for (at, word) in words.iter().enumerate() {
        let (name, joined_value) = word.split_once('=').map_or((&**word, None), |(name, value)| (name, Some(value)));
        for (long, letter, advice) in REFUSED {
            let is_short = letter.is_some_and(|letter| word.starts_with(&format!("-{letter}")));
            if is_short || name.strip_prefix("--") == Some(long) {
                bail!("--sbatch cannot hold --{long}: {advice}");
            }
        }
        let value = joined_value.or(words.get(at + 1).map(String::as_str)).unwrap_or_default();
        let signals_the_script = value.split_once(':').is_some_and(|(flags, _)| flags.contains('B'));
        if name == "--signal" && signals_the_script {
            bail!("with B: that signal would not reach the program: leave B: out, as in --signal=TERM@300");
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
}
