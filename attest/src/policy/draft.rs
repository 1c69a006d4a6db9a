//! Writes a commented policy, so that nobody copies hashes by hand.

use crate::policy::bulletins::{Floor, SOURCES};
use crate::policy::image::{Covers, Image};
use crate::policy::rules::VERSION;
use secmpi_wire::{Assurance, PublicKey};

pub(crate) const AMD_KEY_SERVICE: &str = "https://kdsintf.amd.com";
pub(crate) const INTEL_KEY_SERVICE: &str = "https://api.trustedservices.intel.com";
pub(crate) const GOOGLE_KEY_SERVICE: &str = "https://storage.googleapis.com";

/// The contents of a new policy.
#[derive(Clone, Debug)]
pub struct Draft {
    pub minimum: Assurance,
    pub images: Vec<Image>,
    pub co_owners: Vec<PublicKey>,
    /// This and the next two hold PEM, or paths relative to the policy.
    pub roots: Vec<String>,
    pub provider_roots: Vec<String>,
    pub simulated_roots: Vec<String>,
    /// The IDs of TPMs, in hex.
    pub chips: Vec<String>,
    /// The PPIDs of TDX platforms, in hex.
    pub tdx_chips: Vec<String>,
    pub google_projects: Vec<String>,
    pub aws_instances: Vec<String>,
    /// By default, what AMD's bulletins ask of each processor.
    pub minimum_tcb: Vec<Floor>,
    pub vlek_providers: Vec<String>,
    pub vmpl: u32,
    pub bundle: Option<String>,
    /// Without this and a bundle, each vendor's own.
    pub key_service: Option<String>,
}

impl Default for Draft {
    fn default() -> Self {
        Self {
            minimum: Assurance::Confidential,
            images: Vec::new(),
            co_owners: Vec::new(),
            roots: Vec::new(),
            provider_roots: Vec::new(),
            simulated_roots: Vec::new(),
            chips: Vec::new(),
            tdx_chips: Vec::new(),
            google_projects: Vec::new(),
            aws_instances: Vec::new(),
            minimum_tcb: Floor::of_bulletins(),
            vlek_providers: Vec::new(),
            vmpl: 0,
            bundle: None,
            key_service: None,
        }
    }
}

impl Draft {
    /// Also admits what the draft from another node of the same survey admits.
    pub fn merge(&mut self, other: Self) {
        self.minimum = self.minimum.min(other.minimum);
        for image in other.images {
            if !self.images.iter().any(|known| *known == Image { name: known.name.clone(), ..image.clone() }) {
                self.images.push(Image { name: format!("{} {}", image.name, self.images.len() + 1), ..image });
            }
        }
        other.minimum_tcb.into_iter().for_each(|floor| self.admit_firmware(floor));
        unite(&mut self.co_owners, other.co_owners);
        unite(&mut self.chips, other.chips);
        unite(&mut self.tdx_chips, other.tdx_chips);
        unite(&mut self.google_projects, other.google_projects);
        unite(&mut self.aws_instances, other.aws_instances);
        unite(&mut self.vlek_providers, other.vlek_providers);
    }

    /// Lowers the minimum for one processor, if need be, so that this firmware passes.
    pub(crate) fn admit_firmware(&mut self, floor: Floor) {
        match self.minimum_tcb.iter_mut().find(|known| (known.product, known.cpu) == (floor.product, floor.cpu)) {
            Some(known) => *known = known.lowest(floor),
            None => self.minimum_tcb.push(floor),
        }
    }

    pub fn to_toml(&self) -> String {
        let mut text =
            format!("# A secmpi policy. After editing it, run `secmpi policy check` on it.\nversion = {VERSION}\n");
        text += "\n# The lowest level accepted: confidential, measured, simulated or unattested.\n";
        text += &format!("minimum = \"{}\"\n", self.minimum);
        text += &list("co_owners", "Keys that a node may obey besides that of the job's owner.", &self.co_owners);
        text += "\n# A node must match one image. Add another to roll out an update.";
        text.extend(self.images.iter().map(image));
        if self.images.iter().any(|image| !image.pcrs.is_empty()) {
            text += "\n[tpm]\n";
            text += &list("roots", "Makers of hardware TPMs: their endorsement authorities.", &self.roots);
            text += &list("provider_roots", "Clouds that certify attestation keys.", &self.provider_roots);
            text += &list("simulated_roots", "Software TPMs, never above `simulated`.", &self.simulated_roots);
            text += &list("chips", "The only TPMs of those makers and clouds that are accepted.", &self.chips);
        }
        if self.images.iter().any(|image| image.snp_covers.is_some()) {
            text += &self.snp();
        }
        if self.images.iter().any(|image| image.tdx.is_some()) {
            text += "\n[tdx]\n# Intel's verdicts on a platform's firmware that are accepted.\ntcb_statuses = [\"UpToDate\"]\n";
            text += &list("chips", "The only platforms that are accepted.", &self.tdx_chips);
            text += &self.sources(INTEL_KEY_SERVICE);
        }
        if !self.google_projects.is_empty() {
            text += "\n[google]\n";
            text += &list("projects", "The vTPMs of these projects are accepted.", &self.google_projects);
            text += "# Where Google keeps its authorities' certificates.\n";
            text += &format!("key_service = {}\n", quoted(self.key_service.as_deref().unwrap_or(GOOGLE_KEY_SERVICE)));
        }
        if self.images.iter().any(|image| !image.nitro_pcrs.is_empty()) {
            text += "\n[aws]\n";
            text += &list("instances", "The only instances that are accepted.", &self.aws_instances);
        }
        text
    }

    fn snp(&self) -> String {
        let mut text =
            format!("\n[snp]\n# The privilege level at which reports are requested.\nvmpl = {}\n", self.vmpl);
        text += &list("vlek_providers", "Clouds whose own signing keys are accepted.", &self.vlek_providers);
        text += &self.sources(AMD_KEY_SERVICE);
        text += "\n# Only processors with minimum firmware versions are admitted. Later versions pass. The versions are those of\n";
        text += &format!("# {SOURCES}.\n");
        for floor in &self.minimum_tcb {
            let table = match floor.cpu {
                Some(cpu) => format!("minimum_tcb_by_cpu.{}", hex::encode(cpu)),
                None => format!("minimum_tcb.{}", floor.product.key()),
            };
            let origin =
                if Floor::of_bulletins().contains(floor) { "" } else { ", NOT by the bulletins but as a node had it" };
            text += &format!("[snp.{table}] # {}{origin}\n", floor.name());
            text.extend(floor.tcb.components().map(|(name, version)| format!("{name} = {version}\n")));
            text += &format!("mitigations = {:#b}\n", floor.mitigations);
        }
        text
    }

    fn sources(&self, vendors: &str) -> String {
        let setting = |key, value: Option<&str>, example| match value {
            Some(value) => format!("{key} = {}\n", quoted(value)),
            None => format!("# {key} = \"{example}\"\n"),
        };
        let service = self.key_service.as_deref().or(self.bundle.is_none().then_some(vendors));
        "# The vendor's certificates and lists come from a file that `secmpi attest bundle` writes, or from a key\n\
         # service, which is asked only if it is named here.\n"
            .to_owned()
            + &setting("bundle", self.bundle.as_deref(), "bundle.pem")
            + &setting("key_service", service, vendors)
    }
}

fn unite<T: PartialEq>(items: &mut Vec<T>, mut more: Vec<T>) {
    more.retain(|item| !items.contains(item));
    items.extend(more);
}

fn image(image: &Image) -> String {
    let mut text = format!("\n[[image]]\nname = {}\n", quoted(&image.name));
    text += match image.snp_covers {
        Some(Covers::Kernel) => "snp_covers = \"kernel\" # with the firmware, initrd and command line\n",
        Some(Covers::Firmware) => "snp_covers = \"firmware\" # alone, so this image is never confidential\n",
        Some(Covers::Paravisor) => "snp_covers = \"paravisor\" # which holds the vTPM that measures the rest\n",
        None => "",
    };
    if let Some(firmware) = &image.snp_firmware {
        text += &format!("snp_firmware = {} # which runs no code of the host's\n", quoted(firmware));
    }
    if !image.snp_measurements.is_empty() {
        let measurements: Vec<String> = image.snp_measurements.iter().map(hex::encode).collect();
        text += &list("snp_measurements", "One for each number and type of vCPUs.", &measurements);
    }
    if image.any_signed_paravisor {
        text += "any_signed_paravisor = true # by Microsoft's ID key, so that its updates pass\n";
    }
    if let Some(tdx) = &image.tdx {
        text += &format!("tdx_covers = \"{}\"\n", format!("{:?}", tdx.covers).to_lowercase());
        text += &list("tdx_measurements", "Values of MRTD.", &Vec::from_iter(tdx.measurements.iter().map(hex::encode)));
        text.extend(tdx.rtmrs.iter().map(|(index, value)| format!("rtmrs.{index} = \"{}\"\n", hex::encode(value))));
    }
    let pcrs = image.pcrs.iter().map(|(index, value)| ("pcrs", index, &value[..]));
    for (key, index, value) in
        pcrs.chain(image.nitro_pcrs.iter().map(|(index, value)| ("nitro_pcrs", index, &value[..])))
    {
        let holds = match index {
            0 | 2 => "firmware",
            4 => "boot loader and kernel",
            7 => "Secure Boot settings",
            8 | 12 => "boot parameters",
            9 => "initrd and command line",
            11 => "unified kernel image",
            _ => "platform",
        };
        text += &format!("{key}.{index} = \"{}\" # {holds}\n", hex::encode(value));
    }
    text
}

/// A commented list, itself a comment while it is empty.
fn list(key: &str, comment: &str, items: &[impl ToString]) -> String {
    if items.is_empty() {
        return format!("# {comment}\n# {key} = [\"...\"]\n");
    }
    let lines: String = items.iter().map(|item| format!("    {},\n", quoted(&item.to_string()))).collect();
    format!("# {comment}\n{key} = [\n{lines}]\n")
}

fn quoted(text: &str) -> String {
    toml::Value::from(text).to_string()
}
