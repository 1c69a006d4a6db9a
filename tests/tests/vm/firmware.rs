//! The image's firmware, kernel and command line, with the smallest initrd, under a host that offers more.

use std::fs;
use std::process::Command;

use secmpi_tests::{Run, Sandbox, repository};

use crate::guests::{Slowly, cache, find, hashes, plain_image};
use crate::markers::{self, OFFERS};

const PARTS: &str = "-fw_cfg name=opt/secmpi/boot/vmlinuz,file=vmlinuz -fw_cfg name=opt/secmpi/boot/initrd,file=initrd \
                     -fw_cfg name=opt/secmpi/boot/cmdline,file=cmdline";
/// The GUID under which firmware tells QEMU where to put the table of hashes.
const HASHES_GUID: &[u8] = b"\x1f\x37\x55\x72\x3b\x3a\x04\x4b\x92\x7b\x1d\xa6\xef\xa8\xd4\x54";

fn small_guest() -> Sandbox {
    let sandbox = Sandbox::new();
    for name in ["firmware.fd", "vmlinuz", "cmdline"] {
        sandbox.write(name, fs::read(plain_image().join(name)).unwrap());
    }
    sandbox.command("gcc").words("-static -s -O1 -o init").arg(repository("tests/vm/init.c")).run().succeeds();
    sandbox.command("sh").args(["-c", "echo init | cpio -o -H newc >initrd"]).run().succeeds();
    sandbox.write("hashes", hashes(&sandbox.path("")));
    sandbox
}

/// The console is its standard error. A restart does not end it, so only power-off does.
fn qemu(sandbox: &Sandbox, options: &str) -> Command {
    let mut command = sandbox.command("nice");
    command.words("qemu-system-x86_64 -nodefaults -display none -accel tcg -serial file:/dev/stderr");
    command.words("-machine q35,smm=off -cpu max,vaes=off,la57=off -m 256").words(options);
    command
}

/// Our firmware, with the table where an SEV-SNP launch would put it.
fn launch(sandbox: &Sandbox) -> String {
    let firmware = fs::read(sandbox.path("firmware.fd")).unwrap();
    // An address, a size and the entry's length come before the GUID.
    let entry = find(&firmware, HASHES_GUID).unwrap() - 10;
    let address = u32::from_le_bytes(*firmware[entry..].first_chunk().unwrap());
    format!("-bios firmware.fd -device loader,file=hashes,addr={address},force-raw=on")
}

#[test]
#[ignore = "make test-vm"]
fn the_hashed_kernel_starts_and_nothing_else_that_the_host_offers() {
    let sandbox = small_guest();
    markers::make(&sandbox);
    let offers = OFFERS.map(|(_, options)| options).join(" ");
    // Memory above 4 GiB too, which QEMU does not touch.
    let boot = qemu(&sandbox, &format!("{} {PARTS} {offers} -smp 3 -m 3G", launch(&sandbox))).slowly();
    boot.succeeds().says("init started on 3 processors").lacks("MARKER");
    // No table of the host's, and neither SMBIOS nor a driver that a further device could start.
    boot.says("tables: APIC DSDT FACP FACS HPET.").says("firmware: acpi efi memmap.");
    boot.says("PCI drivers: virtio-pci.").says("virtio drivers:.");
}

#[test]
#[ignore = "make test-vm"]
fn stock_firmware_runs_each_marker() {
    let sandbox = small_guest();
    markers::make(&sandbox);
    let stock = cache().join("stock");
    Command::new(repository("tests/vm/stock-firmware")).arg(&stock).slowly().succeeds();
    let cmdline = fs::read_to_string(sandbox.path("cmdline")).unwrap();
    for (name, offer) in OFFERS {
        let mut boot = qemu(&sandbox, offer);
        if ["shim", "table"].contains(&name) {
            boot.words("-kernel vmlinuz -initrd initrd -append").arg(&cmdline);
        }
        boot.arg("-bios").arg(stock.join("OVMF.fd")).start().await_line(&format!("MARKER-{name}"));
    }
}

#[track_caller]
fn halts(sandbox: &Sandbox, options: &str, monitor: &str, reason: &str) {
    let mut boot = qemu(sandbox, &format!("{options} -S -monitor stdio")).start();
    boot.send(format!("{monitor}cont\n")).await_line(reason);
    boot.send("quit\n").finish().lacks("init started").lacks("MARKER");
}

#[test]
#[ignore = "make test-vm"]
fn a_changed_kernel_initrd_or_command_line_halts_the_firmware() {
    let sandbox = small_guest();
    markers::make(&sandbox);
    // There is no falling back on any of these.
    let offers = OFFERS.map(|(_, options)| options).join(" ");
    let launch = format!("{} {offers}", launch(&sandbox));
    for (file, name) in [("vmlinuz", "kernel"), ("initrd", "initrd"), ("cmdline", "command line")] {
        let right = fs::read(sandbox.path(file)).unwrap();
        let mut flipped = right.clone();
        *flipped.last_mut().unwrap() ^= 1;
        for changed in [flipped, [&right[..], b"\0 init=/bin/sh"].concat()] {
            sandbox.write(file, changed);
            halts(&sandbox, &format!("{launch} {PARTS}"), "", &format!("the {name} does not have the measured hash"));
        }
        sandbox.write(file, right);
    }
    halts(&sandbox, &launch, "", "the host must give vmlinuz");
    halts(&sandbox, &format!("-bios firmware.fd {PARTS} {offers}"), "", "no table of hashes");
    // Without the kernel's entry, which is the last.
    sandbox.write("hashes", &hashes(&sandbox.path(""))[..118]);
    halts(&sandbox, &format!("{launch} {PARTS}"), "", "no table of hashes");
}

#[test]
#[ignore = "make test-vm"]
fn another_kind_of_machine_halts_the_firmware() {
    let sandbox = small_guest();
    for (options, monitor, reason) in [
        ("-machine pc", "", "not a q35"),
        // Its memory would reach into the window of the devices.
        ("-machine pc -m 3300", "", "the map of memory"),
        ("-cpu max,tcg-cpuid=off", "", "neither KVM nor"),
        // The byte of the CMOS that says that the machine slept. edk2 has no memory for that.
        ("", "o /b 0x70 0xf\no /b 0x71 0xfe\n", "ASSERT [PlatformPei]"),
    ] {
        halts(&sandbox, &format!("{} {PARTS} {options}", launch(&sandbox)), monitor, reason);
    }
}
