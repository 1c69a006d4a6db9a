//! Hosts on which nothing is installed.

use std::fs;

use secmpi_tests::{Lab, Outcome, Run, Sandbox};

/// The second host does not see the installation. The user is an ordinary one.
fn lab() -> Lab {
    let lab = Lab::new(Sandbox::unprivileged().with_program("ring.c"), 2);
    lab.admin(1, &format!("mount -n -t tmpfs none {}", lab.sandbox.installed("bin").display()));
    let user = if secmpi_tests::is_root() { "setpriv --reuid 65534 --regid 65534 --clear-groups" } else { "" };
    let login = format!(r#"printf %s "$2" >line-$1; chmod 644 line-$1; exec ./rsh $1 {user} sh line-$1"#);
    lab.sandbox.script("login", &login);
    lab
}

fn run(lab: &Lab, words: &str) -> Outcome {
    let mut secmpi = lab.sandbox.adopt(std::process::Command::new(lab.sandbox.installed("bin/secmpi")));
    secmpi.env("SECMPI_HOME", lab.sandbox.path("owner"));
    secmpi.words(&format!("run --host node0,node1 --rsh ./login --policy unattested {words}")).run()
}

fn cached(lab: &Lab, below: &str) -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir(lab.sandbox.path(below)).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn the_agent_is_sent_once_and_again_if_its_copy_is_damaged() {
    let lab = lab();
    let outcome = run(&lab, "./ring");
    outcome.succeeds().prints("ring ok: 2 ranks on 2 hosts").check(outcome.bytes_by_sectcp() >= 8 << 20, "sectcp");
    let [kept] = &cached(&lab, "../home/.cache/secmpi")[..] else { panic!("not one copy") };
    let library = kept.join("lib/secmpi/libuct_sectcp.so");
    let written = || fs::metadata(&library).unwrap().modified().unwrap();
    let first = written();
    let job = run(&lab, "--detach hostname").succeeds().stdout.clone();
    let mut attach = lab.sandbox.adopt(std::process::Command::new(lab.sandbox.installed("bin/secmpi")));
    attach
        .env("SECMPI_HOME", lab.sandbox.path("owner"))
        .words(&format!("attach {job}"))
        .run()
        .succeeds()
        .prints("node1");
    assert!(written() == first && cached(&lab, "../home/.cache/secmpi").len() == 1);

    fs::write(&library, "damaged").unwrap();
    run(&lab, "./ring").succeeds().lacks("slow path");
    assert_eq!(cached(&lab, "../home/.cache/secmpi").len(), 2);
}

#[test]
fn another_version_and_a_cache_that_cannot_be_used_are_passed_over() {
    let lab = lab();
    let other = lab.sandbox.script("other", "echo secmpi-agent 0.0.1; exit 2");
    let agent = lab.sandbox.installed("bin/secmpi-agent");
    lab.admin(1, &format!("cp {} {}; mount -n -t tmpfs -o noexec none ../home", other.display(), agent.display()));
    run(&lab, "hostname").succeeds().prints("node1");
    let [cache] = &cached(&lab, "../tmp")[..] else { panic!("not one cache") };

    // A link, or a directory of another user's, may hold anything.
    fs::rename(cache, lab.sandbox.path("elsewhere")).unwrap();
    if secmpi_tests::is_root() {
        std::os::unix::fs::symlink(lab.sandbox.path("elsewhere"), cache).unwrap();
        run(&lab, "hostname").fails().says("node1: this node cannot keep or run the agent").says("--agent");
    }
}

#[test]
fn libtss2_is_needed_only_for_a_tpm() {
    let lab = Lab::new(Sandbox::new(), 1);
    lab.admin(0, "for library in /usr/lib/*/libtss2-esys.so.0.*; do mount -n --bind /dev/null $library; done");
    lab.secmpi("run", "node0").env("SECMPI_TPM", "device:/dev/null").arg("hostname").run().succeeds().prints("node0");
    let mut measured = lab.sandbox.secmpi("run --host node0 --rsh ./rsh --policy simulated hostname");
    measured.env("SECMPI_TPM", "device:/dev/null").run().fails().says("its TPM needs libtss2");
}

#[test]
fn a_shipped_policy_is_named_unless_a_file_has_that_name() {
    let lab = Lab::new(Sandbox::new(), 1);
    let run = |policy| lab.sandbox.secmpi(&format!("run --host node0 --rsh ./rsh --policy {policy} true")).run();
    run("unattested").succeeds().says("level unattested");
    run("confidential").fails().says("confidential");
    fs::copy(lab.sandbox.path("unattested.toml"), lab.sandbox.path("confidential")).unwrap();
    run("confidential").fails().says("write ./confidential");
    run("./confidential").succeeds();
}

#[test]
fn only_so_many_logins_are_under_way_at_once() {
    let lab = Lab::new(Sandbox::new(), 5);
    let gateway =
        r#"mkdir busy.1 || mkdir busy.2 || exit 255; sleep 0.2; rmdir busy.2 || rmdir busy.1; exec ./rsh "$@""#;
    lab.sandbox.script("gateway", &format!("exec 2>/dev/null; {gateway}"));
    let hosts = "--host node0,node1,node2,node3,node4 --rsh ./gateway --policy unattested";
    lab.sandbox.secmpi(&format!("run {hosts} --logins 2 hostname")).run().succeeds().prints("node4");
}
