//! Two attested guests, used as a user would.

use std::fs;

use secmpi_tests::{Run, assert_is_io_file};

use crate::guests::{Guests, SLOW, Slowly, find, plain_image, up, user_with};

const CONFINEMENT: &str = r#"
echo "user $(id -u)"
for path in /dev/tpm0 /dev/tpmrm0 /init /usr/lib/new /etc/openmpi/openmpi-mca-params.conf; do
    (: >>$path) 2>/dev/null && echo "OPEN $path"
done
for tool in sshd login getty cloud-init; do command -v $tool >/dev/null && echo "OPEN $tool"; done
[ -e /sys/firmware/qemu_fw_cfg ] && echo "OPEN fw_cfg"
nc -w 5 10.0.2.2 7420 </dev/null && echo "OPEN host"
grep -v Filename /proc/swaps && echo "OPEN swap"
ls /sys/block/* 2>/dev/null && echo "OPEN disk"
cp /usr/bin/busybox /tmp/MARKER-crash; (exec -a sh /tmp/MARKER-crash -c 'kill -SEGV $$')
unshare -Urmnpf --mount-proc sh -c ': <>/dev/net/tun; mount --rbind / /tmp && cd /tmp && pivot_root . tmp' || exit
echo checked
"#;

#[test]
#[ignore = "make test-vm"]
fn plain_mpirun_and_raw_sockets_cross_two_attested_guests_with_nothing_in_clear() {
    let user = user_with(plain_image()).with_program("sockets.c").with_program("io.c").with_program("posix.c");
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

    let sockets = user.secmpi("run --cluster cluster -np 2 --stage-in sockets ./sockets").slowly();
    sockets.succeeds().prints("sockets ok: 2 ranks on 2 hosts");
    user.secmpi("volume create store").run().succeeds();
    let io = user.secmpi("run --cluster cluster -np 2 --volume store --stage-in io ./io MARKER-file").slowly();
    io.succeeds().says("its agent is not the job's user").prints("io ok: 2 ranks on 2 hosts");
    let posix = user.secmpi("run --cluster cluster -np 2 --volume store --stage-in posix ./posix").slowly();
    posix.succeeds().prints("posix ok: 2 ranks on 2 hosts");
    user.secmpi("volume get store MARKER-file got").run().succeeds();
    assert_is_io_file(&fs::read(user.path("got")).unwrap(), 2);
    // With every path shared, only the guest itself confines the job.
    let confined = guests.shell("cluster", CONFINEMENT).words("--share /").slowly();
    confined.succeeds().prints("user 1000").prints("checked").lacks("OPEN");

    for node in ["node0", "node1"] {
        let console = fs::read(user.path(&format!("cluster/guests/{node}/console.log"))).unwrap();
        assert!(console.trim_ascii_end().ends_with(b"secmpi-init: ready"), "{}", String::from_utf8_lossy(&console));
    }
    guests.down();
    let capture = fs::read(user.path("link.pcap")).unwrap();
    // 12 MiB of MPI's messages, and 4 MiB on the program's own TCP sockets.
    assert!(capture.len() > 16 << 20, "the capture lacks the job's messages");
    assert_eq!(find(&capture, b"MARKER"), None);
}
