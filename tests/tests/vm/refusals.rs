//! A host that starts something else than it was asked to. Its QEMU is a script that swaps arguments.

use std::fs;

use secmpi_tests::{Run, Sandbox};

use crate::guests::{AS_ON_A_CLOUD, Guests, Slowly, hashes, plain_image, up, user_with};

/// A QEMU that applies a `sed` script, chosen by the node's name, to each argument, and records the owner's link.
fn dishonest_qemu(user: &Sandbox, edits: &[String]) {
    let cases: String =
        edits.iter().enumerate().map(|(node, edit)| format!("*/node{node}) edit='{edit}' ;;\n")).collect();
    let script = format!(
        "case $PWD in\n{cases}esac
        for argument; do shift; set -- \"$@\" \"$(printf %s \"$argument\" | sed \"$edit\")\"; done
        exec qemu-system-x86_64 \"$@\" -object filter-dump,id=dump,netdev=owner,file=owner.pcap"
    );
    user.script("qemu", &script);
}

/// Returns the edit that boots a copy of the image with bits changed, `offset` bytes into its file `part`.
/// Without SEV-SNP the host also makes the table of hashes, so only the TPM shows the change.
fn altered(user: &Sandbox, part: &str, offset: usize, bits: u8) -> String {
    let copy = user.path(&format!("other-{part}"));
    for name in ["firmware.fd", "vmlinuz", "initrd", "cmdline"] {
        let mut content = fs::read(user.path("image").join(name)).unwrap();
        if name == part {
            content[offset] ^= bits;
        }
        user.write(&format!("other-{part}/{name}"), content);
    }
    user.write(&format!("other-{part}/hashes"), hashes(&copy));
    format!("s|[.][.]/|{}/|", copy.display())
}

#[test]
#[ignore = "make test-vm"]
fn an_altered_guest_or_another_owners_is_refused_before_any_input_leaves() {
    let user = user_with(plain_image());
    let operator = Sandbox::new().secmpi("attest key").run().succeeds().stdout.trim().to_owned();
    let cases = [
        // The bit of a zstd header that decoders ignore: the guest boots, and differs in nothing else.
        (altered(&user, "initrd", 4, 0x10), "PCR 9"),
        (altered(&user, "firmware.fd", 0, 1), "PCR 0"),
        (format!("s|owner,string=.*|owner,string={operator}|"), "owner"),
        (format!("s|owner,string=|&{operator}\\n|"), "also obeys"),
    ];
    dishonest_qemu(&user, &cases.clone().map(|(edit, _)| edit));
    const INPUT: usize = 4 << 20;
    user.write("input", vec![7; INPUT]);

    let guests = Guests::up(user, "--nodes 4 --qemu ./qemu");
    for (node, (_, reason)) in cases.iter().enumerate() {
        guests.part(&format!("only{node}"), &[node]);
        let job = guests.0.secmpi(&format!("run --cluster only{node} --stage-in input echo STARTED")).slowly();
        job.fails().says(&format!("node{node}")).says(reason).lacks("STARTED");
        let sent = fs::metadata(guests.0.path(&format!("cluster/guests/node{node}/owner.pcap"))).unwrap().len();
        assert!((2_000..INPUT as u64 / 40).contains(&sent), "{sent} bytes passed between the owner and node{node}");
    }
    guests.down();
}

#[test]
#[ignore = "make test-vm"]
fn a_failed_boot_shows_its_last_lines_and_leaves_nothing() {
    let user = user_with(plain_image());
    let blank = user.write("blank", vec![0; 1 << 20]);
    dishonest_qemu(&user, &[format!("s,[.][.]/\\(disk.img\\|initrd\\),{},", blank.display())]);
    let guests = Guests(user);
    let user = &guests.0;
    for (firmware, line) in
        [("", "the initrd does not have the measured hash"), (AS_ON_A_CLOUD, "BdsDxe: failed to load")]
    {
        up(user, "--nodes 1 --qemu ./qemu").words(firmware).slowly().fails().says("node0 did not start").says(line);
    }
    up(user, "--nodes 1 --boot-timeout 1").slowly().fails().says("not ready after 1 s (see --boot-timeout)");
    user.script("broken", "echo no such accelerator >&2; exit 1");
    up(user, "--nodes 1 --qemu ./broken").slowly().fails().says("no such accelerator");
    user.assert_nothing_left();
    assert_eq!(fs::read_dir(user.path("cluster")).unwrap().count(), 0);
}
