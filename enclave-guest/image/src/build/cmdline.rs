//! The kernel's command line, a concern a line.

use crate::layout;

const COMMON: &[&str] = &[
    // Errors show until init takes the console away from the kernel.
    "console=ttyS0 quiet",
    "panic=-1 oops=panic",
    // A cloud's ACPI tables could otherwise offer a store for crash logs, and provoke the crash.
    "erst_disable hest_disable pstore.backend=none",
    // Built-in drivers that the host could start by offering a disk, a directory, a console or a keyboard.
    "initcall_blacklist=nvme_init,virtio_fs_init,virtio_console_init,i8042_init",
    "random.trust_cpu=on random.trust_bootloader=off rng_core.default_quality=0",
    // Not even root reaches raw memory, I/O ports or the firmware's variables.
    "lockdown=confidentiality efi=noruntime",
    // The host can inject interrupt 0x80, which would be a system call.
    "ia32_emulation=0",
    // On a busy host the kernel would take late timer interrupts for broken hardware.
    "no_timer_check",
    "cryptomgr.notests",
];

/// A cloud may need what this takes away.
const DIRECT: &[&str] = &[
    layout::DIRECT_BOOT,
    // The other built-in PCI drivers but virtio's: two for serial cards, one for PCIe ports, and Xen's.
    "initcall_blacklist=serial_pci_driver_init,pericom8250_pci_driver_init,pcie_portdrv_init,platform_driver_init",
    "8250.nr_uarts=2",
];

/// In the unified kernel image, which a cloud's firmware starts.
pub(super) fn for_disk() -> String {
    COMMON.join(" ")
}

/// For the image's own firmware.
pub(super) fn direct() -> String {
    [DIRECT, COMMON].concat().join(" ")
}
