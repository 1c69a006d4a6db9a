//! `secmpi run --slurm --image`: an ordinary user's job in VMs that its allocation starts, by real ssh and Slurm.
//!
//! CI leaves out the tests whose names hold `a_slurm_allocation`, since they boot guests.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use secmpi_tests::{Outcome, Run, SlurmCluster, assert_secret, eventually, repository};

use crate::guests::{SLOW, Slowly, plain_image};

const NODES: [usize; 2] = [0, 1];

/// The user has ./image, and each VM keeps its files in [`scratch`].
fn cluster() -> Option<SlurmCluster> {
    // An emulated guest on a busy machine needs more than Slurm's 30 s to seal.
    let cluster = SlurmCluster::start("KillWait=600\n")?;
    let sandbox = &cluster.lab.sandbox;
    Command::new("cp").arg("-r").arg(plain_image()).arg(sandbox.path("image")).run().succeeds();
    sandbox.command("mkdir").arg(scratch(&cluster)).run().succeeds();
    fs::write(cluster.home().join(".bashrc"), format!("export TMPDIR={}\n", scratch(&cluster).display())).unwrap();
    Some(cluster)
}

fn scratch(cluster: &SlurmCluster) -> PathBuf {
    cluster.home().join("scratch")
}

fn submit(cluster: &SlurmCluster, sbatch: &str, words: &str) -> Command {
    let mut command = cluster.secmpi("run --slurm login --image image --sbatch");
    command.arg(sbatch).words(words).env("SECMPI_VM_ACCEL", "tcg");
    command
}

fn read(cluster: &SlurmCluster, file: &str) -> String {
    fs::read_to_string(cluster.lab.sandbox.path(file)).unwrap_or_else(|error| panic!("{file}: {error}"))
}

#[track_caller]
fn await_output(cluster: &SlurmCluster, text: &str) {
    let has_printed = || cluster.secmpi("logs").run().stdout.contains(text);
    let is_settled = || {
        // Asking without a pause would take the processors from the guests.
        std::thread::sleep(std::time::Duration::from_secs(1));
        has_printed() || cluster.admin("squeue --noheader").is_empty()
    };
    eventually(SLOW, is_settled);
    assert!(has_printed(), "{}", cluster.secmpi("status").run());
}

fn processes_named(cluster: &SlurmCluster, node: usize, start: &str) -> Vec<u32> {
    let named = cluster.lab.processes(node).into_iter().filter(|(_, name)| name.starts_with(start));
    named.map(|(id, _)| id).collect()
}

/// Waits until the allocation has ended, and checks that nothing of its VMs has outlasted it.
#[track_caller]
fn await_end_of_vms(cluster: &SlurmCluster) {
    assert!(eventually(SLOW, || cluster.admin("squeue --noheader").is_empty()));
    for node in NODES {
        for name in ["qemu-system", "secmpi", "passt", "swtpm"] {
            assert_eq!(processes_named(cluster, node, name), [0; 0], "{name} on node{node}");
        }
    }
    assert_eq!(fs::read_dir(scratch(cluster)).unwrap().count(), 0);
}

#[test]
#[ignore = "make test-vm"]
fn what_cannot_run_in_vms_is_refused_at_once_and_a_node_without_sev_snp_gives_its_allocation_back() {
    let Some(cluster) = cluster() else { return };
    let refused = |sbatch, words| submit(&cluster, sbatch, &format!("{words} hostname")).run();
    refused("-N 1", "--ports 9000-9100").fails().says("leave --ports out");
    refused("-N 1", "--fabric verbs").fails().says("leave --fabric out");
    refused("-N 1", "--policy unattested").fails().says("the policy lists no image").says("leave out --policy");
    refused("--gpus 1", "").fails().says("the VMs of --image have none");
    refused("--signal USR1@60", "").fails().says("use --signal=TERM@300");
    cluster.secmpi("run --slurm login --image absent hostname").run().fails().says("cannot use the image absent");
    cluster.secmpi("image measure --image image --vcpus 1 --out snp.toml").run().succeeds();
    refused("-N 1", "--policy snp.toml --platform tpm").fails().says("are only simulated");
    assert_eq!(cluster.logins(), 0);

    // This user may not open /dev/kvm, so no machine passes the checks.
    let without_snp = submit(&cluster, "-N 2", "hostname").slowly();
    without_snp.fails().says("there is no SEV-SNP on host node0").says("on host node1").says("fix: ");
    without_snp.lacks("sending the image");
    await_end_of_vms(&cluster);
    cluster.assert_nothing_left();
}

#[test]
#[ignore = "make test-vm"]
fn a_slurm_allocation_hides_its_job_in_vms_and_seals_the_checkpoint_while_the_owner_is_off() {
    let Some(cluster) = cluster() else { return };
    let sandbox = &cluster.lab.sandbox;
    cluster.secmpi("volume create ssh://login/~/data").run().succeeds();
    sandbox.write("input", "MARKER-input.");
    let save = "echo $said >MARKER-name.$(hostname); echo saved $said; exit";
    let body = format!("said=\"$1 $SETTING $(cat input)\"\ntrap '{save}' TERM\necho >>ready.$(hostname)");
    let wait = "until test -e ready.node0 -a -e ready.node1; do sleep 1; done; echo both are ready";
    sandbox.script("app", &format!("# MARKER-program.\n{body}\n{wait}\nwhile :; do sleep 1; done"));

    let words = "--platform tpm --detach --grace 300 --receipt receipt.json --volume ssh://login/~/data \
                 --stage-in app --stage-in input --stage-out MARKER-name.node1 ./app MARKER-argument.";
    submit(&cluster, "-N 2", words).env("SETTING", "MARKER-variable.").run().succeeds();
    await_output(&cluster, "both are ready");
    assert_eq!(NODES.map(|node| processes_named(&cluster, node, "qemu-system").len()), [1, 1]);
    cluster.secmpi("status").run().succeeds().prints("2 nodes  simulated  running").lacks("needs this machine");
    let secrets = ["MARKER-".to_owned(), cluster.owner_key_text()];
    assert_eq!(cluster.files_and_processes_with(&secrets), "");

    cluster.lab.cut_link(SlurmCluster::OWN_MACHINE);
    cluster.admin("scancel 1");
    await_end_of_vms(&cluster);
    assert_eq!(cluster.files_and_processes_with(&secrets), "");
    cluster.lab.mend_link(SlurmCluster::OWN_MACHINE);

    let said = "MARKER-argument. MARKER-variable. MARKER-input.\n";
    let attached = cluster.secmpi("attach").run();
    attached.exits(143).says("CANCELLED AT").says("the job was stopped").says("level simulated").lacks("lost");
    assert_eq!(read(&cluster, "MARKER-name.node1"), said);
    cluster.secmpi("volume get ssh://login/~/data MARKER-name.node0 fetched").run().succeeds();
    assert_eq!(read(&cluster, "fetched"), said);
    cluster.secmpi("receipt verify receipt.json").run().succeeds().prints("simulated");
    cluster.assert_nothing_left();
    assert_secret(&cluster.lab.into_capture(), 20 << 20);
}

#[test]
#[ignore = "make test-vm"]
fn the_guides_job_runs_in_the_vms_of_a_slurm_allocation() {
    let Some(cluster) = cluster() else { return };
    cluster.lab.sandbox.write("pi.c", fs::read(repository("examples/pi.c")).unwrap());
    cluster.lab.sandbox.command("mpicc").words("-o pi pi.c").run().succeeds();
    cluster.follow_guide(|heading| heading == "Hiding the job from the compute nodes");
    assert_eq!(cluster.logins(), 1);
    await_end_of_vms(&cluster);
    assert_eq!(cluster.admin("squeue --noheader --states=all --format=%T"), "COMPLETED\n");
}

#[track_caller]
fn assert_failed_cleanly(cluster: &SlurmCluster, outcome: &Outcome, cause: &str) {
    outcome.fails().says(cause);
    await_end_of_vms(cluster);
    cluster.assert_nothing_left();
}

#[test]
#[ignore = "make test-vm"]
fn no_vm_outlasts_a_slurm_allocation_that_fails() {
    let Some(cluster) = cluster() else { return };
    let sandbox = &cluster.lab.sandbox;
    let start = |words: &str| submit(&cluster, "-w node0", &format!("--platform tpm {words}")).start();

    let mut interrupted = start("hostname");
    interrupted.await_line_within("node0: booting", SLOW);
    interrupted.interrupt();
    assert_failed_cleanly(&cluster, interrupted.finish().exits(130), "while its VMs were starting");

    // The node boots another command line than the image has, with the hashes to match.
    let other = sandbox.path("other");
    Command::new("cp").arg("-r").arg(plain_image()).arg(&other).run().succeeds();
    fs::write(other.join("cmdline"), fs::read_to_string(other.join("cmdline")).unwrap() + " altered").unwrap();
    fs::write(other.join("hashes"), crate::guests::hashes(&other)).unwrap();
    let swap = format!("test -e ../hashes && cp {0}/cmdline {0}/hashes ..", other.display());
    let qemu = sandbox.script("qemu", &format!("{swap}\nexec qemu-system-x86_64 \"$@\""));
    let altered = start(&format!("--qemu {} hostname", qemu.display())).finish_within(SLOW);
    assert_failed_cleanly(&cluster, altered.lacks("admitted 1 node"), "PCR");

    sandbox.script("app", "echo at work; sleep 1000");
    let mut crashed = start("--stage-in app ./app");
    crashed.await_line_within("at work", SLOW);
    cluster.lab.signal(0, "KILL", processes_named(&cluster, 0, "qemu-system"));
    assert_failed_cleanly(&cluster, &crashed.finish_within(SLOW), "the VM node0 has stopped: its QEMU ended");
}

#[test]
#[ignore = "make test-vm"]
fn a_slurm_allocation_behind_a_firewall_outlasts_a_killed_secmpi_and_keeps_its_checkpoint_at_the_time_limit() {
    let Some(cluster) = cluster() else { return };
    let sandbox = &cluster.lab.sandbox;
    // The login node may still answer, and reach Slurm's daemons.
    let wall =
        "type filter hook output priority 0; oif lo accept; tcp dport 6817-6818 accept; tcp flags == syn reject;";
    cluster.admin(&format!("nft 'table inet wall {{ chain out {{ {wall} }}; }}'"));
    let save = "echo $SLURM_JOB_ID $(grep -c ^processor /proc/cpuinfo) ${SLURM_JOB_NAME:-unnamed} >checkpoint; exit";
    sandbox.script("app", &format!("trap '{save}' TERM; echo at work; while :; do sleep 1; done"));

    let mut killed = submit(&cluster, "-w node0 -c 2 -t 30", "--platform tpm --grace 300 --stage-in app ./app").start();
    killed.await_line_within("node0: booting", SLOW);
    let own_machine = SlurmCluster::OWN_MACHINE;
    cluster.lab.signal(own_machine, "KILL", processes_named(&cluster, own_machine, "secmpi"));
    killed.finish();

    let mut attached = cluster.secmpi("attach").start();
    attached.await_line_within("at work", SLOW);
    assert_eq!(processes_named(&cluster, 0, "qemu-system").len(), 1);
    cluster.admin("scontrol update JobId=1 EndTime=now+2");
    attached.finish_within(SLOW).exits(143).says("DUE TO TIME LIMIT");
    assert_eq!(read(&cluster, "checkpoint"), "1 2 unnamed\n");
    await_end_of_vms(&cluster);
    cluster.assert_nothing_left();
}

#[test]
#[ignore = "make test-vm"]
fn an_array_sends_its_image_once_and_a_slurm_allocation_uses_the_bridge_that_it_is_offered() {
    let Some(cluster) = cluster() else { return };
    // QEMU's helper is setuid where an administrator offers a bridge.
    let offer = "address=$(ip -4 -br address show eth0 | awk '{ print $3 }')
        ip link add secmpi0 up address $(cat /sys/class/net/eth0/address) type bridge
        ip address flush dev eth0; ip link set eth0 master secmpi0; ip address add $address dev secmpi0
        mkdir -p /run/etc/qemu; echo allow secmpi0 >/run/etc/qemu/bridge.conf; cp -r /etc/hosts /etc/passwd /etc/slurm /run/etc
        mount -n -t overlay -o lowerdir=/run/etc:/etc none /etc
        install -m 4755 /usr/lib/qemu/qemu-bridge-helper /run/helper
        mount -n --bind /run/helper /usr/lib/qemu/qemu-bridge-helper";
    cluster.lab.admin(0, offer);
    cluster.lab.sandbox.script("app", "echo $SLURM_ARRAY_TASK_ID >result-$SLURM_ARRAY_TASK_ID");

    let mut array = submit(&cluster, "-w node0", "--platform tpm --array 1-2 --stage-in app ./app").start();
    array.await_line_within("node0: booting", SLOW);
    assert!(cluster.lab.admin(0, "ip link show master secmpi0").stdout.contains("tap"));
    let outcome = array.finish_within(SLOW);
    outcome.succeeds().says("2 of 2 tasks ended with status 0");
    assert_eq!(outcome.stderr.matches("sending the image").count(), 1);
    assert_eq!(read(&cluster, "result-1") + &read(&cluster, "result-2"), "1\n2\n");
    await_end_of_vms(&cluster);

    // A job that nobody watches also ends its VM, and with that its allocation.
    cluster.lab.sandbox.script("app", "echo whole >result; echo finished; exit 3");
    submit(&cluster, "-w node0", "--platform tpm --detach --stage-in app ./app").run().succeeds();
    await_end_of_vms(&cluster);
    cluster.secmpi("attach").run().exits(3).prints("finished");
    assert_eq!(read(&cluster, "result"), "whole\n");
    cluster.assert_nothing_left();
}
