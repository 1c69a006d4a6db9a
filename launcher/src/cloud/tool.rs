//! Runs a cloud's command. Its arguments are words, and never pass through a shell.

use std::net::Ipv4Addr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::console;

pub(super) struct Tool {
    program: &'static str,
    /// Arguments that end every call.
    common: Vec<String>,
    pub dry_run: bool,
}

impl Tool {
    pub fn new(program: &'static str, common: &[&str], dry_run: bool) -> Self {
        Self { program, common: common.iter().map(|&word| word.into()).collect(), dry_run }
    }

    /// Another program, which a dry run spares too.
    pub fn beside(&self, program: &'static str) -> Self {
        Self::new(program, &[], self.dry_run)
    }

    /// Runs a command that changes nothing, in a dry run too. `words` is split at spaces, and each `{}` in it then
    /// stands for the next of `values`.
    pub fn read(&self, words: &str, values: &[&str]) -> Result<String> {
        let arguments = self.arguments(words, values);
        let output = Command::new(self.program).args(&arguments).env("AWS_PAGER", "").stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {}: install it, and put it in PATH", self.program))?;
        let cause = printable(&String::from_utf8_lossy(&output.stderr));
        ensure!(output.status.success(), "`{}` failed: {}", self.line(&arguments), cause.trim());
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }

    /// The same, for an answer in JSON. No answer is null.
    pub fn query(&self, words: &str, values: &[&str]) -> Result<Value> {
        self.json(&self.read(words, values)?)
    }

    /// Runs a command that makes or deletes something, and returns its output. A dry run only prints it.
    pub fn change(&self, words: &str, values: &[&str]) -> Result<String> {
        let line = self.line(&self.arguments(words, values));
        if self.dry_run {
            console::print(&line)?;
            return Ok(String::new());
        }
        console::note(line);
        self.read(words, values)
    }

    pub fn json(&self, output: &str) -> Result<Value> {
        serde_json::from_str(if output.is_empty() { "null" } else { output })
            .with_context(|| format!("{} did not answer in JSON", self.program))
    }

    /// The ID in the answer to a change; in a dry run, its name in capitals.
    pub fn id(&self, output: &str, field: &str) -> Result<String> {
        if self.dry_run { Ok(field.to_uppercase()) } else { text(&self.json(output)?[field]) }
    }

    fn arguments(&self, words: &str, values: &[&str]) -> Vec<String> {
        let mut values = values.iter();
        let mut fill = |word: &str| {
            let mut parts = word.split("{}");
            let first = parts.next().unwrap_or_default().to_owned();
            parts.fold(first, |word, part| word + values.next().expect("a value for each {}") + part)
        };
        words.split_whitespace().map(&mut fill).chain(self.common.iter().cloned()).collect()
    }

    fn line(&self, arguments: &[String]) -> String {
        shlex::try_join([self.program].into_iter().chain(arguments.iter().map(String::as_str))).unwrap_or_default()
    }
}

pub(super) fn text(value: &Value) -> Result<String> {
    Ok(value.as_str().with_context(|| format!("the cloud gave {value} where a name was expected"))?.into())
}

pub(super) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn address(value: &Value) -> Result<Ipv4Addr> {
    value.as_str().and_then(|text| text.parse().ok()).with_context(|| format!("a node has {value} as its address"))
}

/// A guest must not control the user's terminal.
pub(super) fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_within_its_word() {
        let tool = Tool::new("az", &["--quiet"], true);
        let arguments = tool.arguments("cp {} to={}/{}", &["my {} $(disk)", "a", "b"]);
        assert_eq!(arguments, ["cp", "my {} $(disk)", "to=a/b", "--quiet"]);
        assert_eq!(tool.line(&arguments[..2]), "az cp 'my {} $(disk)'");
    }
}
