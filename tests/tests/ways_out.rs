//! A job reaches only the services and network file systems that its owner names.

use secmpi_tests::{Job, Lab, Outcome, Run, Sandbox, advice};
use serde_json::{Value, json};

/// On node2, which is not of the job.
const SERVICE: &str = "10.77.0.3:8000";
const FETCH: &str = r#"exec python3 -c "import sys, urllib.request as r; print(r.urlopen('http://' + sys.argv[1] + '/licence').read())" $1"#;

fn lab_with_service() -> (Lab, Job) {
    let lab = Lab::new(Sandbox::new(), 3);
    lab.sandbox.write("licence", "granted");
    lab.sandbox.script("fetch", FETCH);
    let server = lab.serve(2, 8000, "python3 -m http.server 8000");
    (lab, server)
}

fn receipt(sandbox: &Sandbox) -> Value {
    serde_json::from_slice(&std::fs::read(sandbox.path("receipt.json")).unwrap()).unwrap()
}

#[test]
fn allow_opens_one_service_by_name_or_address() {
    let (lab, _server) = lab_with_service();
    for service in [SERVICE, "node2:8000"] {
        let mut secmpi = lab.secmpi("run", "node0:1,node1:1");
        let outcome = secmpi.words(&format!("--allow {service} --receipt receipt.json ./fetch {service}")).run();
        outcome.succeeds().prints("b'granted'\nb'granted'\n");
        assert_eq!(receipt(&lab.sandbox)["allowed"], json!([service]));
    }
    let other_port = lab.secmpi("run", "node0:1").words(&format!("--allow 10.77.0.3:8001 ./fetch {SERVICE}")).run();
    other_port.fails().lacks("granted").says(&format!("--allow {SERVICE}"));
}

#[test]
fn a_failed_job_names_what_it_could_not_reach() {
    let (lab, _server) = lab_with_service();
    let fetch = |service| lab.secmpi("run", "node0:1,node1:1").args(["./fetch", service]).run();
    fetch(SERVICE)
        .fails()
        .lacks("granted")
        .says(&format!("tried to reach {SERVICE}"))
        .says(&format!("--allow {SERVICE}"));
    fetch("node2:8000").fails().lacks("granted").says("--allow node2:");
}

#[test]
fn allow_refuses_a_node_of_the_job() {
    let lab = Lab::new(Sandbox::new(), 2);
    for service in ["node1:8000", "10.77.0.2:8000", "198.18.0.1:8000"] {
        let outcome = lab.secmpi("run", "node0:1,node1:1").words(&format!("--allow {service} touch ran")).run();
        outcome.fails().says("names a node of the job");
    }
    assert!(!lab.sandbox.path("ran").exists());
    lab.assert_nothing_left();
}

/// Runs `line` as an ordinary user who has `server/` mounted at `far/` with sshfs.
fn with_sshfs(sandbox: &Sandbox, line: &str) -> Outcome {
    sandbox.script("sftp", "exec /usr/lib/openssh/sftp-server");
    let script = r#"mkdir -p server/results far; echo input >server/data
        sshfs -o "allow_other,ssh_command=$PWD/sftp" "server:$PWD/server" far; trap 'umount -n far' EXIT
        unshare --map-user 65534 --map-group 65534 sh -c "$0""#;
    sandbox.command("unshare").args(["-rm", "bash", "-ec", script, line]).run()
}

#[test]
fn a_network_file_system_is_read_only_unless_shared() {
    let sandbox = Sandbox::unprivileged();
    let run = |words: &str| with_sshfs(&sandbox, &format!("secmpi run --local 2 {words}"));
    run("cat far/data").succeeds().prints("input\ninput\n");
    run("touch far/results/out").fails().says("Read-only file system");
    assert!(!sandbox.path("server/results/out").exists());
    run("--share far/results touch far/beside").fails().says("Read-only file system");
    run("--share far/results --receipt receipt.json touch far/results/out").succeeds();
    assert!(sandbox.path("server/results/out").exists());
    assert_eq!(receipt(&sandbox)["shared"], json!([sandbox.path("far/results")]));
    run("--share absent true").fails().says("absent");
}

#[test]
fn a_working_directory_on_one_is_refused_unless_shared() {
    let sandbox = Sandbox::unprivileged();
    let run = |words: &str| with_sshfs(&sandbox, &format!("cd far; secmpi run --local 1 {words} cp data out"));
    run("").fails().says("fuse.sshfs").says("--share");
    run("--stage-in data").fails().says("the results would go to").says("fuse.sshfs").says("--share");
    assert!(!sandbox.path("server/out").exists());
    with_sshfs(&sandbox, "cd far; secmpi doctor").succeeds().prints("is on a network file system").prints("ok   links");
    for choice in ["--share .", "--share . --stage-in data --stage-out out"] {
        run(choice).succeeds();
        std::fs::remove_file(sandbox.path("server/out")).unwrap();
    }
}

#[test]
fn results_are_not_fetched_to_one_that_the_job_does_not_share() {
    let sandbox = Sandbox::unprivileged();
    let line = "job=$(secmpi run --local 1 --detach --stage-out out touch out </dev/null)
        secmpi attach $job --results far/results && exit 1
        mkdir near
        secmpi attach $job --results near";
    with_sshfs(&sandbox, line).succeeds().says("name a local directory with --results");
    assert!(sandbox.path("near/out").exists() && !sandbox.path("server/results/out").exists());
}

#[test]
fn no_result_goes_to_one_that_is_mounted_below_the_working_directory() {
    let sandbox = Sandbox::unprivileged();
    let line = "touch input; job='mkdir -p far/results; echo secret >far/results/out'
        secmpi shell --local 1 --stage-in input -c \"$job\" && exit 1
        test -z \"$(ls -A server/results)\"
        mkdir near; secmpi attach --results near
        secmpi shell --local 1 --stage-in input --share far/results -c \"$job\"";
    with_sshfs(&sandbox, line).succeeds().says("far/results, on a network file system").says("--results");
    assert!(sandbox.path("near/far/results/out").exists() && sandbox.path("server/results/out").exists());
}

/// The option with which a message ends.
#[track_caller]
fn advised_share(refusal: &Outcome) -> &str {
    advice(refusal.fails(), "accept that with --share", &['\n']).strip_prefix("accept that with ").unwrap()
}

#[test]
fn the_advised_share_serves_results_in_a_directory_of_a_mount_below_the_working_directory() {
    let sandbox = Sandbox::unprivileged();
    let run = |options: &str, directories: &str| {
        let job = format!("mkdir -p {directories}; touch far/results/out");
        with_sshfs(&sandbox, &format!("secmpi shell --local 1 {options} -c '{job}'"))
    };
    for pattern in ["far/results", "far/results/out"] {
        let stage_out = format!("--stage-out {pattern}");
        let refusal = run(&stage_out, "far/results");
        run(&format!("{stage_out} {}", advised_share(&refusal)), "far/results").succeeds();
        std::fs::remove_file(sandbox.path("server/results/out")).unwrap();
    }
    // A new directory beside the share is a result too.
    let beside = run("--stage-in sftp --share far/results", "far/results far/beside");
    beside.fails().says("far, on a network file system");
    assert!(!sandbox.path("server/beside").exists());
}

#[test]
fn the_advised_share_serves_a_working_directory_on_one_that_the_node_lacks() {
    let sandbox = Sandbox::unprivileged();
    let on_node = format!("ip link set lo up; mount -n -t tmpfs none {}; eval \"$0\"", sandbox.path("far").display());
    let rsh = sandbox.script("rsh", &format!(r#"cd; shift; exec unshare -rmn sh -ec '{on_node}' "$*""#));
    let run = |options: &str| {
        let node = format!("--host localhost:1 --rsh {} --policy unattested", rsh.display());
        with_sshfs(&sandbox, &format!("cd far/results; secmpi run {node} {options} touch out"))
    };
    let refusal = run("");
    run(advised_share(refusal.says("cannot enter"))).succeeds();
    assert!(sandbox.path("server/results/out").exists());
}
