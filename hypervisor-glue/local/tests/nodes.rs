//! Starts real nodes. The end-to-end tests repeat the essentials as an ordinary user.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use secmpi_glue::supervisor::StartedSupervisor;
use secmpi_local::{Cluster, Error, LocalNode, Options};

const HELPER: &str = env!("CARGO_BIN_EXE_secmpi-local");

fn start(nodes: usize, tpm: bool, capture: Option<&Path>) -> Result<Cluster, Error> {
    Cluster::start(Path::new(HELPER), &Options { nodes, tpm, capture: capture.map(Into::into) })
}

fn bash(node: &LocalNode, script: &str) -> String {
    let output = node.command("bash").args(["-ec", script]).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{script}: {}", output.status);
    String::from_utf8_lossy(&output.stdout).trim().into()
}

/// Starts a program that runs until it is killed, and returns once it does.
fn linger(node: &LocalNode) -> std::process::Child {
    let mut child = node.command("sh").args(["-c", "echo; exec sleep 60"]).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    child
}

#[test]
fn nodes_are_distinct_hosts_that_share_the_callers_user_and_directory() {
    let cluster = start(2, true, None).unwrap();
    let (uid, directory) = (rustix::process::getuid().as_raw(), std::env::current_dir().unwrap());
    for node in cluster.nodes() {
        let seen = bash(node, "uname -n; id -u; pwd -P; cat /sys/class/net/eth0/operstate; ls /dev/shm; : >/dev/shm/a");
        assert_eq!(seen, format!("{}\n{uid}\n{}\nup", node.name(), directory.display()));
        assert!(bash(node, "getent hosts node1").starts_with(&cluster.nodes()[1].address().to_string()));
        assert_eq!(bash(node, "cat /proc/[0-9]*/comm | grep -c swtpm"), "1");
    }
    assert!(cluster.ek_ca().is_some());
}

#[test]
fn forty_nodes_all_reach_each_other() {
    let cluster = start(40, false, None).unwrap();
    for node in cluster.nodes() {
        let script =
            "for i in {0..39}; do : </dev/tcp/node$i/9 || :; done 2>&1 | grep -c 'connect: Connection refused'";
        assert_eq!(bash(node, &format!("LC_ALL=C; {script}")), "40");
    }
}

#[test]
fn the_capture_holds_each_packet_once() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("link.pcap");
    let cluster = start(2, false, Some(&path)).unwrap();
    bash(&cluster.nodes()[0], "echo a-marker >/dev/udp/node1/9");
    let captured = cluster.stop().unwrap().unwrap();
    assert_eq!(captured.dropped, 0);
    // The second is the refusal, which quotes the datagram.
    assert_eq!(std::fs::read(path).unwrap().windows(8).filter(|bytes| bytes == b"a-marker").count(), 2);
}

#[test]
fn exit_status_and_signals_carry_over() {
    let cluster = start(1, false, None).unwrap();
    let node = &cluster.nodes()[0];
    assert_eq!(node.command("sh").args(["-c", "exit 7"]).status().unwrap().code(), Some(7));
    let mut child = linger(node);
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
}

#[test]
fn stopping_kills_what_runs_in_the_nodes() {
    let cluster = start(1, false, None).unwrap();
    let node = cluster.nodes()[0].clone();
    let mut child = linger(&node);
    drop(cluster);
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
    assert_eq!(node.command("true").output().unwrap().status.code(), Some(127));
}

#[test]
fn detached_nodes_live_as_long_as_their_descriptor() {
    let cluster = start(1, false, None).unwrap();
    let node = cluster.nodes()[0].clone();
    let lifeline = cluster.lifeline().unwrap();
    cluster.leave();
    let mut child = linger(&node);
    drop(lifeline);
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
}

#[test]
fn failures_name_their_cause() {
    assert!(matches!(start(0, false, None), Err(Error::Count(0))));
    let error = start(1, false, Some(Path::new("/nonexistent/link.pcap"))).unwrap_err();
    assert!(error.to_string().contains("cannot write the capture /nonexistent/link.pcap"), "{error}");
    let mut without_swtpm = Command::new(HELPER);
    without_swtpm.args(["hub", "1", "tpm"]).env("PATH", "/nonexistent").stderr(Stdio::null());
    let error = StartedSupervisor::spawn(without_swtpm).unwrap_err();
    assert!(error.to_string().contains("install the package"), "{error}");
}
