//! A standing agent, started with the command line and the settings of our systemd unit.

use std::fs;

use secmpi_tests::{Job, Lab, PATIENCE, Run, Sandbox, eventually, is_root, repository, skip, which};

/// The third host is the owner's.
const LOGIN: usize = 2;

/// The shipped unit, for the installation under test.
fn unit(sandbox: &Sandbox) -> String {
    let unit = fs::read_to_string(repository("configs/systemd/secmpi-agent.service")).unwrap();
    unit.replace("=/usr/bin/", &format!("={}/", sandbox.installed("bin").display()))
}

fn start_agents(lab: &Lab) -> [Job; 2] {
    let sandbox = &lab.sandbox;
    let owner = lab.command(LOGIN, "secmpi").words("attest key").run().succeeds().stdout.trim().to_owned();
    let user = lab.command(LOGIN, "id").arg("-un").run().stdout.trim().to_owned();
    let example = fs::read_to_string(repository("configs/systemd/agent.toml")).unwrap();
    sandbox.write(
        "agent.toml",
        example.replace("= []", &format!("= ['{owner}']")).replace("\"secmpi\"", &format!("'{user}'")),
    );
    sandbox
        .write("site/cluster.toml", "version = 1\nnode = [{name = 'node0', slots = 1}, {name = 'node1', slots = 2}]");
    sandbox.write("site/policy.toml", fs::read(sandbox.path("unattested.toml")).unwrap());
    let unit = unit(sandbox).replace("/etc/secmpi/", "");
    let command = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
    [0, 1].map(|node| {
        // As under systemd: root, if the tests are, with next to no environment and no new privileges.
        let mut agent =
            lab.admin_command(node, "setpriv").words("--no-new-privs env -i PATH=/usr/bin").words(command).start();
        agent.await_line("listening");
        agent
    })
}

#[test]
fn agents_serve_their_owners_jobs_one_after_another_and_nobody_elses() {
    let lab = Lab::new(Sandbox::unprivileged().with_program("alltoall.c"), 3);
    let _agents = start_agents(&lab);
    let run = |home: &str, program: &str| {
        lab.command(LOGIN, "secmpi")
            .env("HOME", lab.sandbox.path(home))
            .words("run --cluster site")
            .words(program)
            .run()
    };
    run("../home", "./alltoall").succeeds().prints("alltoall ok: 3 ranks on 2 hosts");
    run(".", "touch ran").fails().says("owner");
    assert!(!lab.sandbox.path("ran").exists());
    let uid = if is_root() { Sandbox::ORDINARY_UID } else { rustix::process::getuid().as_raw() };
    run("../home", "id -u").succeeds().prints(&format!("{uid}\n").repeat(3));
}

#[test]
fn an_agent_whose_program_was_replaced_takes_no_job() {
    let lab = Lab::new(Sandbox::unprivileged(), 1);
    let run = |words: &str| lab.command(0, "env").words(words).run();
    let install = format!("install -D {} bin/secmpi-agent", lab.sandbox.installed("bin/secmpi-agent").display());
    run(&install).succeeds();
    let owner = run("secmpi attest key").succeeds().stdout.trim().to_owned();
    let serve = || lab.serve(0, 7420, &format!("bin/secmpi-agent serve --owner {owner}"));
    run(&format!("ln -s {} lib", lab.sandbox.installed("lib").display())).succeeds();
    let agent = serve();
    run(&install).succeeds();
    lab.sandbox.write("cluster.toml", "version = 1\nnode = [{ name = 'node0' }]");
    run("secmpi run --cluster . --policy unattested.toml touch ran").fails().says("restart secmpi-agent");
    assert!(!lab.sandbox.path("ran").exists());

    drop(agent);
    assert!(eventually(PATIENCE, || lab.admin(0, "ss -Hltn sport = :7420").stdout.is_empty()));
    let _restarted = serve();
    run("secmpi run --cluster . --policy unattested.toml touch ran").succeeds();
}

#[test]
fn systemd_accepts_the_unit() {
    if which("systemd-analyze").is_none() {
        return skip("systemd is not installed; `scripts/setup cluster` installs it");
    }
    let sandbox = Sandbox::new();
    let path = sandbox.write("secmpi-agent.service", unit(&sandbox));
    sandbox
        .command("systemd-analyze")
        .words("verify --man=no")
        .arg(path)
        .run()
        .succeeds()
        .lacks("secmpi-agent.service:");
}
