//! Advice about standing agents, and about the agents that a login starts.

use secmpi_tests::{Lab, Run, Sandbox, advice, advised_command, is_root};

#[test]
fn a_standing_agent_gets_an_owner_and_a_user_and_is_freed_of_a_job() {
    let lab = Lab::new(Sandbox::new(), 1);
    let inside = |words: &str| lab.command(0, "env").words(words).run();
    let owner = inside("secmpi attest key").succeeds().stdout.clone();
    let mut serve = "secmpi-agent serve".to_owned();
    serve += &advice(inside(&serve).fails(), " --owner KEY", &[',']).replace("KEY", &owner);
    if is_root() {
        serve += &advice(inside(&serve).fails(), " --user NAME", &[',']).replace("NAME", "root");
    }
    let _agent = lab.serve(0, 7420, &serve);

    lab.sandbox.write("cluster.toml", "version = 1\nnode = [{ name = 'node0', slots = 1 }]");
    let run = |words: &str| inside(&format!("secmpi run --cluster . --policy unattested {words}"));
    run("--detach sleep 600").succeeds();
    inside(&format!("secmpi {}", advised_command(run("true").fails(), "stop"))).succeeds();
    run("true").succeeds();
}

#[test]
fn a_node_that_cannot_be_sent_the_agent_gets_it_installed() {
    let lab = Lab::new(Sandbox::new(), 1);
    let sandbox = &lab.sandbox;
    let (tree, bin) = (sandbox.installed(""), sandbox.installed("bin"));
    let run = |rsh: &str| sandbox.secmpi(&format!("run --host node0:1 --policy unattested --rsh {rsh} true")).run();
    let hide_usual_place = format!("mount -n -t tmpfs none {}", bin.display());
    lab.admin(0, &format!("mkdir elsewhere; mount -n --bind {} elsewhere; {hide_usual_place}", tree.display()));

    // Neither the cache nor the temporary directory can hold a program.
    lab.admin(0, "for place in ../home ../tmp; do mount -n -t tmpfs -o noexec none $place; done");
    run("./rsh").fails().says("install secmpi here, and name it with --agent");
    run(&format!("./rsh --agent {}", sandbox.path("elsewhere/bin/secmpi-agent").display())).succeeds();
}

#[test]
fn an_agent_whose_ports_are_taken_gets_more() {
    let lab = Lab::new(Sandbox::new(), 2);
    let _others = [7420, 9000].map(|port| lab.serve(0, port, &format!("socat TCP6-LISTEN:{port},fork EXEC:true")));
    let run = |ports: &str| lab.secmpi("run", "node0:1,node1:1").args(["--ports", ports, "true"]).run();
    run("9000").fails().says("widen --ports");
    run("9000-9002").succeeds();
}
