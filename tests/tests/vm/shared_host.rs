//! What a host may rely on when jobs have root in their guests.

use std::fs;
use std::path::Path;

use secmpi_tests::Run;

use crate::guests::{AS_ON_A_CLOUD, Guests, SLOW, Slowly, find, root_image, user_with};
use crate::predictions;

/// Tries to change the disk, the firmware and its variables; and does change the guest's own files and its TPM.
const VANDAL: &str = r#"
[ "$(id -u)" = 0 ] && [ -b /dev/vda ] && grep -q efivarfs /proc/filesystems || exit 1
blockdev --setrw /dev/vda
echo x | dd of=/dev/vda conv=fsync && echo CHANGED disk
echo x | dd of=/dev/mem bs=1 seek=$((0xffff0000)) && echo CHANGED firmware
mkdir /vars && mount -t efivarfs none /vars && echo CHANGED variables
echo x >/implant
echo tried
"#;

/// TPM2_NV_DefineSpace for index 0x01000001. It prints the response's code, which is 14c if the index exists.
const STORE_IN_TPM: &str = r#"
echo 8002 0000002d 0000012a 40000001 00000009 40000009 0000 00 0000 0000 000e 01000001 000b 00020002 0000 0008 |
    xxd -r -p >/tmp/command
exec 3<>/dev/tpmrm0; dd if=/tmp/command bs=64 >&3; echo "tpm $(dd bs=64 count=1 <&3 | xxd -p | cut -c 18-20)"
"#;

#[test]
#[ignore = "make test-vm"]
fn nothing_lasts_even_for_root() {
    // This boot has the more to change: a disk and variables.
    let user = user_with(root_image());
    user.script("qemu", r#"exec qemu-system-x86_64 "$@" -object filter-dump,id=dump,netdev=owner,file=owner.pcap"#);
    let guests = Guests::up(user, &format!("--nodes 1 --qemu ./qemu {AS_ON_A_CLOUD}"));
    let user = &guests.0;
    assert!(fs::read_to_string(user.path("cluster/policy.toml")).unwrap().contains("with root jobs"));
    let files = "image/disk.img cluster/guests/disk.img cluster/guests/firmware.fd cluster/guests/node0/snapshot";
    let digests = || user.command("sha256sum").words(files).run().succeeds().stdout.clone();
    let before = digests();

    // It also asks the host to save the guest anew.
    let attack = format!("{VANDAL}{STORE_IN_TPM}{STORE_IN_TPM}echo checkpoint >/dev/ttyS1");
    let attacked = guests.shell("cluster", &attack).words("--share /").slowly();
    attacked.succeeds().prints("tried\ntpm 000\ntpm 14c").lacks("CHANGED");
    predictions::assert_borne_out(&guests);
    guests.reset("");
    guests.shell("cluster", &format!("ls /; {STORE_IN_TPM}")).slowly().succeeds().prints("tpm 000").lacks("implant");
    assert_eq!(digests(), before);
    // Since the reset, the only DHCP has been a renewal. These are the options of its request and of the server's ACK.
    let packets = fs::read(user.path("cluster/guests/node0/owner.pcap")).unwrap();
    assert!([3, 5].iter().all(|&kind| find(&packets, &[99, 130, 83, 99, 53, 1, kind]).is_some()));
    guests.down();
}

/// The processor time that QEMU has used, which unlike the clock's does not depend on what else the machine does.
fn ticks(guests: &Guests) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", guests.node(0)["pid"])).unwrap();
    stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(2).map(|field| field.parse::<u64>().unwrap()).sum()
}

#[test]
#[ignore = "make test-vm"]
fn a_reset_is_attested_and_fresh_at_under_half_the_cost_of_a_boot() {
    let guests = Guests::up(user_with(root_image()), "--nodes 1");
    let (boot, boot_seconds) = (ticks(&guests), guests.node(0)["start_seconds"].take());
    let randomness = [(); 2].map(|()| {
        guests.reset("node0");
        let (reset, node) = (ticks(&guests), guests.node(0));
        println!("boot: {boot_seconds} s, {boot} ticks; reset: {} s, {reset} ticks", node["start_seconds"]);
        assert!(node["restored"] == true && 2 * reset < boot);
        let script = "cat /proc/sys/kernel/random/boot_id; head -c 16 /dev/urandom | xxd -p";
        guests.shell("cluster", script).slowly().succeeds().says("simulated").stdout.clone()
    });
    assert_eq!(randomness[0].lines().zip(randomness[1].lines()).filter(|(first, second)| first != second).count(), 2);
    guests.down();
}

#[test]
#[ignore = "make test-vm"]
fn a_guest_that_panics_spins_or_exhausts_its_memory_ends_only_its_own_job() {
    let guests = Guests::up(user_with(root_image()), "--nodes 3 --watchdog 8");
    guests.part("victim", &[0]);
    guests.part("others", &[1, 2]);
    let mut bystander = guests.shell("others", "echo waiting; read line; mpirun -np 2 alltoall").start();
    bystander.await_line("waiting");

    for (misdeed, cause) in [
        ("echo c >/proc/sysrq-trigger", "its kernel panicked"),
        // No job outranks init, but root can garble its heartbeats.
        ("stty -F /dev/ttyS1 opost olcuc; schedtool -B -e sh -c 'while :; do :; done'", "it was spinning"),
        ("cat /dev/zero >/tmp/a; cat /dev/zero >/dev/shm/a", "it ran out of its 512 MiB of memory"),
    ] {
        let qemu = format!("/proc/{}", guests.node(0)["pid"]);
        let job = guests.shell("victim", misdeed).slowly();
        // On a busy machine the job gives up on a spinning guest before the watchdog does.
        let named = [&format!("node0 stopped: {cause}"), "node0 has sent no heartbeat"];
        job.fails().check(named.iter().any(|text| job.stderr.contains(text)), cause);
        assert!(guests.await_stop(0).contains(cause));
        assert!(!Path::new(&qemu).exists());
        let console = fs::read_to_string(guests.0.path("cluster/guests/node0/console.log")).unwrap();
        assert!(!console.contains("Comm:") && !console.contains("oom-kill"), "the kernel spoke of a job: {console}");
        guests.reset("node0");
    }
    bystander.send("go\n").finish_within(SLOW).succeeds().prints("alltoall ok: 2 ranks on 2 hosts");
    guests.down();
}
