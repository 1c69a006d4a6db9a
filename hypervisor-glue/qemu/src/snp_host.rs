//! Whether a host can start SEV-SNP guests, and the fix for each thing that it lacks.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::Command;

use serde::{Deserialize, Serialize};

use crate::snp_firmware;
use crate::spec::Generation;

/// The first Linux whose KVM runs SEV-SNP guests.
const FIRST_KERNEL: (u32, u32) = (6, 11);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostCheck {
    pub name: String,
    pub finding: String,
    /// Only a check that failed has one.
    pub fix: Option<String>,
}

/// What a policy needs to know of a host's firmware.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HostFirmware {
    /// Family, model and stepping.
    pub cpuid: [u8; 3],
    pub reported_tcb: [u8; 8],
}

/// What was found on a host.
pub(crate) struct SnpHost {
    cpuinfo: String,
    kernel: String,
    /// The parameter `sev_snp`, if kvm_amd is loaded and has it.
    module_option: Option<String>,
    kvm: io::Result<()>,
    /// Opening `/dev/sev`, and then asking it for the firmware's versions.
    sev: io::Result<io::Result<[u8; 8]>>,
    qemu: io::Result<Qemu>,
}

/// What QEMU prints for `--version`, `-object help` and `-cpu help`.
struct Qemu {
    version: String,
    objects: String,
    models: String,
}

impl Qemu {
    fn ask(program: &Path) -> io::Result<Self> {
        let output = |arguments: &[&str]| -> io::Result<String> {
            let output = Command::new(program).args(arguments).output()?;
            Ok(String::from_utf8_lossy(&output.stdout).into_owned())
        };
        let version = output(&["--version"])?.lines().next().unwrap_or("QEMU").to_owned();
        Ok(Self { version, objects: output(&["-object", "help"])?, models: output(&["-cpu", "help"])? })
    }
}

fn has_word(text: &str, wanted: &str) -> bool {
    text.split_whitespace().any(|word| word == wanted)
}

/// A check's finding, or its finding and its fix.
type Outcome = Result<String, (String, &'static str)>;

impl SnpHost {
    pub fn examine(qemu: &Path) -> Self {
        let open = |device| File::options().read(true).write(true).open(device);
        Self {
            cpuinfo: fs::read_to_string("/proc/cpuinfo").unwrap_or_default(),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            module_option: fs::read_to_string("/sys/module/kvm_amd/parameters/sev_snp").ok(),
            kvm: open("/dev/kvm").map(drop),
            sev: open("/dev/sev").map(|device| snp_firmware::reported_tcb(&device)),
            qemu: Qemu::ask(qemu),
        }
    }

    pub fn is_enabled_in_kvm(&self) -> bool {
        self.module_option.as_deref().is_some_and(|option| option.trim() == "Y")
    }

    /// The model for its guests: the host's own generation, or the latest before it that its QEMU knows.
    pub fn best_model(&self) -> Option<Generation> {
        let own = self.generation()?;
        let models = &self.qemu.as_ref().ok()?.models;
        let is_usable = |generation: &Generation| *generation <= own && has_word(models, generation.model());
        [Generation::Turin, Generation::Genoa, Generation::Milan].into_iter().find(is_usable)
    }

    pub fn firmware(&self) -> Option<HostFirmware> {
        let Ok(Ok(reported_tcb)) = self.sev else { return None };
        Some(HostFirmware { cpuid: self.cpuid()?, reported_tcb })
    }

    /// In the order in which to mend them, since one failure often causes the later ones.
    pub fn checks(&self) -> Vec<HostCheck> {
        let outcomes = [
            ("processor", self.check_processor()),
            ("kernel", self.check_kernel()),
            ("bios", self.check_bios()),
            ("kvm_amd", self.check_module()),
            ("/dev/kvm", self.check_kvm()),
            ("/dev/sev", self.check_sev()),
            ("qemu", self.check_qemu()),
        ];
        let check = |(name, outcome): (&str, Outcome)| match outcome {
            Ok(finding) => HostCheck { name: name.into(), finding, fix: None },
            Err((finding, fix)) => HostCheck { name: name.into(), finding, fix: Some(fix.into()) },
        };
        outcomes.map(check).into()
    }

    /// A field of the first processor in `/proc/cpuinfo`.
    fn field(&self, name: &str) -> &str {
        let mut fields = self.cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
    }

    fn cpuid(&self) -> Option<[u8; 3]> {
        let number = |name| self.field(name).parse().ok();
        Some([number("cpu family")?, number("model")?, number("stepping")?])
    }

    fn generation(&self) -> Option<Generation> {
        if self.field("vendor_id") != "AuthenticAMD" {
            return None;
        }
        match self.cpuid()? {
            [0x19, 0x00..=0x0f, _] => Some(Generation::Milan),
            [0x19, 0x10..=0x1f | 0xa0..=0xaf, _] => Some(Generation::Genoa),
            [0x1a, 0x00..=0x1f, _] => Some(Generation::Turin),
            _ => None,
        }
    }

    fn check_processor(&self) -> Outcome {
        let name = self.field("model name");
        if self.generation().is_none() {
            let fix = "use a host with an AMD EPYC of the series 7003, 8004, 9004 or 9005";
            return Err((format!("\"{name}\" is not a Milan, Genoa or Turin processor"), fix));
        }
        if has_word(self.field("flags"), "hypervisor") {
            return Err(("the host is itself a virtual machine".into(), "use a bare-metal host, or `secmpi cloud up`"));
        }
        Ok(name.into())
    }

    fn check_kernel(&self) -> Outcome {
        let mut numbers = self.kernel.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
        let version = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
        // A distribution may have added SEV-SNP to an older kernel.
        if version >= FIRST_KERNEL || self.is_enabled_in_kvm() {
            return Ok(format!("Linux {}", self.kernel));
        }
        let fix = "install Linux 6.11 or later; for Debian 12, bookworm-backports has one";
        Err((format!("Linux {} cannot run SEV-SNP guests", self.kernel), fix))
    }

    /// Linux clears the processor's flag unless the BIOS has turned SEV-SNP on and reserved its table of pages.
    fn check_bios(&self) -> Outcome {
        if self.is_enabled_in_kvm() || has_word(self.field("flags"), "sev_snp") {
            return Ok("SEV-SNP is turned on".into());
        }
        let fix = "in the BIOS, enable SMEE, SEV-SNP, SNP memory (RMP table) coverage and the IOMMU, and set the SEV-ES \
                   ASID space limit above 1; boot without iommu=pt. `dmesg | grep -i sev` shows what Linux found";
        Err(("Linux does not show the processor's flag sev_snp".into(), fix))
    }

    fn check_module(&self) -> Outcome {
        if self.is_enabled_in_kvm() {
            return Ok("KVM offers SEV-SNP".into());
        }
        let finding = match self.module_option {
            Some(_) => "the module's option sev_snp is off",
            None => "the module is not loaded, or has no option sev_snp",
        };
        let fix = "put `options kvm_amd sev=1 sev_es=1 sev_snp=1` in /etc/modprobe.d/kvm.conf, and load kvm_amd again";
        Err((finding.into(), fix))
    }

    fn check_kvm(&self) -> Outcome {
        let Err(error) = &self.kvm else { return Ok("you may use KVM".into()) };
        let fix = match error.kind() {
            io::ErrorKind::PermissionDenied => "join the group kvm, with `usermod -aG kvm USER`, and log in again",
            _ => "enable SVM in the BIOS, and load the module kvm_amd",
        };
        Err((format!("cannot open it: {error}"), fix))
    }

    fn check_sev(&self) -> Outcome {
        match &self.sev {
            Ok(Ok(_)) => Ok("the secure processor answers".into()),
            Ok(Err(error)) => {
                let fix =
                    "update the BIOS, or the SEV firmware in /lib/firmware/amd; `dmesg | grep -i sev` shows the cause";
                Err((format!("the secure processor gives no SEV-SNP status: {error}"), fix))
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                let fix = "put `KERNEL==\"sev\", GROUP=\"kvm\", MODE=\"0660\"` in /etc/udev/rules.d/71-sev.rules, run \
                           `udevadm trigger`, and join the group kvm";
                Err((format!("cannot open it: {error}"), fix))
            }
            Err(error) => Err((format!("cannot open it: {error}"), "enable SEV in the BIOS, and load the module ccp")),
        }
    }

    fn check_qemu(&self) -> Outcome {
        let fix = "install QEMU 9.1 or later, or name one with --qemu; for Debian 12, bookworm-backports has one";
        let qemu = self.qemu.as_ref().map_err(|error| (format!("cannot run it: {error}"), fix))?;
        if !has_word(&qemu.objects, "sev-snp-guest") {
            return Err((format!("{} has no sev-snp-guest", qemu.version), fix));
        }
        let oldest_model = Generation::Milan.model();
        if !has_word(&qemu.models, oldest_model) {
            return Err((format!("{} has no processor model {oldest_model}", qemu.version), fix));
        }
        Ok(qemu.version.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODELS: &str = "  EPYC-Genoa-v1  AMD EPYC-Genoa Processor\n  EPYC-Milan-v2  AMD EPYC-Milan-v2 Processor\n";

    fn cpuinfo(family: u8, model: u8, flags: &str) -> String {
        format!(
            "vendor_id\t: AuthenticAMD\ncpu family\t: {family}\nmodel name\t: AMD EPYC\nmodel\t\t: {model}\n\
             stepping\t: 1\nflags\t\t: {flags}\n"
        )
    }

    fn qemu(objects: &str, models: &str) -> io::Result<Qemu> {
        Ok(Qemu { version: "QEMU".into(), objects: objects.into(), models: models.into() })
    }

    fn sound() -> SnpHost {
        SnpHost {
            cpuinfo: cpuinfo(25, 17, "sev sev_es sev_snp"),
            kernel: "6.12.43+deb12-amd64".into(),
            module_option: Some("Y\n".into()),
            kvm: Ok(()),
            sev: Ok(Ok([10, 0, 0, 0, 0, 0, 28, 86])),
            qemu: qemu("  sev-guest\n  sev-snp-guest\n", MODELS),
        }
    }

    #[test]
    fn each_fault_is_the_first_failure_and_has_its_fix() {
        assert!(sound().checks().iter().all(|check| check.fix.is_none()));
        assert_eq!(sound().firmware().unwrap().cpuid, [0x19, 0x11, 1]);
        let denied = || io::Error::from(io::ErrorKind::PermissionDenied);
        let off = || SnpHost { module_option: Some("N\n".into()), ..sound() };
        for (host, name, words) in [
            (SnpHost { cpuinfo: cpuinfo(23, 49, "sev sev_es"), ..off() }, "processor", "7003"),
            (SnpHost { cpuinfo: cpuinfo(25, 1, "hypervisor"), ..off() }, "processor", "bare-metal"),
            (SnpHost { kernel: "6.1.0-40-amd64".into(), ..off() }, "kernel", "6.11"),
            (SnpHost { cpuinfo: cpuinfo(25, 17, "sev sev_es"), ..off() }, "bios", "RMP"),
            (off(), "kvm_amd", "sev_snp=1"),
            (SnpHost { kvm: Err(denied()), ..sound() }, "/dev/kvm", "usermod"),
            (SnpHost { sev: Err(denied()), ..sound() }, "/dev/sev", "udev"),
            (SnpHost { sev: Err(io::ErrorKind::NotFound.into()), ..sound() }, "/dev/sev", "ccp"),
            (SnpHost { sev: Ok(Err(io::ErrorKind::InvalidInput.into())), ..sound() }, "/dev/sev", "SEV firmware"),
            (SnpHost { qemu: qemu("  sev-guest\n", MODELS), ..sound() }, "qemu", "9.1"),
            (SnpHost { qemu: qemu("  sev-snp-guest\n", "EPYC-Milan-v1"), ..sound() }, "qemu", "9.1"),
        ] {
            let failure = host.checks().into_iter().find(|check| check.fix.is_some()).unwrap();
            assert!(failure.name == name && failure.fix.as_ref().unwrap().contains(words), "{failure:?}");
        }
    }

    #[test]
    fn a_guest_gets_its_hosts_generation_as_far_as_qemu_knows_it() {
        let newer = &format!("{MODELS}  EPYC-Turin-v1  AMD EPYC-Turin Processor\n");
        for (family, model, models, expected) in [
            (25, 1, &**newer, Some(Generation::Milan)),
            (25, 17, newer, Some(Generation::Genoa)),
            (25, 160, newer, Some(Generation::Genoa)),
            (26, 2, newer, Some(Generation::Turin)),
            (26, 2, MODELS, Some(Generation::Genoa)),
            (25, 1, "EPYC-Milan-v1", None),
        ] {
            let host = SnpHost { cpuinfo: cpuinfo(family, model, ""), qemu: qemu("", models), ..sound() };
            assert_eq!(host.best_model(), expected);
        }
    }
}
