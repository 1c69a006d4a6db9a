//! Follows a page of the manual as a reader would, and compares each command's output with what the page shows.
//!
//! In a block marked `console`, a line that begins with `$ ` is a command, and the lines after it are its output.
//! A block whose mark ends in `file=NAME` is saved under that name. Other blocks are not run.
//!
//! With `SECMPI_TEST_REWRITE_PAGES=1` nothing is compared, and the page gets the output of this run.

use std::fs;
use std::process::Command;
use std::time::Duration;

use regex::Regex;

use crate::{Run, Sandbox, repository};

/// What differs from one run or machine to the next, on any page.
const VARYING: [&str; 10] = [
    r"\b[0-9a-f]{8,128}\b",
    r"\d{4}-\d\d-\d\dT[\d:.]+Z",
    r"AEGIS-128X[24]",
    r"[\d.]+ (bytes|[KMG]iB)(, on|, in| encrypted| on the private| by the private)",
    r"[\d.]+ [KMG]iB",
    r"\d+ packets",
    r"open \d+ files",
    r"versions +secmpi-agent.*",
    r"fabrics +node.*",
    r" /[^ /]+/[^ ]+",
];

/// A command may build an image or boot guests under emulation. This only turns a hang into a failure.
const COMMAND_LIMIT: Duration = Duration::from_secs(900);

/// Each command has a shell of its own, so this hands the variables of one to the next.
const PRELUDE: &str = "exec 2>&1; [ -e ../variables ] && . ../variables; trap 'export -p >../variables' EXIT; set -a";

pub struct Page<'a> {
    name: &'a str,
    sandbox: &'a Sandbox,
    varying: Vec<&'a str>,
    is_wanted: Box<dyn Fn(&str) -> bool + 'a>,
    is_abridged: bool,
}

impl<'a> Page<'a> {
    /// `name` is the page's path in the checkout. The reader works in `sandbox`, which gets a copy of `examples`.
    pub fn new(name: &'a str, sandbox: &'a Sandbox) -> Self {
        for example in fs::read_dir(repository("examples")).unwrap() {
            let example = example.unwrap();
            sandbox.write(&format!("examples/{}", example.file_name().display()), fs::read(example.path()).unwrap());
        }
        Self { name, sandbox, varying: VARYING.into(), is_wanted: Box::new(|_| true), is_abridged: false }
    }

    /// Adds regular expressions for what else differs between runs of this page.
    pub fn varying(mut self, patterns: &[&'a str]) -> Self {
        self.varying.splice(0..0, patterns.iter().copied());
        self
    }

    /// Follows only the blocks for whose nearest heading `is_wanted` holds.
    pub fn sections(mut self, is_wanted: impl Fn(&str) -> bool + 'a) -> Self {
        self.is_wanted = Box::new(is_wanted);
        self
    }

    /// Lets a command print more than the page shows. The page may mark such gaps with a line `...`.
    pub fn abridged(mut self) -> Self {
        self.is_abridged = true;
        self
    }

    /// Runs the commands in order, on this machine.
    pub fn follow(&self) {
        self.follow_in(|| self.sandbox.command("bash"));
    }

    /// Runs the commands in order, each in a `bash` that `shell` makes.
    pub fn follow_in(&self, shell: impl Fn() -> Command) {
        let text = fs::read_to_string(repository(self.name)).unwrap();
        let heading_or_block = Regex::new(r"(?m)^#+ (?<heading>.*)|^```(?<mark>.*)\n(?<body>(?s:.*?))^```$").unwrap();
        let mut heading = "";
        let mut outputs = Vec::new();
        for found in heading_or_block.captures_iter(&text) {
            if let Some(title) = found.name("heading") {
                heading = title.as_str();
                continue;
            }
            if !(self.is_wanted)(heading) {
                continue;
            }
            let body = found.name("body").unwrap();
            if let Some((_, file)) = found["mark"].split_once(" file=") {
                self.sandbox.command("tee").arg(file).start().send(body.as_str()).finish().succeeds();
            } else if &found["mark"] == "console" {
                outputs.push((body.range(), self.run_block(body.as_str(), &shell)));
            }
        }
        assert!(!outputs.is_empty(), "{} shows no command", self.name);

        if is_rewriting() && !self.is_abridged {
            let mut rewritten = text.clone();
            for (range, transcript) in outputs.into_iter().rev() {
                rewritten.replace_range(range, &transcript);
            }
            fs::write(repository(self.name), rewritten).unwrap();
        }
    }

    /// Returns the block with the output of this run.
    fn run_block(&self, block: &str, shell: &impl Fn() -> Command) -> String {
        let mut transcript = String::new();
        for step in format!("\n{block}").split("\n$ ").skip(1) {
            let (command, shown) = step.split_once('\n').unwrap_or((step, ""));
            let mut bash = shell();
            bash.env("SHELL", "/bin/bash").arg("-c").arg(format!("{PRELUDE}\n{command}"));
            let outcome = bash.start().finish_within(COMMAND_LIMIT);
            let printed = self.with_usual_paths(&outcome.stdout);
            if self.is_abridged {
                outcome.check((outcome.code == Some(0)) != shown.contains("error"), "the status that the page implies");
                let printed = self.comparable(&printed);
                for line in self.comparable(shown).iter().filter(|line| *line != "...") {
                    outcome.check(printed.contains(line), line);
                }
            } else if !is_rewriting() {
                assert_eq!(self.comparable(&printed), self.comparable(shown), "{}: {command}", self.name);
            }
            transcript += &format!("$ {command}\n{printed}");
        }
        transcript
    }

    /// The lines of an output in a form that can be compared. They are sorted, since ranks print in any order.
    fn comparable(&self, output: &str) -> Vec<String> {
        let varying = Regex::new(&self.varying.join("|")).unwrap();
        let mut lines = Vec::new();
        for line in output.lines().filter(|line| !line.contains("swap is on")) {
            let masked = varying.replace_all(line, "*");
            // A table's columns are as wide as their values.
            lines.push(Vec::from_iter(masked.split_whitespace()).join(" "));
        }
        lines.sort();
        lines
    }

    fn with_usual_paths(&self, output: &str) -> String {
        let usual_paths = [
            (self.sandbox.installed(""), "/opt/secmpi"),
            (self.sandbox.home(), "/home/user"),
            (self.sandbox.path(""), "/tmp/demo"),
        ];
        let mut output = output.to_owned();
        for (real, usual) in usual_paths {
            output = output.replace(real.to_str().unwrap().trim_end_matches('/'), usual);
        }
        output
    }
}

fn is_rewriting() -> bool {
    std::env::var_os("SECMPI_TEST_REWRITE_PAGES").is_some()
}
