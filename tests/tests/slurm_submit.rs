//! `secmpi run --slurm`: jobs that an ordinary user submits from its own machine, by real ssh to a real Slurm.

use std::path::Path;

use secmpi_tests::{Mpi, Outcome, PATIENCE, Run, SlurmCluster, assert_secret, eventually};

fn read(cluster: &SlurmCluster, file: &str) -> String {
    std::fs::read_to_string(cluster.lab.sandbox.path(file)).unwrap_or_else(|error| panic!("{file}: {error}"))
}

/// A line of shell that waits until [`let_go`]. Jobs can read the cluster's home.
const AWAIT_GO: &str = "until test -e ~/go; do sleep 0.1; done";

fn let_go(cluster: &SlurmCluster) {
    std::fs::write(cluster.home().join("go"), "").unwrap();
}

#[track_caller]
fn await_status(cluster: &SlurmCluster, text: &str) {
    eventually(PATIENCE, || cluster.secmpi("status").run().stdout.contains(text));
    cluster.secmpi("status").run().succeeds().prints(text);
}

#[track_caller]
fn await_output(cluster: &SlurmCluster, lines: &[&str]) {
    let has_all = |logs: Outcome| lines.iter().all(|line| logs.stdout.contains(line));
    assert!(eventually(PATIENCE, || has_all(cluster.secmpi("logs").run())), "{}", cluster.secmpi("status").run());
}

/// Kills the processes of this name in one of the lab's hosts.
fn kill_all(cluster: &SlurmCluster, host: usize, wanted: &str) {
    let named = cluster.lab.processes(host).into_iter().filter(|(_, name)| name == wanted);
    cluster.lab.signal(host, "KILL", named.map(|(id, _)| id));
}

/// The ID that `--detach` has printed.
fn id_of(outcome: &Outcome) -> String {
    outcome.succeeds().stdout.trim().into()
}

#[test]
fn a_job_runs_on_one_login_and_nothing_of_it_is_in_clear_on_the_cluster() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    let sandbox = &cluster.lab.sandbox;
    sandbox.add_program(&Mpi::system(), "alltoall.c");
    let words = "--stage-in alltoall ./alltoall";
    let outcome = cluster.submit("-N 2 --ntasks-per-node 2 -t 5", words).run();
    outcome.succeeds().prints("alltoall ok: 4 ranks on 2 hosts").says("submitted Slurm job 1 on login");
    assert_eq!(cluster.logins(), 1);
    cluster.assert_nothing_left();
    assert_eq!(cluster.admin("squeue --noheader --states=all --format=%T"), "COMPLETED\n");

    let body =
        "# MARKER-program.\nsaid=\"$1 $SETTING $(cat input) MARKER-output.\"\necho $said >MARKER-name.$(hostname)";
    sandbox.script("app", &format!("{body}\necho $said on $(hostname)\n{AWAIT_GO}\nexit 3"));
    sandbox.write("input", "MARKER-input.");
    let words = "--detach --receipt receipt.json --stage-in app --stage-in input";
    let mut submit = cluster.submit("-N 2 --comment CONTROL-sbatch", words);
    let id = id_of(submit.words("./app MARKER-argument.").env("SETTING", "MARKER-variable.").run().says("must be on"));
    await_output(&cluster, &["on node0", "on node1"]);
    let secrets = ["MARKER-".to_owned(), cluster.owner_key_text()];
    assert_eq!(cluster.files_with(&secrets), "");
    assert!(eventually(PATIENCE, || cluster.files_with(&["CONTROL-sbatch".into()]).contains("/run/state")));

    // The job ends, and gives its nodes back, while its owner's machine is off.
    cluster.lab.cut_link(SlurmCluster::OWN_MACHINE);
    let_go(&cluster);
    cluster.await_empty_queue();
    assert_eq!(cluster.files_with(&secrets), "");
    cluster.lab.mend_link(SlurmCluster::OWN_MACHINE);

    let said = "MARKER-argument. MARKER-variable. MARKER-input. MARKER-output.";
    cluster.secmpi("status").run().succeeds().prints(&id).prints("2 nodes  unattested  ended with status 3");
    cluster.secmpi("logs").run().succeeds().prints(&format!("{said} on node1"));
    let logins = cluster.logins();
    cluster.secmpi("attach").run().exits(3).prints(&format!("{said} on node0")).says("ended with status 3");
    assert_eq!(cluster.logins(), logins + 1);
    for node in ["node0", "node1"] {
        assert_eq!(read(&cluster, &format!("MARKER-name.{node}")), format!("{said}\n"));
    }
    cluster.secmpi("receipt verify receipt.json").run().succeeds();
    assert!(read(&cluster, "receipt.json").contains("\"exit_status\": 3"));
    cluster.assert_nothing_left();

    let capture = cluster.lab.into_capture();
    assert_secret(&capture, 1 << 20);
    let capture = String::from_utf8_lossy(&capture);
    assert!(capture.contains("CONTROL-sbatch") || capture.contains("secmpi-agent"));
    assert!(!capture.contains(&secrets[1]));
}

#[test]
fn a_job_that_never_starts_says_why_and_leaves_no_allocation() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    cluster.secmpi("run --slurm login hostname").run().fails().says("cannot reach: give a --policy");
    cluster.secmpi("run --slurm nobody@login --policy unattested hostname").run().fails().says("Permission denied");
    cluster.submit("-p nowhere", "hostname").run().fails().says("sbatch: error: invalid partition specified: nowhere");
    cluster.submit("-N 1 ; touch touched", "hostname").run().fails().says("sbatch: error");
    cluster.submit("-N 1", "--storage /usr/none hostname").run().fails().says("name another directory with --storage");
    cluster.assert_nothing_left();

    let mut waiting = cluster.submit("--begin 2099-01-01 -J '$(touch touched) `id`'", "hostname").start();
    waiting.await_line("Slurm job 1 is pending (BeginTime), and expected to start at 2099-01-01T00:00:00");
    assert_eq!(cluster.admin("squeue --noheader --format=%j"), "$(touch touched) `id`\n");
    assert!(!cluster.home().join("touched").exists());
    cluster.secmpi("status").run().succeeds().prints("on login  Slurm job 1 is pending (BeginTime)");
    waiting.interrupt();
    waiting.finish().exits(130);
    cluster.assert_nothing_left();

    let id = id_of(&cluster.submit("--hold", "--detach hostname").run());
    cluster.secmpi("logs").run().fails().says("has not started");
    cluster.secmpi("stop").arg(&id).run().succeeds().says("is cancelled");
    cluster.assert_nothing_left();

    // What fails in the background is told to whoever asks next.
    id_of(&cluster.secmpi("run --slurm login --policy simulated --detach hostname").run());
    await_status(&cluster, "failed: node0: ");
    cluster.await_empty_queue();
    cluster.secmpi("attach").run().exits(1).says("node0: ").says("has failed before its program started");
    cluster.assert_nothing_left();
}

#[test]
fn a_job_may_depend_on_the_status_of_a_plain_job_but_only_on_the_end_of_a_secret_one() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    let failing = id_of(&cluster.submit("--hold", "--detach false").run());
    let refused = cluster.submit("--dependency=afterok:1", "echo wrong").run();
    refused.fails().says("cannot depend on the status of Slurm job 1").says("use afterany:1");

    cluster.admin("sbatch --hold --output=/dev/null --wrap=true");
    let mut dependent = cluster.submit("-d afterany:1,afterok:2", "echo afterwards").start();
    dependent.await_line("is pending");
    cluster.admin("scontrol release 1,2");
    dependent.finish().succeeds().prints("afterwards");
    cluster.secmpi("attach").arg(&failing).run().exits(1);
    cluster.assert_nothing_left();
}

#[test]
fn a_submitted_job_runs_over_a_fabric() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    cluster.lab.sandbox.add_program(&Mpi::system(), "alltoall.c");
    let detached = cluster.submit("-N 2", "--detach --fabric tcp --stage-in alltoall ./alltoall").run();
    let id = id_of(&detached);
    cluster.await_empty_queue();
    let attached = cluster.secmpi("attach").arg(id).run();
    attached.succeeds().prints("alltoall ok: 2 ranks on 2 hosts").says("over the fabric tcp");
    cluster.assert_nothing_left();
    assert_secret(&cluster.lab.into_capture(), 1 << 20);
}

#[test]
fn a_killed_secmpi_keeps_its_place_in_the_queue_and_nodes_do_not_wait_for_ever() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    let submit_and_kill = |words| {
        let mut waiting = cluster.submit("--hold -N 2", words).env("SETTING", "kept").start();
        waiting.await_line("is pending (JobHeldUser)");
        kill_all(&cluster, SlurmCluster::OWN_MACHINE, "secmpi");
        waiting.finish();
        cluster.secmpi("status").run().succeeds().prints("nothing waits to start it: run `secmpi attach");
    };
    submit_and_kill("printenv SETTING");
    let mut attached = cluster.secmpi("attach").start();
    attached.await_line("now does");
    cluster.admin("scontrol release 1");
    attached.finish().succeeds().prints("kept\nkept\n");
    cluster.assert_nothing_left();

    submit_and_kill("--patience 1 hostname");
    cluster.admin("scontrol release 2");
    cluster.await_empty_queue();
    cluster.secmpi("status").run().succeeds().prints("the owner did not come within 1 s");
    cluster.secmpi("attach").run().exits(1).says("the owner did not come within 1 s");
    cluster.assert_nothing_left();
}

#[test]
fn a_login_node_that_crashes_loses_nothing() {
    let Some(mut cluster) = SlurmCluster::start("") else { return };
    let steps = "echo before; until test -e ~/on; do sleep 0.1; done; echo between";
    cluster.lab.sandbox.script("app", &format!("{steps}; {AWAIT_GO}; echo after; echo whole >result"));
    // With the agents' port closed to the login node, only a step within the allocation leads to them.
    let wall = "type filter hook output priority 0; tcp dport 7420 reject;";
    cluster.admin(&format!("nft 'table inet wall {{ chain out {{ {wall} }}; }}'"));

    let mut run = cluster.submit("--hold -N 2", "--stage-in app -np 1 ./app").start();
    run.await_line("is pending");
    cluster.crash_login_node();
    run.await_line("trying again");
    cluster.admin("scontrol release 1");
    cluster.boot_login_node();
    run.await_line("before");

    cluster.admin("nft delete table inet wall");
    cluster.crash_login_node();
    run.await_line("node0 is silent");
    std::fs::write(cluster.home().join("on"), "").unwrap();
    cluster.boot_login_node();
    run.await_line("between");

    cluster.crash_login_node();
    let_go(&cluster);
    cluster.await_empty_queue();
    cluster.boot_login_node();
    let outcome = run.finish();
    // A line whose acknowledgement the crash has taken is still shown only once.
    assert_eq!(outcome.succeeds().stdout, "before\nbetween\nafter\n");
    assert_eq!(read(&cluster, "result"), "whole\n");
    cluster.assert_nothing_left();
}

/// Starts a job whose ranks write a checkpoint after `SIGTERM`, one of them slowly, and that nobody watches.
fn start_checkpointing(cluster: &SlurmCluster, sbatch: &str) {
    let save = "test $OMPI_COMM_WORLD_RANK = 1 || sleep 1; echo $1 >ck$OMPI_COMM_WORLD_RANK; exit";
    let script = format!("trap '{save}' TERM; echo ready on $(hostname); while :; do sleep 0.1; done");
    cluster.lab.sandbox.script("app", &script);
    id_of(&cluster.submit(sbatch, "--detach --stage-in app ./app saved").run());
    await_output(cluster, &["ready on node0", "ready on node1"]);
}

#[track_caller]
fn assert_checkpoint_kept(cluster: &SlurmCluster, attached: &Outcome) {
    attached.exits(143).says("the job was stopped").lacks("lost");
    for file in ["ck0", "ck1"] {
        assert_eq!(read(cluster, file), "saved\n");
        std::fs::remove_file(cluster.lab.sandbox.path(file)).unwrap();
    }
}

#[test]
fn scancel_preemption_and_requeueing_keep_the_checkpoint() {
    let preemption =
        "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nPartitionName=urgent Nodes=ALL PriorityTier=9\n";
    let Some(cluster) = SlurmCluster::start(preemption) else { return };
    start_checkpointing(&cluster, "-N 2");
    cluster.admin("scancel 1");
    cluster.await_empty_queue();
    assert_checkpoint_kept(&cluster, cluster.secmpi("attach").run().says("CANCELLED AT"));

    start_checkpointing(&cluster, "-N 2");
    let mut attached = cluster.secmpi("attach").start();
    attached.await_line("ready on node0");
    cluster.admin("sbatch --partition=urgent --exclusive -N 2 --output=/dev/null --wrap=true");
    assert_checkpoint_kept(&cluster, attached.finish().says("DUE TO PREEMPTION"));
    cluster.assert_nothing_left();

    start_checkpointing(&cluster, "-N 2");
    cluster.admin("scontrol requeue 4");
    assert!(eventually(PATIENCE, || cluster.admin("squeue --noheader --format=%T") == "PENDING\n"));
    cluster.admin("scontrol update JobId=4 StartTime=now");
    cluster.await_empty_queue();
    let attached = cluster.secmpi("attach").run();
    assert_checkpoint_kept(
        &cluster,
        attached.says("Slurm has requeued the job, but secmpi never starts a program twice"),
    );
    assert_eq!(attached.stdout.matches("ready on node0").count(), 1);
    cluster.assert_nothing_left();
}

#[test]
fn at_the_time_limit_the_checkpoint_is_sealed() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    start_checkpointing(&cluster, "-w node0 -t 9 : -w node1");
    // The controller looks for jobs that are over their time every 30 s.
    cluster.admin("scontrol update JobId=1 EndTime=now+2");
    cluster.await_empty_queue();
    assert_checkpoint_kept(&cluster, cluster.secmpi("attach").run().says("DUE TO TIME LIMIT"));
    cluster.assert_nothing_left();
}

fn files_below(directory: &Path) -> Vec<std::path::PathBuf> {
    let entries = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

#[test]
fn sealed_results_that_are_altered_or_missing_are_no_success() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    let sandbox = &cluster.lab.sandbox;
    sandbox.script("app", "head -c 3000000 /dev/urandom >result; truncate -s 1G result; cksum <result >sum");
    id_of(&cluster.submit("-N 1", "--detach --stage-in app --stage-out resutl ./app").run());
    await_status(&cluster, "ended with status 0");
    cluster.await_empty_queue();
    // The name was misspelt, and so all was kept.
    cluster
        .secmpi("attach")
        .run()
        .exits(1)
        .says("no node has a file that matches \"resutl\"")
        .says("the cluster keeps the sealed results");

    let stored = files_below(&cluster.home().join(".local/state/secmpi"));
    let pack = stored.iter().max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    let whole = std::fs::read(pack).unwrap();
    let mut altered = whole.clone();
    altered[whole.len() / 2] ^= 1;
    std::fs::write(pack, altered).unwrap();
    cluster.secmpi("attach --stage-out result --stage-out sum").run().exits(1).says("has been altered");
    assert!(!sandbox.path("result").exists());
    std::fs::write(pack, whole).unwrap();
    cluster.secmpi("attach --stage-out result --stage-out sum").run().succeeds();
    sandbox.command("sh").args(["-c", "cksum <result | cmp - sum"]).run().succeeds();
    cluster.assert_nothing_left();

    // Slurm's SIGKILL leaves no time to seal.
    start_checkpointing(&cluster, "-N 2");
    (0..2).for_each(|node| kill_all(&cluster, node, "secmpi-agent"));
    cluster.await_empty_queue();
    cluster.secmpi("attach").run().exits(1).says("the node has sealed no results");
    cluster.assert_nothing_left();
}

#[test]
fn a_node_that_cannot_seal_keeps_its_results_and_a_stop_from_elsewhere_reaches_the_run() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    cluster.lab.sandbox.script("app", &format!("echo ready; {AWAIT_GO}; hostname >from-$(hostname)"));
    let mut run = cluster.submit("-N 2", "--stage-in app ./app").start();
    run.await_line("ready");
    cluster.secmpi("stop").run().succeeds().says("another secmpi command has fetched the results");
    run.finish().exits(143);
    cluster.assert_nothing_left();

    id_of(&cluster.submit("-N 2", "--detach --stage-in app ./app").run());
    await_output(&cluster, &["ready\nready"]);
    let storage = cluster.home().join(".local/state/secmpi");
    cluster.lab.admin(1, &format!("mount -n --bind -o ro {0} {0}", storage.display()));
    let_go(&cluster);
    await_status(&cluster, "its allocation waits for `secmpi attach`, since a node cannot seal its results");
    cluster.secmpi("attach").run().succeeds().says("node1 could not seal its results");
    assert_eq!(read(&cluster, "from-node0") + &read(&cluster, "from-node1"), "node0\nnode1\n");
    cluster.assert_nothing_left();
}

#[test]
fn a_volume_in_the_clusters_storage_is_filled_from_outside_and_used_directly_by_nodes() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    let sandbox = &cluster.lab.sandbox;
    sandbox.write("input", "MARKER-input.");
    sandbox.script("app", &format!("echo ready; {AWAIT_GO}; cat input >copy-$(hostname)"));
    cluster.secmpi("volume create ssh://login/~/data").run().succeeds();
    cluster.secmpi("volume create ssh://login/~/data").run().fails().says("the directory is not empty");
    for file in ["input", "app"] {
        cluster.secmpi("volume put ssh://login/~/data").arg(file).run().succeeds();
    }
    assert_eq!(cluster.logins(), 4);

    id_of(&cluster.submit("-N 2", "--detach --volume ssh://login/~/data --stage-out copy-node1 ./app").run());
    await_output(&cluster, &["ready\nready"]);
    cluster.lab.cut_link(SlurmCluster::OWN_MACHINE);
    let_go(&cluster);
    cluster.await_empty_queue();
    cluster.lab.mend_link(SlurmCluster::OWN_MACHINE);
    cluster.secmpi("attach").run().succeeds().says("the volume is at snapshot");
    cluster.secmpi("volume get ssh://login/~/data copy-node0 fetched").run().succeeds();
    assert_eq!(read(&cluster, "fetched") + &read(&cluster, "copy-node1"), "MARKER-input.MARKER-input.");
    assert_eq!(cluster.files_with(&["MARKER-".into()]), "");
    cluster.assert_nothing_left();
}

#[test]
fn an_array_runs_a_job_for_each_index_on_one_login() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    let index = "$SLURM_ARRAY_TASK_ID";
    cluster.lab.sandbox.script("app", &format!("echo {index} >result-{index}; test {index} != 5"));
    let outcome = cluster.submit("-n 1", "--array 1-5:2 --receipt receipt.json --stage-in app ./app").run();
    outcome.exits(1).says("2 of 3 tasks ended with status 0");
    assert_eq!(cluster.logins(), 1);
    assert_eq!(["1", "3", "5"].map(|index| read(&cluster, &format!("result-{index}"))), ["1\n", "3\n", "5\n"]);
    let files = files_below(&cluster.lab.sandbox.path(""));
    assert_eq!(files.iter().filter(|file| file.to_string_lossy().contains("receipt.json")).count(), 3);
    cluster.assert_nothing_left();

    let detached = cluster.submit("-n 1", "--array 6,7%1 --detach --receipt r%a.json --stage-in app ./app").run();
    for id in detached.succeeds().stdout.lines() {
        cluster.secmpi("attach").arg(id).run().succeeds();
    }
    assert!(read(&cluster, "r6.json").contains("result-6") && read(&cluster, "r7.json").contains("result-7"));
    cluster.assert_nothing_left();
}

#[test]
fn the_tasks_of_an_array_write_one_volume_at_once() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    cluster.secmpi("volume create ssh://login/~/data").run().succeeds();
    cluster.lab.sandbox.write("input", "given\n");
    cluster.secmpi("volume put ssh://login/~/data input").run().succeeds();
    cluster.lab.sandbox.script("app", "cp input out/$SLURM_ARRAY_TASK_ID/copy");
    let options = "--volume ssh://login/~/data --write out/%a --stage-in app ./app";

    cluster.submit("-n 1", &format!("--array 1-3 {options}")).run().succeeds().lacks("waiting up to");
    let detached = cluster.submit("-n 1", &format!("--array 4-5 --detach {options}")).run();
    for id in detached.succeeds().stdout.lines().rev() {
        cluster.secmpi("attach").arg(id).run().succeeds();
    }
    cluster.secmpi("volume get ssh://login/~/data out fetched").run().succeeds();
    for index in 1..=5 {
        assert_eq!(read(&cluster, &format!("fetched/{index}/copy")), "given\n");
    }
    cluster.assert_nothing_left();
}

#[test]
fn a_login_that_asks_is_answered_once_and_outlasts_its_terminal() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    let change_passphrase = |old, new| {
        let mut keygen = cluster.lab.sandbox.command("ssh-keygen");
        keygen.words("-q -p -f user-key").args(["-P", old, "-N", new]).run().succeeds();
    };
    change_passphrase("", "second factor");
    let line =
        "secmpi run --slurm login --rsh 'ssh -o BatchMode=no' --policy unattested --sbatch=--hold --detach hostname";
    let mut terminal = cluster.lab.command(SlurmCluster::OWN_MACHINE, "script").args(["-qefc", line, "screen"]).start();
    let screen = || std::fs::read_to_string(cluster.lab.sandbox.path("screen")).unwrap_or_default();
    assert!(eventually(PATIENCE, || screen().contains("Enter passphrase")), "{}", screen());
    terminal.send("second factor\n").await_line("must be on");
    terminal.finish().succeeds();

    // No later command has a terminal to ask on.
    cluster.secmpi("status").run().succeeds().prints("is pending");
    let mut attached = cluster.secmpi("attach").start();
    attached.await_line("is pending");
    cluster.admin("scontrol release 1");
    attached.finish().succeeds().prints("node0\n");
    assert_eq!(cluster.logins(), 1);
    // The login ends with the last command that uses it.
    let is_logged_out = || cluster.lab.processes(SlurmCluster::OWN_MACHINE).is_empty();
    assert!(eventually(PATIENCE, is_logged_out));
}

#[test]
fn the_guide_prints_what_it_shows() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    // The session with VMs is among the tests that boot guests.
    cluster.follow_guide(|heading| heading != "Hiding the job from the compute nodes");
}

#[test]
fn an_attach_that_comes_while_the_job_is_being_prepared_shows_its_output_once_and_fetches_no_input() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    let sandbox = &cluster.lab.sandbox;
    sandbox.script("app", "echo once");
    // Staging this keeps the job in preparation while `attach` starts.
    sandbox.command("sh").args(["-c", "head -c 20M /dev/urandom >input"]).run().succeeds();
    let id = id_of(&cluster.submit("-N 1", "--detach --stage-in app --stage-in input ./app").run());
    let records = sandbox.home().join(".config/secmpi/jobs");
    assert!(eventually(PATIENCE, || std::fs::read_dir(&records).is_ok_and(|mut entries| entries.next().is_some())));

    let attached = cluster.secmpi("attach").arg(&id).run();
    assert_eq!(attached.succeeds().says("staged out 0 files").stdout, "once\n");
    cluster.assert_nothing_left();
}

#[test]
fn a_wrong_volume_is_refused_before_the_job_is_submitted() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    let refuse = |store: &str, cause| {
        let outcome = cluster.submit("-N 1", &format!("--detach --volume {store} hostname")).run();
        outcome.fails().says("the job was not submitted").says(store).says(cause);
    };
    refuse("ssh://login/~/absent", "secmpi volume create");

    let mut another_owner = cluster.secmpi("volume create ssh://login/~/theirs");
    another_owner.env("SECMPI_HOME", cluster.lab.sandbox.path("other-home")).run().succeeds();
    refuse("ssh://login/~/theirs", "you have no key");

    cluster.secmpi("volume create ssh://login/~/data").run().succeeds();
    std::fs::remove_dir_all(cluster.home().join("data")).unwrap();
    refuse("ssh://login/~/data", "config");
    assert_eq!(cluster.admin("squeue --noheader --states=all"), "");
    cluster.assert_nothing_left();
}

#[test]
fn the_warnings_of_the_background_process_are_shown_by_status_and_attach() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    cluster.lab.admin(0, "mount -n -t tmpfs none /dev/net");
    let warning = "without network namespaces there is no private network";
    let detached = cluster.submit("-w node0", "--array 1-2 --detach hostname").run();
    let ids = Vec::from_iter(detached.succeeds().lacks(warning).stdout.lines());
    cluster.await_empty_queue();

    let status = cluster.secmpi("status").run();
    assert_eq!(status.succeeds().says(ids[0]).says(ids[1]).stderr.matches(warning).count(), 1, "{status}");
    for id in ids {
        let attached = cluster.secmpi("attach").arg(id).run();
        assert_eq!(attached.succeeds().prints("node0").stderr.matches(warning).count(), 1, "{attached}");
    }
    cluster.assert_nothing_left();
}

#[test]
#[ignore = "it takes two minutes on a busy machine; run make test-slurm-array"]
fn an_array_of_100_tasks_runs_on_one_login() {
    let Some(cluster) = SlurmCluster::start("") else { return };
    cluster.lab.sandbox.script("app", "echo $SLURM_ARRAY_TASK_ID >result-$SLURM_ARRAY_TASK_ID");
    let outcome = cluster.submit("-n 1", "--array 1-100 --stage-in app ./app").start().finish_within(10 * PATIENCE);
    outcome.succeeds().says("100 of 100 tasks ended with status 0");
    for index in 1..=100 {
        assert_eq!(read(&cluster, &format!("result-{index}")), format!("{index}\n"));
    }
    assert_eq!(cluster.logins(), 1);
    cluster.assert_nothing_left();
}
