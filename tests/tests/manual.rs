//! The manual stays true: its commands print what it shows, and its links lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use regex::Regex;
use secmpi_tests::{Run, Sandbox, repository};

/// What differs from one run or machine to the next.
const VARYING: [&str; 9] = [
    r"\b[0-9a-f]{8,64}\b",
    r"\d{4}-\d\d-\d\dT[\d:]+Z",
    r"AEGIS-128X[24]",
    r"[\d.]+ (bytes|KiB|MiB)(, on|, in| encrypted| on the private)",
    r"[\d.]+ (\w+ )?by the private network|\d+ packets",
    r"open \d+ files",
    r"versions +secmpi-agent.*",
    r"fabrics +node.*",
    r" /[^ /]+/[^ ]+",
];

/// The lines of an output in a form that can be compared. They are sorted, since ranks print in any order.
fn comparable(output: &str) -> Vec<String> {
    let varying = Regex::new(&VARYING.join("|")).unwrap();
    let lines = output.lines().filter(|line| !line.contains("swap is on"));
    let mut lines: Vec<_> = lines.map(|line| varying.replace_all(line, "*").into_owned()).collect();
    lines.sort();
    lines
}

/// Runs each command in the page's console blocks, in order and in one directory.
fn follow(page: &str) {
    let text = fs::read_to_string(repository(page)).unwrap();
    let sandbox = Sandbox::unprivileged();
    for example in ["examples/pi.c", "examples/secret.c"] {
        sandbox.write(example, fs::read(repository(example)).unwrap());
    }
    let step = Regex::new(r"(?m)^\$ (.*)\n((?:[^$`\n].*\n)*)").unwrap();
    assert!(step.is_match(&text), "{page} shows no command");
    for found in step.captures_iter(&text) {
        let (_, [command, shown]) = found.extract();
        let outcome =
            sandbox.command("bash").env("SHELL", "/bin/bash").args(["-c", &format!("exec 2>&1; {command}")]).run();
        assert_eq!(comparable(&outcome.stdout), comparable(shown), "{page}: {command}");
    }
}

#[test]
fn the_tutorial_prints_what_it_shows() {
    follow("docs/guides/tutorial.md");
}

#[test]
fn the_other_pages_that_need_one_machine_print_what_they_show() {
    follow("README.md");
    for guide in ["install", "clusters", "files", "troubleshooting"] {
        follow(&format!("docs/guides/{guide}.md"));
    }
    follow("docs/reference/sandbox.md");
}

/// The names by which links reach a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let headings = text.lines().filter(|line| line.starts_with('#')).map(|line| line.trim_start_matches('#').trim());
    let is_kept = |character: char| character.is_alphanumeric() || " -_".contains(character);
    headings
        .map(|heading| heading.to_lowercase().replace(|character| !is_kept(character), "").replace(' ', "-"))
        .collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let listing = Command::new("git").current_dir(repository("")).args(["ls-files", "*.md"]).run();
    let pages: Vec<PathBuf> = listing.succeeds().stdout.lines().map(repository).collect();
    let link = Regex::new(r"\]\(([^):#]*)#?([^):]*)\)").unwrap();
    let mut broken = Vec::new();
    for page in &pages {
        for found in link.captures_iter(&fs::read_to_string(page).unwrap()) {
            let (whole, [file, anchor]) = found.extract();
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !anchor.is_empty() && !anchors(&target).iter().any(|name| name == anchor) {
                broken.push(format!("{}: {whole}", page.display()));
            }
        }
    }
    assert!(!pages.is_empty());
    assert_eq!(broken, [""; 0]);
}
