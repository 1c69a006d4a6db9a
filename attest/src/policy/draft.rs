//! Writes a commented policy, so that nobody copies hashes by hand.

use crate::policy::image::{Covers, Image};
use crate::policy::product::{Product, Tcb};
use crate::policy::rules::VERSION;
use secmpi_wire::{Assurance, PublicKey};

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
    pub minimum_tcb: Vec<(Product, Tcb)>,
    pub vlek_providers: Vec<String>,
    pub vmpl: u32,
    pub bundle: Option<String>,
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
            minimum_tcb: Vec::new(),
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
        for (product, tcb) in other.minimum_tcb {
            match self.minimum_tcb.iter_mut().find(|(known, _)| *known == product) {
                Some((_, known)) => *known = known.lowest(tcb),
                None => self.minimum_tcb.push((product, tcb)),
            }
        }
        unite(&mut self.co_owners, other.co_owners);
        unite(&mut self.chips, other.chips);
        unite(&mut self.vlek_providers, other.vlek_providers);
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
        if self.images.iter().any(|image| !image.snp_measurements.is_empty()) {
            text += &self.snp();
        }
        text
    }

    fn snp(&self) -> String {
        let mut text =
            format!("\n[snp]\n# The privilege level at which reports are requested.\nvmpl = {}\n", self.vmpl);
        text += &list("vlek_providers", "Clouds whose own signing keys are accepted.", &self.vlek_providers);
        text += "# AMD's certificates and revocation list come from the host, from a file that `secmpi attest bundle`\n\
                 # writes, or from a key service, which is asked only if it is named here.\n";
        let settings =
            [("bundle", &self.bundle, "amd.pem"), ("key_service", &self.key_service, "https://kdsintf.amd.com")];
        text.extend(settings.map(|(key, value, example)| match value {
            Some(value) => format!("{key} = {}\n", quoted(value)),
            None => format!("# {key} = \"{example}\"\n"),
        }));
        text += "\n# Only products with minimum firmware versions are admitted. Later versions pass.\n";
        for (product, tcb) in &self.minimum_tcb {
            text += &format!("[snp.minimum_tcb.{}]\n", product.key());
            text.extend(tcb.components().map(|(name, version)| format!("{name} = {version}\n")));
        }
        if self.minimum_tcb.is_empty() {
            text += "# Take them from AMD's security bulletins, or from `secmpi attest inspect` on a host that is up to date.\n\
                     # [snp.minimum_tcb.genoa]\n# bootloader =\n# tee =\n# snp =\n# microcode =\n";
        }
        text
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
    for (index, value) in &image.pcrs {
        let holds = match index {
            0 | 2 => "firmware",
            4 => "boot loader and kernel",
            7 => "Secure Boot settings",
            8 | 12 => "boot parameters",
            9 => "initrd and command line",
            11 => "unified kernel image",
            _ => "platform",
        };
        text += &format!("pcrs.{index} = \"{}\" # {holds}\n", hex::encode(value));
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
