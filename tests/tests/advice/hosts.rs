//! Advice about the ways to name hosts.

use std::fs;

use secmpi_tests::{Lab, Run, Sandbox, advice};

#[test]
fn a_hostfile_is_rewritten_as_each_message_says() {
    let sandbox = Sandbox::new();
    let list = |text: &str| {
        sandbox.write("hosts", text);
        sandbox.secmpi("hosts --hostfile hosts").run()
    };
    list(advice(list("").fails(), "node1 slots=", &['`'])).succeeds().prints("node1");
    let setting = advice(list("node1 4").fails(), "slots=", &[',']).to_owned();
    list(&format!("node1 {setting}")).succeeds().prints("4");
    for (flawed, fix, mended) in [
        ("node[1-2]", "name each by itself", "node1\nnode2"),
        ("node1 slots=2 slots=3", "keep one", "node1 slots=3"),
        ("node1 slots=2\nnode1 slots=3", "give its total on one line", "node1 slots=5"),
    ] {
        list(flawed).fails().says(fix);
        list(mended).succeeds().prints("node1");
    }
}

#[test]
fn hosts_are_named_where_slurms_variables_are_absent_or_garbled() {
    let sandbox = Sandbox::new();
    sandbox.secmpi("hosts").run().fails().says("give --host");
    sandbox.secmpi("hosts --host node1").run().succeeds().prints("node1");
    let garbled = [("SLURM_JOB_ID", "1"), ("SLURM_JOB_NODELIST", "node[1-"), ("SLURM_TASKS_PER_NODE", "1")];
    sandbox.secmpi("hosts").envs(garbled).run().fails().says("name the hosts with --host");
    sandbox.secmpi("hosts --host node1").envs(garbled).run().succeeds().prints("node1");
}

#[test]
fn a_port_is_given_to_ssh_and_not_in_the_hostfile() {
    let lab = Lab::new(Sandbox::unprivileged(), 3);
    let Some(_servers) = lab.serve_ssh() else { return };
    let config = fs::read_to_string(lab.sandbox.path("ssh_config")).unwrap();
    lab.sandbox.write("ssh_config", config.replace("Port 2222\n", ""));
    let run = |hosts: &str, ssh: &str| {
        lab.sandbox.write("hosts", hosts);
        let mut secmpi = lab.command(2, "secmpi");
        secmpi.words("run --hostfile hosts --policy unattested --rsh").arg(format!("{ssh} -F ssh_config"));
        secmpi.arg("hostname").run()
    };
    let ssh = advice(run("node0 port=2222", "ssh").fails(), "ssh -p", &['\'']).replace("PORT", "2222");
    run("node0", &ssh).succeeds().prints("node0");
}

#[test]
fn a_line_for_mpirun_is_mended_as_each_message_says() {
    let lab = Lab::new(Sandbox::new(), 1);
    let run = |words: &str| lab.sandbox.secmpi(&format!("run --rsh ./rsh --policy unattested {words} hostname")).run();
    lab.sandbox.write("ranks", "node0");
    let form = advice(run("--rankfile ranks").fails(), "rank N=", &['`']).to_owned();
    lab.sandbox.write("ranks", form.replace('N', "0").replace("HOST", "node0").replace("CORES", "0"));
    run("--rankfile ranks").succeeds().prints("node0");

    run("--nolocal --host localhost").fails().says("name a host other than this machine");
    run("--nolocal --host localhost,node0").succeeds().prints("node0");

    run("--oversubscrib --host node0").fails().says("correct it, or name the nodes before it");
    run("--oversubscribe --host node0").succeeds().prints("node0");
}

#[test]
fn a_capture_is_made_of_local_nodes() {
    let lab = Lab::new(Sandbox::new(), 1);
    lab.secmpi("run", "node0").words("--capture link.pcap true").run().fails().says("--local");
    lab.sandbox.secmpi("run --local 2 --capture link.pcap true").run().succeeds();
    assert!(lab.sandbox.path("link.pcap").exists());
}
