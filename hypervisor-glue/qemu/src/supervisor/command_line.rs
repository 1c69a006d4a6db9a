//! QEMU's arguments. Files are named relative to the node's directory, so none of the user's text needs quoting.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::ports::{AGENT_PORT, BLOCK};
use crate::files::{CMDLINE, DISK, FIRMWARE, HASHES, INITRD, KERNEL, SNAPSHOT};
use crate::offer::may_use;
use crate::spec::{Accelerator, Generation, Network, Security, Spec};

/// Bit 16 allows SMT and bit 17 must be set; debugging and migration agents are off (SEV-SNP firmware ABI, 4.3).
const SNP_POLICY: u32 = 0x3_0000;
/// Where the image's firmware reads its table of hashes.
const HASHES_ADDRESS: u32 = 0x81_0c00;
/// No device that the guest does not use.
const MACHINE: &str = "q35,vmport=off,smm=off,sata=off,smbus=off,i8042=off";

pub(super) struct Launch<'a> {
    pub(super) spec: &'a Spec,
    pub(super) index: u8,
    pub(super) agent: SocketAddr,
    /// Used under SEV-SNP, where QEMU hashes it.
    pub(super) cmdline: &'a str,
    pub(super) restore: bool,
    pub(super) monitor: RawFd,
    pub(super) console: RawFd,
    pub(super) reports: RawFd,
    pub(super) link: RawFd,
    pub(super) mtu: u32,
    pub(super) tpm: Option<RawFd>,
}

#[derive(Default)]
struct Arguments(Vec<String>);

impl Arguments {
    fn add(&mut self, option: &str, value: impl ToString) {
        self.0.extend([option.to_owned(), value.to_string()]);
    }
}

impl Launch<'_> {
    pub(super) fn arguments(&self) -> Vec<String> {
        let mut args = Arguments(vec!["-nodefaults".into(), "-no-user-config".into(), "-no-reboot".into()]);
        args.add("-name", self.spec.name(self.index));
        args.add("-display", "none");
        args.add("-accel", if self.spec.accelerator == Accelerator::Kvm { "kvm" } else { "tcg" });
        args.add("-smp", self.spec.vcpus);
        args.add("-m", format!("{}M", self.spec.memory_mib));
        // As ROM, and not as flash: the guest has nowhere to store code or variables.
        args.add("-bios", format!("../{FIRMWARE}"));
        // A guest that breaks into QEMU gains no privilege. Saving and restoring run `cat`, so spawning stays.
        args.add("-sandbox", "on,obsolete=deny,elevateprivileges=children,resourcecontrol=deny");
        match self.spec.security {
            Security::Tpm => self.measured_boot(&mut args),
            Security::Snp { host_data, processor } => self.confidential_boot(&mut args, &host_data, processor),
        }
        if !self.spec.from_disk {
            for name in [KERNEL, INITRD, CMDLINE] {
                args.add("-fw_cfg", format!("name=opt/secmpi/boot/{name},file=../{name}"));
            }
        }
        self.channels(&mut args);
        self.network(&mut args);
        if self.restore {
            args.add("-incoming", format!("exec:cat {SNAPSHOT}"));
        }
        args.0
    }

    fn measured_boot(&self, args: &mut Arguments) {
        args.add("-machine", MACHINE);
        // QEMU 7.2 emulates 256-bit VAES wrongly, and five levels of page tables slowly.
        args.add("-cpu", if self.spec.accelerator == Accelerator::Kvm { "host" } else { "max,vaes=off,la57=off" });
        if self.spec.from_disk {
            args.add("-drive", format!("if=none,id=image,format=raw,readonly=on,file=../{DISK}"));
            args.add("-device", "virtio-blk-pci,drive=image,bootindex=0");
            args.add("-boot", "menu=on,splash-time=0,strict=on");
        } else {
            args.add("-device", format!("loader,file=../{HASHES},addr={HASHES_ADDRESS:#x},force-raw=on"));
        }
        if let Some(fd) = self.tpm {
            args.add("-chardev", format!("socket,id=swtpm,fd={fd}"));
            args.add("-tpmdev", "emulator,id=tpm,chardev=swtpm");
            args.add("-device", "tpm-tis,tpmdev=tpm");
        }
    }

    fn confidential_boot(&self, args: &mut Arguments, host_data: &[u8; 32], processor: Generation) {
        args.add("-machine", format!("{MACHINE},memory-backend=ram,confidential-guest-support=snp"));
        args.add("-cpu", processor.model());
        args.add("-object", format!("memory-backend-memfd,id=ram,size={}M,share=on", self.spec.memory_mib));
        let launch = format!("policy={SNP_POLICY:#x},kernel-hashes=on,host-data={}", STANDARD.encode(host_data));
        args.add("-object", format!("sev-snp-guest,id=snp,cbitpos=51,reduced-phys-bits=1,{launch}"));
        // From these QEMU makes the table of hashes. The firmware reads the same files under names of its own.
        args.add("-kernel", format!("../{KERNEL}"));
        args.add("-initrd", format!("../{INITRD}"));
        args.add("-append", self.cmdline);
    }

    /// What the guest's init reads and writes.
    fn channels(&self, args: &mut Arguments) {
        for (id, fd) in [("monitor", self.monitor), ("console", self.console), ("reports", self.reports)] {
            args.add("-chardev", format!("socket,id={id},fd={fd}"));
        }
        args.add("-mon", "chardev=monitor,mode=control");
        args.add("-serial", "chardev:console");
        args.add("-serial", "chardev:reports");
        args.add("-device", "pvpanic");
        let place = match self.spec.network {
            Network::Passt => ("port", self.agent.port().to_string()),
            _ => ("address", self.spec.address(self.index).to_string()),
        };
        for (name, value) in [("name", self.spec.name(self.index)), place, ("owner", self.spec.owners.join("\n"))] {
            args.add("-fw_cfg", format!("name=opt/secmpi/{name},string={value}"));
        }
    }

    fn network(&self, args: &mut Arguments) {
        let mut device = "virtio-net-pci,romfile=,disable-legacy=on".to_owned();
        if self.spec.security != Security::Tpm {
            // The guest then moves packets through memory that it shares on purpose.
            device += ",iommu_platform=on";
        }
        // Behind passt the owner comes in as the other guests do.
        if self.spec.network != Network::Passt {
            // With `restrict` the guest reaches nothing, not even the host; only the owner's connections come in.
            let mut forward = format!("hostfwd=tcp:{}-:{AGENT_PORT}", self.agent);
            if self.spec.one_job.is_some() {
                // On the last port of its block, the guest's agent waits for the process that leads to the storage.
                let outside = SocketAddr::new(self.agent.ip(), self.agent.port() + BLOCK - 1);
                forward += &format!(",hostfwd=tcp:{outside}-:{}", AGENT_PORT + BLOCK - 1);
            }
            args.add("-netdev", format!("user,id=owner,restrict=on,ipv6=off,{forward}"));
            args.add("-device", format!("{device},netdev=owner"));
        }
        let backend = match self.spec.network {
            Network::Tap { .. } if self.spec.accelerator == Accelerator::Kvm && may_use("/dev/vhost-net") => {
                "tap,vhost=on"
            }
            Network::Tap { .. } => "tap",
            Network::Switch { .. } | Network::Passt => "socket",
        };
        let mac = self.spec.mac(self.index).map(|byte| format!("{byte:02x}")).join(":");
        args.add("-netdev", format!("{backend},id=link,fd={}", self.link));
        args.add("-device", format!("{device},netdev=link,mac={mac},host_mtu={}", self.mtu));
    }
}

#[cfg(test)]
#[path = "command_line_tests.rs"]
mod tests;
