//! `secmpi run` on an Arm cluster. There is no mpirun, so this reads the few of its options that apply.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use secmpi_kitten::Assignment;
use secmpi_kitten::owner::JobError;
use secmpi_wire::Suite;

use super::job::{self, Finished, Request};
use super::{Cluster, cluster};
use crate::{console, receipt};

pub(crate) struct RunOptions<'a> {
    pub cluster: &'a Path,
    pub policy: Option<&'a Path>,
    pub receipt: Option<&'a Path>,
    pub suite: Suite,
}

pub(crate) fn run(options: RunOptions, words: Vec<OsString>) -> Result<ExitCode> {
    let (ranks, assignment) = parse(words, options.suite)?;
    let path = OsString::from_vec(assignment.arguments[0].clone());
    let program = cluster::read(path.as_ref())?;
    let sha256 = hex::encode(secmpi_wire::sha256(&program));
    let measured = secmpi_stage::File { path: path.to_string_lossy().into(), size: program.len() as u64, sha256 };
    options.receipt.map(receipt::check_destination).transpose()?;
    let request = Request { program, ranks, assignment, policy: options.policy };
    let cluster = Cluster::open(options.cluster).with_context(|| format!("cluster {}", options.cluster.display()))?;
    let Finished { result, mut admission, bytes_encrypted } = job::run(&cluster, request)?;
    admission.programs.push(measured);

    let (exit_status, failure) = match &result {
        Ok(()) => (0, None),
        Err(JobError::Status(_, status)) => (*status, None),
        Err(error) => (1, Some(error.to_string())),
    };
    result.err().iter().for_each(console::note);
    if let Some(path) = options.receipt {
        let outcome = receipt::Outcome {
            exit_status,
            failure,
            faults: Vec::new(),
            bytes_encrypted,
            bytes_private: 0,
            ended: receipt::now(),
        };
        receipt::write(path, &secmpi_attest::owner_key()?, &admission, &outcome, &[], &[])?;
    }
    Ok(exit_status.into())
}

fn parse(words: Vec<OsString>, suite: Suite) -> Result<(Option<usize>, Assignment)> {
    let (mut words, mut ranks, mut assignment) =
        (words.into_iter(), None, Assignment { suite, ..Assignment::default() });
    loop {
        let word = words.next().context("name the program to run")?;
        let mut value = || words.next().with_context(|| format!("{} needs a value", word.display()));
        match word.to_string_lossy().as_ref() {
            "-n" | "-np" | "--np" => ranks = Some(value()?.to_string_lossy().parse().context("-np needs a number")?),
            "-x" => assignment.environment.push(setting(value()?)?.into_vec()),
            "--" => {}
            option if option.starts_with('-') => {
                bail!("on Arm nodes, -np and -x are mpirun's only options, not {option}")
            }
            _ => {
                assignment.arguments = std::iter::once(word).chain(words).map(OsString::into_vec).collect();
                return Ok((ranks, assignment));
            }
        }
    }
}

/// `NAME=value`, with this process's value if only a name is given.
fn setting(mut text: OsString) -> Result<OsString> {
    if !text.as_encoded_bytes().contains(&b'=') {
        let value =
            std::env::var_os(&text).with_context(|| format!("-x names {}, which is not set", text.display()))?;
        text.extend(["=".into(), value]);
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<(Option<usize>, Assignment), String> {
        parse(line.split_whitespace().map(Into::into).collect(), Suite::default()).map_err(|error| error.to_string())
    }

    #[test]
    fn options_end_at_the_program() {
        let (ranks, assignment) = parsed("-np 3 -x A=b -x CARGO_PKG_NAME ./solver -np 9").unwrap();
        assert_eq!(ranks, Some(3));
        assert_eq!(assignment.environment, [&b"A=b"[..], b"CARGO_PKG_NAME=secmpi"]);
        assert_eq!(assignment.arguments, [&b"./solver"[..], b"-np", b"9"]);
    }

    #[test]
    fn other_options_and_missing_words_are_refused() {
        assert!(parsed("--map-by node ./solver").unwrap_err().ends_with("not --map-by"));
        assert_eq!(parsed("-np two ./solver").unwrap_err(), "-np needs a number");
        assert_eq!(parsed("-np").unwrap_err(), "-np needs a value");
        assert_eq!(parsed("-np 2").unwrap_err(), "name the program to run");
        assert!(parsed("-x NOT_SET_ANYWHERE ./solver").unwrap_err().ends_with("which is not set"));
    }
}
