//! `secmpi doctor` passes sound nodes, and names the fix for each fault.

use secmpi_tests::{Lab, Mpi, Run, Sandbox};

fn lab() -> Lab {
    Lab::new(Sandbox::new(), 2)
}

#[test]
fn without_arguments_it_checks_this_machine() {
    let sandbox = Sandbox::unprivileged();
    let outcome = sandbox.secmpi("doctor").run();
    outcome.succeeds().prints("level is simulated").prints("Open MPI v").prints("UCX 1.").prints("ok   links");
    sandbox.assert_nothing_left();
}

#[test]
fn its_report_holds_findings_evidence_and_a_benchmark_but_no_key_and_can_be_replayed() {
    let sandbox = Sandbox::unprivileged();
    sandbox.secmpi("doctor --report absent/report.json").run().fails().says("there is no directory absent");
    sandbox.secmpi("doctor --report report.json").run().succeeds().prints("ok   benchmark").prints("Linux ");
    let text = std::fs::read_to_string(sandbox.path("report.json")).unwrap();
    let secret = std::fs::read_to_string(sandbox.home().join(".config/secmpi/owner.key")).unwrap();
    assert!(!text.contains(secret.split_whitespace().last().unwrap()));
    assert!(text.contains("Open MPI v") && text.contains("MB/s") && text.contains(r#""verdict": "ok""#), "{text}");

    let replay = |words: &str| sandbox.secmpi(&format!("attest verify --replay {words}")).run();
    replay("report.json").succeeds().prints("node1: accepted as simulated").prints("freshness, activation");
    replay("report.json --policy confidential").fails().prints("node0: refused").says("2 of 2 nodes");
    replay("report.json --at 2026-01-01").fails().says("cannot be used with");

    // A replay rests on the evidence, not on the verdict that the file states.
    let mut report: serde_json::Value = serde_json::from_str(&text).unwrap();
    report["nodes"][1]["evidence"]["case"]["evidence"]["tpm"]["pcrs"][4] = "04".repeat(32).into();
    sandbox.write("altered.json", report.to_string());
    replay("altered.json").fails().prints("node0: accepted").prints("node1: refused: the pcr check failed");
    sandbox.assert_nothing_left();
}

#[test]
fn it_checks_another_open_mpi() {
    let Some(mpi) = Mpi::version_5() else { return };
    Sandbox::new().secmpi("doctor --mpirun").arg(mpi.tool("mpirun")).run().succeeds().prints("Open MPI v5");
}

#[test]
fn with_snp_it_names_an_old_qemu_on_a_host_to_which_it_sends_its_helper() {
    let lab = lab();
    let old = "case $1 in --version) echo 'QEMU emulator version 7.2.0' ;; -object) echo '  sev-guest' ;; esac";
    lab.sandbox.script("old-qemu", old);
    let helpers = lab.sandbox.installed("libexec/secmpi");
    lab.admin(1, &format!("mount -n -t tmpfs none {}", helpers.display()));
    let doctor = |more: &str| lab.sandbox.secmpi(&format!("doctor --snp --qemu ./old-qemu {more}")).run();
    let cached = || lab.admin(1, "find ~/.cache -name secmpi-qemu -printf '%i\\n'").stdout;

    let outcome = doctor("--rsh ./rsh --host node0,node1,absent --report report.json");
    outcome.fails().prints("node1: QEMU emulator version 7.2.0 has no sev-snp-guest").prints("QEMU 9.1");
    outcome.prints("node0: QEMU emulator").prints("FAIL login").prints("/dev/sev");
    assert!(std::fs::read_to_string(lab.sandbox.path("report.json")).unwrap().contains("sev-snp-guest"));
    let sent = cached();
    assert_eq!(sent.lines().count(), 1);
    doctor("--rsh ./rsh --host node1").fails().prints("node1: QEMU emulator");
    assert_eq!(cached(), sent, "the helper was sent again");
    doctor("").fails().prints("FAIL qemu          QEMU emulator");

    let mut up = lab.sandbox.secmpi("vm up --host node1 --rsh ./rsh --qemu ./old-qemu --image image --cluster c");
    up.words("--accel auto").run().fails().says("there is no SEV-SNP on host node1").says("fix: ");
}

#[test]
fn a_missing_part() {
    let sandbox = Sandbox::new();
    sandbox.command("install").arg("-D").arg(sandbox.installed("bin/secmpi")).arg("bin/secmpi").run().succeeds();
    sandbox.command(sandbox.path("bin/secmpi")).arg("doctor").run().fails().prints("libuct_sectcp.so").prints("make");
}

#[test]
fn an_unreachable_host() {
    lab().secmpi("doctor", "node0,absent").run().fails().prints("FAIL nodes").prints("absent: ");
}

#[test]
fn too_little_evidence() {
    let lab = lab();
    lab.sandbox.secmpi("doctor --host node0,node1 --rsh ./rsh").run().fails().prints("confidential").prints("--policy");
}

#[test]
fn another_open_mpi_on_one_node() {
    let lab = lab();
    lab.sandbox.script("other", "[ \"$1\" = --version ] && echo 'mpirun (Open MPI) 3.0.0'");
    lab.admin(1, "for program in mpirun orted; do mount -n --bind other $(realpath /usr/bin/$program); done");
    lab.secmpi("doctor", "node0,node1").run().fails().prints("node1: mpirun (Open MPI) 3.0.0").prints("same versions");
    lab.admin(1, "for program in mpirun orted; do umount -n $(realpath /usr/bin/$program); done");
    lab.secmpi("doctor", "node0,node1").run().succeeds();
}

#[test]
fn a_low_limit() {
    let lab = lab();
    let doctor = |limits: &str| {
        lab.sandbox.script("limited", &format!("[ $1 = node0 ] || {{ {limits}; }}; exec ./rsh \"$@\""));
        lab.sandbox.secmpi("doctor --host node0,node1 --rsh ./limited --policy unattested.toml").run()
    };
    let low = doctor("ulimit -n 200; ulimit -l 4096");
    low.fails().prints("node1: a rank may open only 200 files").prints("raise `ulimit -Hn` to 1024");
    low.prints("node1: a rank may lock only 4 MiB").prints("raise `ulimit -l` to 8192");
    doctor("ulimit -n 1024; ulimit -l 8192").succeeds().prints("ok   limits");
}

#[test]
fn a_firewall() {
    let lab = lab();
    lab.admin(1, "nft 'table inet wall { chain in { type filter hook input priority 0; tcp dport 9000 reject; }; }'");
    lab.admin(0, "nft 'table inet wall { chain in { type filter hook input priority 0; tcp dport 9000 reject; }; }'");
    lab.secmpi("doctor", "node0,node1").words("--ports 9000").run().fails().prints("FAIL links").prints("--ports");
    lab.secmpi("doctor", "node0,node1").words("--ports 9001-9002").run().succeeds().prints("ok   links");
}
