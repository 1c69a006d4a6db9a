//! Files that are endless, too large or have one huge line are refused, in little memory and in a few words.

use std::fs::{self, File};

use secmpi_tests::{Outcome, Run, Sandbox, repository};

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
        ("run --host a --rsh false --app", "64 MiB"),
        ("vm up --platform hafnium --cluster c --kitten /dev/null --hafnium", "256 MiB"),
        ("vm up --platform hafnium --cluster c --hafnium /dev/null --kitten", "256 MiB"),
        ("vm up --platform hafnium --cluster c --hafnium /dev/null --kitten /dev/null --description", "4 MiB"),
    ] {
        for file in ["/dev/zero", "huge"] {
            refusal(&sandbox, &format!("{command} {file}")).says(limit);
        }
    }
    for command in ["receipt verify", "attest verify --replay"] {
        refusal(&sandbox, &format!("{command} /dev/zero")).says("line 1 column 1");
        refusal(&sandbox, &format!("{command} huge")).says("1 GiB");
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

#[test]
fn a_volumes_key_and_an_agents_settings_have_limits() {
    let sandbox = Sandbox::new();
    sandbox.write("spaces", " ".repeat(5 << 20));
    refusal(&sandbox, "volume key import store spaces").says("1 MiB");
    refusal(&sandbox, "volume key import store /dev/zero").says("line 1 column 1");
    // Endless spaces could still become JSON, so only the limit ends this.
    sandbox.command("sh").args(["-c", "yes ' ' | secmpi volume key import store -"]).run().exits(1).says("1 MiB");
    for file in ["/dev/zero", "spaces"] {
        let mut agent = sandbox.command("prlimit");
        agent.words(&format!("--as={} secmpi-agent serve --config {file}", 1 << 30)).run().exits(1).says("4 MiB");
    }
}

#[test]
fn the_settings_of_aws_and_of_ucx_have_limits() {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink("/dev/zero", sandbox.home().join("ucx.conf")).unwrap();
    sandbox.secmpi("run --local 1 true").run().fails().says("ucx.conf: the file is larger than the limit of 4 MiB");
    fs::create_dir(sandbox.home().join(".aws")).unwrap();
    std::os::unix::fs::symlink("/dev/zero", sandbox.home().join(".aws/config")).unwrap();
    let mut list = sandbox.secmpi("volume ls s3://bucket");
    list.env("AWS_ENDPOINT_URL", "http://127.0.0.1:9").env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_CONFIG_FILE");
    list.run().exits(1).says("config: the file is larger than the limit of 4 MiB");
}

/// A node reads the file only to name its programs in the receipt. The launcher here does not read it at all.
#[test]
fn a_node_passes_over_a_file_of_command_lines_that_is_too_large() {
    let sandbox = Sandbox::new();
    sandbox.script("listed", "true");
    let launcher = sandbox.script("launcher", "exec mpirun -np 1 true");
    let is_in_receipt = || {
        let mut run = sandbox.secmpi("run --local 1 --receipt receipt.json --mpirun");
        run.arg(&launcher).words("--app lines").run().succeeds();
        fs::read_to_string(sandbox.path("receipt.json")).unwrap().contains("./listed")
    };
    let lines = sandbox.write("lines", "-np 1 ./listed\n");
    assert!(is_in_receipt());
    File::options().write(true).open(lines).unwrap().set_len((64 << 20) + 1).unwrap();
    assert!(!is_in_receipt());
}

#[test]
fn vm_down_leaves_a_policy_that_is_too_large_to_compare() {
    let sandbox = Sandbox::new();
    sandbox.command("cp").arg("-rT").arg(repository("tests/released/0.2.0/vm-cluster")).arg("c").run().succeeds();
    for policy in ["c/policy.toml", "c/guests/policy.toml"] {
        File::create(sandbox.path(policy)).unwrap().set_len((4 << 20) + 1).unwrap();
    }
    sandbox.secmpi("vm down --cluster c").run().succeeds();
    assert!(sandbox.path("c/policy.toml").exists() && !sandbox.path("c/guests").exists());
}
