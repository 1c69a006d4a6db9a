//! Agents that an ordinary user starts over real ssh.

use secmpi_tests::{Job, Lab, Run, Sandbox};

/// The third host is the owner's.
const LOGIN: usize = 2;

fn ssh_lab() -> Option<(Lab, [Job; 2])> {
    let lab = Lab::new(Sandbox::unprivileged().with_program("alltoall.c").with_program("stream.c"), 3);
    lab.serve_ssh().map(|servers| (lab, servers))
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

#[test]
fn a_host_without_secmpi_gets_it_past_a_login_script_that_asks_a_question() {
    let Some((lab, _servers)) = ssh_lab() else { return };
    lab.sandbox.write("../home/.bashrc", "printf 'Project? '; read project\n");
    lab.admin(1, &format!("mount -n -t tmpfs none {}", lab.sandbox.installed("bin").display()));
    let outcome = secmpi_run(&lab, "--host node0,node1 --policy unattested ./alltoall").finish();
    outcome.succeeds().prints("alltoall ok: 2 ranks on 2 hosts").lacks("slow path");
}

#[test]
fn a_login_script_may_read_all_of_its_input() {
    let Some((lab, _servers)) = ssh_lab() else { return };
    lab.sandbox.write("../home/.bashrc", "cat >/dev/null\n");
    let outcome = secmpi_run(&lab, "--host node0,node1 --policy unattested ./alltoall").finish();
    outcome.succeeds().prints("alltoall ok: 2 ranks on 2 hosts");
}

/// The first attempt must leave no empty agent in the cache, which would hide the message.
#[test]
fn a_host_whose_login_script_reads_all_of_its_input_gets_secmpi_installed() {
    let Some((lab, _servers)) = ssh_lab() else { return };
    lab.sandbox.write("../home/.bashrc", "cat >/dev/null\n");
    let bin = lab.sandbox.installed("bin");
    let run = || secmpi_run(&lab, "--host node1:1 --policy unattested hostname").finish();
    lab.admin(1, &format!("mount -n -t tmpfs none {}", bin.display()));
    run().fails().says("install secmpi there");
    lab.admin(1, &format!("umount -n {}", bin.display()));
    run().succeeds().prints("node1");
}
