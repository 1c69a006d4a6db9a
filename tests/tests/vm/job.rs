//! Two attested guests, used as a user would.

use std::fs;

use secmpi_tests::Run;

use crate::guests::{Guests, SLOW, Slowly, find, plain_image, up, user_with};

/// Rank 0 writes to listeners of rank 1. The last message begins like TLS, to show that the probe itself works.
const PLAIN_SOCKETS: &str = r#"
if [ "$OMPI_COMM_WORLD_RANK" = 1 ]; then
    for port in 5000 7600; do timeout 900 nc -l -p $port >/tmp/got$port 2>&1 & done
    until [ "$(netstat -ltn | grep -cE ':(5000|7600) ')" = 2 ]; do sleep 1; done
    nc -l -p 7601 >/dev/null; nc -l -p 7602 >/tmp/got7602
    kill $(pidof nc); cat /tmp/got*
else
    send() { printf "$2" | nc -w 5 10.77.0.2 "$1" 2>/dev/null; }
    until send 7601 ''; do sleep 1; done
    send 5000 MARKER-outside; send 7600 MARKER-inside
    until send 7602 '\026\003control'; do sleep 1; done
fi
"#;

const CONFINEMENT: &str = r#"
echo "user $(id -u)"
for path in /dev/tpm0 /dev/tpmrm0 /init /usr/lib/new /etc/openmpi/openmpi-mca-params.conf; do
    (: >>$path) 2>/dev/null && echo "OPEN $path"
done
for tool in sshd login getty cloud-init; do command -v $tool >/dev/null && echo "OPEN $tool"; done
pidof udhcpc && echo "OPEN dhcp"
grep -v Filename /proc/swaps && echo "OPEN swap"
ls /sys/block/* 2>/dev/null && echo "OPEN disk"
cp /usr/bin/busybox /tmp/MARKER-crash; (exec -a sh /tmp/MARKER-crash -c 'kill -SEGV $$')
unshare -Urmnpf --mount-proc sh -c ': <>/dev/net/tun; mount --rbind / /tmp && cd /tmp && pivot_root . tmp' || exit
echo checked
"#;

#[test]
#[ignore = "make test-vm"]
fn plain_mpirun_crosses_two_attested_guests_with_nothing_in_clear() {
    let user = user_with(plain_image());
    // A disk that the host offers must find no driver.
    user.script("qemu", r#"exec qemu-system-x86_64 "$@" -blockdev null-co,node-name=n -device nvme,drive=n,serial=1"#);
    let guests = Guests::up(user, "--nodes 2 --capture link.pcap --qemu ./qemu");
    let user = &guests.0;
    up(user, "--nodes 1").run().fails().says("running already");
    user.secmpi("vm reset --cluster cluster node7").run().fails().says("no node \"node7\"");
    user.secmpi("vm list --cluster cluster").run().succeeds().prints("node1").prints("ready");

    let mpirun = "SECRET=MARKER-variable mpirun -np 2 -x UCX_TLS=sectcp -x SECRET --stdin 1 markers MARKER-argument";
    let job = guests.shell("cluster", mpirun).start().send("MARKER-input\n").finish_within(SLOW);
    job.succeeds().says("simulated").prints("markers ok: 2 ranks on 2 hosts").prints("got argument variable input");

    let probe = user.secmpi("run --cluster cluster -np 2 sh -c").arg(PLAIN_SOCKETS).slowly();
    probe.succeeds().prints("control").lacks("MARKER");
    guests.shell("cluster", CONFINEMENT).slowly().succeeds().prints("user 1000").prints("checked").lacks("OPEN");

    for node in ["node0", "node1"] {
        let console = fs::read(user.path(&format!("cluster/guests/{node}/console.log"))).unwrap();
        assert!(console.trim_ascii_end().ends_with(b"secmpi-init: ready"), "{}", String::from_utf8_lossy(&console));
    }
    guests.down();
    let capture = fs::read(user.path("link.pcap")).unwrap();
    assert!(capture.len() > 12 << 20, "the capture lacks the job's messages");
    assert!(find(&capture, b"control").is_some());
    assert_eq!(find(&capture, b"MARKER"), None);
}
