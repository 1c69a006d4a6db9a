//! Guests on two hosts, which their owner reaches from a third through real ssh or Slurm.

use std::fs;
use std::process::Command;

use secmpi_tests::{Job, Lab, Outcome, Run, Sandbox, assert_secret, is_root, skip};
use serde_json::Value;

use crate::guests::{SLOW, Slowly, plain_image, user_with};

const OWNER: usize = 2;
const MARKERS: &str =
    "SECRET=MARKER-variable mpirun -np 2 -x UCX_TLS=sectcp -x SECRET --stdin 1 markers MARKER-argument";

struct Site {
    servers: Vec<Job>,
    lab: Lab,
}

impl Site {
    /// For an ordinary user.
    fn with_ssh() -> Option<Self> {
        let lab = Lab::captured(user_with(plain_image()), 3);
        Some(Self { servers: lab.serve_ssh()?.into(), lab })
    }

    fn secmpi(&self, words: &str) -> Command {
        let mut command = self.lab.command(OWNER, "secmpi");
        command.words(words).words("--cluster cluster");
        command
    }

    fn up(&self, options: &str) -> Outcome {
        let mut up = self.secmpi(&format!("vm up --image image --accel tcg --memory 512M {options}"));
        up.args(["--rsh", "ssh -F ssh_config"]).slowly()
    }

    fn qemus(&self, host: usize) -> usize {
        self.lab.processes(host).iter().filter(|(_, name)| name.starts_with("qemu-system")).count()
    }

    #[track_caller]
    fn assert_no_guests(&self) {
        let sandbox = &self.lab.sandbox;
        assert_eq!([self.qemus(0), self.qemus(1)], [0, 0]);
        for directory in [sandbox.path("cluster"), sandbox.path("../tmp"), sandbox.home().join(".config/secmpi/vms")] {
            assert_eq!(fs::read_dir(&directory).into_iter().flatten().count(), 0, "in {}", directory.display());
        }
    }
}

#[test]
#[ignore = "make test-vm"]
fn a_job_crosses_two_hosts_through_passt_and_list_reset_and_down_span_them() {
    let Some(site) = Site::with_ssh() else { return };
    // Another server has the usual port of the second host, so that guest must listen elsewhere.
    let squatter = site.lab.serve(1, 7420, "python3 -m http.server 7420");
    site.lab.sandbox.write("hosts", "ada@node0\nnode1\n");
    site.up("--hostfile hosts").succeeds().says("on node1, with passt").says("simulated");
    assert_eq!([site.qemus(0), site.qemus(1)], [1, 1]);
    site.up("--host node0").fails().says("running already");

    site.secmpi("vm reset node1").slowly().succeeds().says("node1: ready, restored");
    let listing: Value = serde_json::from_str(&site.secmpi("vm list --json").run().succeeds().stdout).unwrap();
    assert!(listing[0]["restored"] == false && listing[1]["host"] == "node1");
    assert!(listing[1]["agent"].as_str().unwrap().ends_with(":7677"));
    let job = site.secmpi("shell").args(["-c", MARKERS]).start().send("MARKER-input\n").finish_within(SLOW);
    job.succeeds().says("simulated").prints("markers ok: 2 ranks on 2 hosts").prints("got argument variable input");

    // While a host does not let the owner in, its guests are not forgotten.
    let config = fs::read_to_string(site.lab.sandbox.path("ssh_config")).unwrap();
    site.lab.sandbox.write("ssh_config", format!("Host node1\nPort 1\nHost *\n{config}"));
    site.secmpi("vm list").run().fails().prints("node0").says("host node1").says("Connection refused");
    site.secmpi("vm down").run().fails().says("host node1").says("--force");
    assert_eq!([site.qemus(0), site.qemus(1)], [0, 1]);
    site.lab.sandbox.write("ssh_config", config);
    site.secmpi("vm down").run().succeeds();
    site.assert_no_guests();
    drop((squatter, site.servers));
    site.lab.assert_nothing_left();
    assert_secret(&site.lab.into_capture(), 12 << 20);
}

#[test]
#[ignore = "make test-vm"]
fn a_job_crosses_a_slurm_allocation_on_the_bridge_that_its_administrator_offers() {
    if !is_root() {
        return skip("it needs root, for Slurm and for QEMU's bridge helper");
    }
    let lab = Lab::new(Sandbox::new(), 3);
    let offer = "address=$(ip -4 -br address show eth0 | awk '{ print $3 }')
        ip link add secmpi0 up address $(cat /sys/class/net/eth0/address) type bridge
        ip address flush dev eth0; ip link set eth0 master secmpi0; ip address add $address dev secmpi0
        mkdir -p /dev/shm/etc/qemu; echo allow secmpi0 >/dev/shm/etc/qemu/bridge.conf; cp /etc/hosts /dev/shm/etc
        mount -n -t overlay -o lowerdir=/dev/shm/etc:/etc none /etc";
    (0..2).for_each(|host| drop(lab.admin(host, offer)));
    let Some(servers) = lab.serve_slurm() else { return };
    let script = format!(
        r#"secmpi vm up --cluster cluster --image "$0" --accel tcg --memory 512M
        echo MARKER-input | secmpi shell --cluster cluster -c '{MARKERS}'
        secmpi vm down --cluster cluster"#
    );
    let job = lab.command(OWNER, "salloc").words("--nodes=2 sh -ec").arg(script).arg(plain_image()).slowly();
    job.succeeds().says("on node1, with tap on secmpi0").prints("markers ok: 2 ranks on 2 hosts");
    Site { servers, lab }.assert_no_guests();
}

#[test]
#[ignore = "make test-vm"]
fn a_failure_on_one_host_leaves_nothing_on_any() {
    let Some(site) = Site::with_ssh() else { return };
    site.up("--host node0,nobody-else@node1").fails().says("host node1").says("Permission denied");
    site.up("--host node0,node1 --network tap").fails().says("host node1 gives no tap device: it has no bridge");
    site.assert_no_guests();
    let qemu =
        r#"[ "$(hostname)" = node0 ] || { echo no such accelerator >&2; exit 1; }; exec qemu-system-x86_64 "$@""#;
    site.lab.sandbox.script("qemu", qemu);
    let failed = site.up("--host node0,node1 --qemu ./qemu");
    failed.fails().says("host node1: node1 did not start").says("no such accelerator");
    site.assert_no_guests();
    drop(site.servers);
    site.lab.assert_nothing_left();
}

#[test]
#[ignore = "make test-vm"]
fn advice_on_too_few_nodes_and_on_a_host_that_is_gone_works() {
    let Some(site) = Site::with_ssh() else { return };
    site.up("--host node0,node1 --nodes 1").fails().says("give at least 2");
    site.up("--host node0,node1 --nodes 2").succeeds();

    let processes = site.lab.processes(1);
    site.lab.signal(1, "KILL", processes.into_iter().map(|(id, _)| id));
    site.secmpi("vm down").run().fails().says("add --force to give up such hosts");
    site.secmpi("vm down --force").run().succeeds().says("guests may still be running there");
    assert_eq!(site.qemus(0), 0);
    assert_eq!(fs::read_dir(site.lab.sandbox.path("cluster")).unwrap().count(), 0);
}
