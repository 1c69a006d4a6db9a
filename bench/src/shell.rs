//! Runs shell scripts, to completion or for as long as a value lives.

use std::io::{BufRead, BufReader, PipeReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};

/// The exit status of timeout(1) when it ended the command.
const TIMED_OUT: i32 = 124;
const LINES_OF_REASON: usize = 12;

/// One word of a shell command, whatever it holds.
pub(crate) fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

pub(crate) fn join<S: AsRef<str>>(words: impl IntoIterator<Item = S>) -> String {
    words.into_iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(" ")
}

/// A script with its positional parameters set.
pub(crate) fn with_args(script: &str, args: &[&str]) -> String {
    format!("set -- {}\n{script}", join(args))
}

/// A command that is ended after so many seconds, which [`output`] then says.
pub(crate) fn within(seconds: u32, program: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--foreground", &seconds.to_string(), program]);
    command
}

/// Returns the standard output, or fails with the end of what the command said.
pub(crate) fn output(mut command: Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {program}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    match output.status.code() {
        Some(0) => Ok(stdout),
        Some(TIMED_OUT) => bail!("it did not finish in time (see --timeout)"),
        _ => bail!("{} ({})", tail(&(stdout + &String::from_utf8_lossy(&output.stderr))), output.status),
    }
}

/// The last lines of a program's output, without blank lines and Open MPI's rules of dashes.
pub(crate) fn tail(text: &str) -> String {
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| line.contains(char::is_alphanumeric)).collect();
    lines[lines.len().saturating_sub(LINES_OF_REASON)..].join("\n")
}

/// A script that sets something up, prints `ready`, and undoes its work when its input ends.
///
/// The input also ends when this process is killed, so no exit path leaves anything on a node.
pub(crate) struct Session {
    child: Child,
    output: BufReader<PipeReader>,
}

impl Session {
    pub(crate) fn spawn(mut command: Command) -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        let program = command.get_program().display().to_string();
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        let child = command.spawn().with_context(|| format!("cannot run {program}"))?;
        Ok(Self { child, output: BufReader::new(reader) })
    }

    /// Waits for the next `ready`, and returns the rest of that line.
    pub(crate) fn ready(&mut self) -> Result<String> {
        let mut said = String::new();
        for line in (&mut self.output).lines() {
            let line = line?;
            if let Some(rest) = line.strip_prefix("ready") {
                return Ok(rest.trim().to_owned());
            }
            said += &line;
            said.push('\n');
        }
        bail!("{} ({})", tail(&said), self.child.wait()?)
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // Waiting closes the script's input first.
        let _ = self.child.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sh(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    #[test]
    fn arguments_stay_text() {
        let odd = "it's $(echo x) `y` \"z\" \\ *\n;";
        assert_eq!(output(sh(&with_args("printf %s \"$2\"", &["", odd]))).unwrap(), odd);
    }

    #[test]
    fn a_session_that_fails_gives_its_reason() {
        let error = Session::spawn(sh("echo no tun device >&2; exit 3")).unwrap().ready().unwrap_err();
        assert_eq!(error.to_string(), "no tun device (exit status: 3)");
    }
}
