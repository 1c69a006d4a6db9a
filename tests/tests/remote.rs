//! Agents that an ordinary user starts over real ssh.

use secmpi_tests::{Job, Lab, Run, Sandbox, is_root, skip, which};

/// The third host is the owner's.
const LOGIN: usize = 2;

fn ssh_lab() -> Option<(Lab, [Job; 2])> {
    let Some(sshd) = which("sshd") else {
        skip("sshd is not installed; `scripts/setup cluster` installs it");
        return None;
    };
    let lab = Lab::new(Sandbox::unprivileged().with_program("alltoall.c").with_program("stream.c"), 3);
    let sandbox = &lab.sandbox;
    let (work, home) = (sandbox.path("").display().to_string(), sandbox.home().display().to_string());
    let uid = if is_root() { Sandbox::ORDINARY_UID } else { rustix::process::getuid().as_raw() };
    sandbox.write("passwd", format!("ada:x:{uid}:{uid}::{home}:/bin/bash\n"));
    // Login scripts that print are common, and must not be taken for the agent.
    sandbox.write("../home/.bashrc", "echo Welcome to the cluster\n");
    (0..3).for_each(|node| drop(lab.admin(node, "mount -n --bind passwd /etc/passwd")));
    for key in ["host-key", "user-key"] {
        lab.command(LOGIN, "ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", key]).run().succeeds();
    }
    let server = format!("Port 2222\nHostKey {work}host-key\nAuthorizedKeysFile {work}user-key.pub\nStrictModes no\n");
    sandbox.write("sshd_config", server + &format!("PidFile none\nSetEnv TMPDIR={work}../tmp\n"));
    let host_key = std::fs::read_to_string(sandbox.path("host-key.pub")).unwrap();
    sandbox.write("known_hosts", format!("* {host_key}"));
    sandbox.write("ssh_config", "Port 2222\nIdentityFile user-key\nUserKnownHostsFile known_hosts\nBatchMode yes\n");
    let servers = [0, 1].map(|node| lab.serve(node, 2222, &format!("{} -D -f {work}sshd_config", sshd.display())));
    Some((lab, servers))
}

fn secmpi_run(lab: &Lab, words: &str) -> Job {
    let mut secmpi = lab.command(LOGIN, "secmpi");
    secmpi.args(["run", "--rsh", "ssh -F ssh_config"]).words(words).start()
}

#[test]
fn a_hostfile_names_users_and_slots() {
    let Some((lab, servers)) = ssh_lab() else { return };
    lab.sandbox.write("hosts", "\u{feff}# ours\r\nada@node0 slots = 1\r\nnode1:1\r\nnode1\r\n");
    let outcome = secmpi_run(&lab, "--hostfile hosts --policy unattested.toml ./alltoall").finish();
    outcome.succeeds().prints("alltoall ok: 3 ranks on 2 hosts").says("unattested");
    drop(servers);
    lab.assert_nothing_left();
}

#[test]
fn the_default_policy_refuses_hosts_without_evidence() {
    let Some((lab, _servers)) = ssh_lab() else { return };
    secmpi_run(&lab, "--host node0,node1 touch ran").finish().fails().says("confidential");
    assert!(!lab.sandbox.path("ran").exists());
}

#[test]
fn a_refused_login_shows_the_reason() {
    let Some((lab, _servers)) = ssh_lab() else { return };
    let outcome = secmpi_run(&lab, "--host node0,nobody-else@node1 --policy unattested.toml true").finish();
    outcome.fails().says("node1").says("Permission denied");
}

#[test]
fn a_host_that_is_cut_off_from_the_owner_too_ends_its_part() {
    let Some((lab, _servers)) = ssh_lab() else { return };
    let mut job =
        secmpi_run(&lab, "--host node0:1,node1:1 --policy unattested.toml --patience 10 --keep 0 ./stream 1000 stop");
    job.await_line("rank 1 streams");
    lab.cut_link(1);
    job.finish_within(std::time::Duration::from_secs(30)).fails().says("node1");
    let is_idle = |node| lab.admin(node, "pgrep -l -x 'stream|orted|mpirun' || true").stdout.is_empty();
    assert!(secmpi_tests::eventually(std::time::Duration::from_secs(30), || is_idle(0) && is_idle(1)));
}
