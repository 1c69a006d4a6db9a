//! Runs the sessions of the Slurm guide on a real cluster, as they are written.

use std::fs;
use std::time::Duration;

use regex::Regex;
use secmpi_tests::{Run, SlurmCluster, repository};

/// What differs from one run or machine to the next.
const VARYING: [&str; 6] = [
    r"\b[0-9a-f]{8,64}\b",
    r"\d{4}-\d\d-\d\dT[\d:]+Z",
    r"AEGIS-128X[24]",
    r"[\d.]+ (bytes|KiB|MiB)",
    r"process \d+",
    r"in [\d.]+ s",
];

/// Runs the commands that `is_wanted`, in order and in one directory. Each must print every line that the guide shows.
/// It may print more, since what Slurm says of a job that waits depends on the moment.
pub fn follow(cluster: &SlurmCluster, limit: Duration, is_wanted: impl Fn(&str) -> bool) {
    for example in ["examples/pi.c", "examples/secret.c"] {
        cluster.lab.sandbox.write(example, fs::read(repository(example)).unwrap());
    }
    let text = fs::read_to_string(repository("docs/guides/slurm.md")).unwrap();
    let step = Regex::new(r"(?m)^\$ (.*)\n((?:[^$`\n].*\n)*)").unwrap();
    let steps = Vec::from_iter(step.captures_iter(&text).map(|found| found.extract().1));
    let steps = Vec::from_iter(steps.into_iter().filter(|[command, _]| is_wanted(command)));
    assert!(steps.len() > 1, "the guide shows no such session");

    let varying = Regex::new(&VARYING.join("|")).unwrap();
    for [command, shown] in steps {
        let mut shell = cluster.lab.command(SlurmCluster::OWN_MACHINE, "bash");
        shell.env("SECMPI_VM_ACCEL", "tcg").args(["-c", &format!("exec 2>&1; {command}")]);
        let outcome = shell.start().finish_within(limit);
        println!("$ {command}\n{}", outcome.stdout);
        assert_eq!(outcome.code == Some(0), !shown.contains("error"), "{outcome}");
        let printed = varying.replace_all(&outcome.stdout, "*");
        for line in varying.replace_all(shown, "*").lines().filter(|line| *line != "...") {
            assert!(printed.lines().any(|printed| printed == line), "it does not print {line:?}\n{outcome}");
        }
    }
    cluster.assert_nothing_left();
}
