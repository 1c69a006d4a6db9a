//! Files that are endless, too large or have one huge line are refused, in little memory and in a few words.

use std::fs::File;

use secmpi_tests::{Outcome, Run, Sandbox};

/// Runs secmpi with 1 GiB of address space, and checks that it refuses briefly.
#[track_caller]
fn refusal(sandbox: &Sandbox, words: &str) -> Outcome {
    let outcome = sandbox.command("prlimit").words(&format!("--as={} secmpi {words}", 1 << 30)).run();
    assert!(outcome.stderr.len() < 2000, "`{words}` said {} bytes", outcome.stderr.len());
    outcome.exits(1);
    outcome
}

#[test]
fn an_endless_or_huge_file_is_refused_with_its_limit() {
    let sandbox = Sandbox::new();
    File::create(sandbox.path("huge")).unwrap().set_len(4 << 30).unwrap();
    for (command, limit) in [
        ("policy check", "4 MiB"),
        ("attest inspect --report", "64 MiB"),
        ("attest bundle --out bundle.pem --add", "64 MiB"),
        ("hosts --hostfile", "64 MiB"),
    ] {
        for file in ["/dev/zero", "huge"] {
            refusal(&sandbox, &format!("{command} {file}")).says(limit);
        }
    }
    for command in ["receipt verify", "attest verify --replay"] {
        refusal(&sandbox, &format!("{command} /dev/zero")).says("line 1 column 1");
        refusal(&sandbox, &format!("{command} huge")).says("1024 MiB");
    }
    sandbox.write("tables", format!("version = 1\na = [{}]", "{b.c.d=1},".repeat(400_000)));
    refusal(&sandbox, "policy check tables").says("250000");
    sandbox.secmpi("attest key").run().succeeds();
    let key = File::options().write(true).open(sandbox.home().join(".config/secmpi/owner.key")).unwrap();
    key.set_len(4 << 30).unwrap();
    refusal(&sandbox, "attest key").says("4 KiB");
}

#[test]
fn a_long_line_is_not_echoed_whole() {
    let sandbox = Sandbox::new();
    let long = "x".repeat(400_000);
    for (command, content, words) in [
        ("hosts --hostfile", format!("a {long}"), "a line holds one host"),
        ("policy check", format!("version = 1\n{long} = 1"), "unknown field"),
        ("policy check", format!("version = 1\ntpm.roots = ['{long}']"), "tpm.roots"),
        ("policy check", format!("version = 1\ndeny.chips = ['{}']", "ab".repeat(200_000)), "hex digits"),
        ("receipt verify", format!(r#"{{"{long}": 1, "{long}": 2}}"#), "twice"),
        ("receipt verify", format!(r#"{{"version": 1, "signature": "00", "owner": "{long}"}}"#), "is not valid"),
        ("attest verify --replay", format!(r#"{{"version": 1, "policy": "", "nodes": "{long}"}}"#), "is not a report"),
    ] {
        sandbox.write("long", content);
        refusal(&sandbox, &format!("{command} long")).says(words);
    }
}
