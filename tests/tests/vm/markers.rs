//! Harmless programs that a host offers to a guest in every way, each of which says so if it runs.

use secmpi_tests::{Run, Sandbox, repository};

/// With QEMU's options for each. The line that a marker writes is `MARKER-` and its name.
pub const OFFERS: [(&str, &str); 5] = [
    ("shim", "-fw_cfg name=etc/boot/shim,file=shim.efi"),
    ("kernel", "-kernel kernel.efi"),
    ("rom", "-device pci-testdev,romfile=rom"),
    ("disk", "-drive if=none,id=d,format=raw,readonly=on,file=fat:disk -device virtio-blk-pci,drive=d,bootindex=1"),
    ("table", "-acpitable file=table.aml"),
];

const APPLICATION: u8 = 10;
const DRIVER: u8 = 11;

/// Writes the files that [`OFFERS`] names.
pub fn make(sandbox: &Sandbox) {
    let source = |name| repository("tests/vm").join(name);
    let program = |name: &str, kind: u8| {
        let compile = format!("-c -O1 -fpie -fno-ident -fno-asynchronous-unwind-tables -DMARKER=\"MARKER-{name}\"");
        sandbox.command("gcc").words(&compile).arg(source("marker.c")).run().succeeds();
        let link = format!("-m i386pep -s --subsystem {kind} -e start -o {name}.efi marker.o");
        sandbox.command("ld").words(&link).run().succeeds();
        std::fs::read(sandbox.path(&format!("{name}.efi"))).unwrap()
    };
    program("shim", APPLICATION);
    let mut kernel = program("kernel", APPLICATION);
    // QEMU takes a file for a kernel only if it is longer than a kernel's set-up code.
    kernel.resize(1 << 16, 0);
    sandbox.write("kernel.efi", kernel);
    sandbox.write("disk/EFI/BOOT/BOOTX64.EFI", program("disk", APPLICATION));
    sandbox.write("rom", option_rom(&program("rom", DRIVER)));
    sandbox.command("iasl").words("-p table").arg(source("marker.asl")).run().succeeds();
}

/// UEFI 2.10, 14.4.2: the ROM's header, the PCI data structure, and the driver.
fn option_rom(driver: &[u8]) -> Vec<u8> {
    let mut rom = [&[0; 0x40], driver].concat();
    rom.resize(rom.len().next_multiple_of(512), 0);
    let blocks = u8::try_from(rom.len() / 512).unwrap();
    rom[..12].copy_from_slice(&[0x55, 0xaa, blocks, 0, 0xf1, 0x0e, 0, 0, DRIVER, 0, 0x64, 0x86]);
    rom[0x16..0x1a].copy_from_slice(&[0x40, 0, 0x1c, 0]);
    rom[0x1c..0x20].copy_from_slice(b"PCIR");
    // Its length, the image's length, the type of code, and that it is the last image.
    for (offset, value) in [(0x0a, 0x18), (0x10, blocks), (0x14, 3), (0x15, 0x80)] {
        rom[0x1c + offset] = value;
    }
    rom
}
