//! Every real sample against what secmpi predicts and asks by default. The manual must list the same verdicts.
//!
//! No sample ran our image, so what names an image or an account is taken from the sample. Nothing else is.

use super::hardware::{Set, date, set, snp_sets};
use super::hardware_clouds::{google_quote, json};
use super::hardware_tdx::{azure_quote, converted, saved};
use super::*;
use crate::bytes::Hex;
use crate::verify::facts::Facts;
use crate::{Covers, Draft, GUEST_FIRMWARE, Image, Saved, Survey, Time, pcrs_of_every_image};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

const MANUAL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/guides/clouds.md");

struct Sample {
    name: String,
    saved: Saved,
    at: Time,
}

impl Sample {
    fn new(set: &Set, saved: Saved, at: Time) -> Self {
        Self { name: set.0.file_name().unwrap().to_string_lossy().into(), saved, at }
    }

    /// What its hardware signed, if that is genuine.
    fn facts(&self) -> Result<Facts> {
        let mut policy = Policy::parse("version = 1\ngoogle.projects = 'any'").unwrap();
        self.trust_its_authority(&mut policy);
        Ok(self.saved.facts(&policy, self.at)?.0)
    }

    /// The oldest of Google's samples is from before Google's present root, and its certificate is trusted by name.
    fn trust_its_authority(&self, policy: &mut Policy) {
        if self.name == "gcp-vtpm" {
            let authority = fs::read(set("gcp-vtpm").unwrap().0.join("tpm_ek_intermediate_2.crt")).unwrap();
            policy.0.tpm.provider_roots.add(&authority).unwrap();
        }
    }

    /// The policy that `cloud up` or `policy init --image` would write for its platform.
    fn default_draft(&self, facts: &Facts) -> Result<Draft> {
        Ok(match (&facts.snp, &facts.tdx, &facts.tpm, &facts.nitro) {
            (.., Some(document)) => Draft::for_aws(predicted(&document.pcrs), vec![document.instance().into()]),
            (None, None, Some(quoted), _) => {
                Draft::for_google(predicted(&quoted.pcrs), quoted.project.as_deref().unwrap_or("unknown"))
            }
            (Some(_), _, Some(quoted), _) => Draft::for_azure(predicted_on_azure(&quoted.pcrs)),
            (Some(genuine), _, None, _) => {
                let image = Image {
                    name: "guest".into(),
                    snp_covers: Some(Covers::Kernel),
                    snp_firmware: Some(GUEST_FIRMWARE.into()),
                    snp_measurements: vec![genuine.report.measurement().0],
                    ..Image::default()
                };
                Draft { images: vec![image], ..Draft::default() }
            }
            // For TDX a draft takes only the measurements and the platform's ID from the evidence.
            _ => {
                let mut draft = Survey { name: "guest".into(), ..Survey::default() }.saved(&self.saved, self.at)?;
                if let Some(quoted) = &facts.tpm {
                    let image = Image { pcrs: predicted_on_azure(&quoted.pcrs), ..draft.images.remove(0) };
                    draft.images = image.on_each_azure_firmware();
                }
                draft
            }
        })
    }

    /// `passes`, or the first check that refuses it.
    fn verdict(&self, adjust: impl Fn(&mut Policy)) -> String {
        let appraise = || {
            let mut policy = Policy::parse(&self.default_draft(&self.facts()?)?.to_toml())?;
            // No test asks a key service, and only one sample has a revocation list of its own day.
            policy.0.snp.key_service = None;
            policy.0.tdx.key_service = None;
            policy.0.google.key_service = None;
            policy.0.snp.require_crl = false;
            self.trust_its_authority(&mut policy);
            adjust(&mut policy);
            self.saved.verify(&policy, None, &[], self.at)
        };
        match appraise() {
            Ok(_) => "passes".into(),
            Err(Error::Refused(refusal)) => format!("`{}`", refusal.check),
            Err(error) => panic!("{}: {error}", self.name),
        }
    }
}

/// Our predictions, with the sample's own values in the PCRs that measure an image.
fn predicted<const N: usize>(sample: &[Hex<N>]) -> BTreeMap<u8, [u8; N]> {
    let mut pcrs = pcrs_of_every_image();
    pcrs.extend([4, 9, 11].map(|index| (index, sample[usize::from(index)].0)));
    pcrs
}

/// The system that all of Azure's samples ran extends PCR 12 itself, so they cannot test that prediction.
fn predicted_on_azure(sample: &[Hex<32>]) -> BTreeMap<u8, [u8; 32]> {
    assert!(sample[12].to_string().starts_with("f1a142c5"));
    let mut pcrs = predicted(sample);
    pcrs.insert(12, sample[12].0);
    pcrs
}

fn snp_samples() -> Option<Vec<Sample>> {
    let sample = |set: &Set| {
        let mut saved = set.report();
        if set.0.join("hcl-report.bin").exists() {
            saved = Saved { report: Some(set.0.join("hcl-report.bin")), quote: set.quote(None), ..saved };
        }
        Sample::new(set, saved, set.valid())
    };
    Some(snp_sets()?.iter().map(sample).collect())
}

fn other_samples(scratch: &Path) -> Vec<Sample> {
    let mut samples = Vec::new();
    let mut add = |name: &str, at: &str, files: &dyn Fn(&Set, &Path) -> Saved| {
        let set = set(name).unwrap();
        let directory = scratch.join(name);
        fs::create_dir(&directory).unwrap();
        samples.push(Sample::new(&set, files(&set, &directory), date(at)));
    };
    let report = |set: &Set, name| Saved { report: Some(set.0.join(name)), ..Saved::default() };
    add("aws-nitrotpm-1", "2026-02-03T11:00:00Z", &|set, _| report(set, "document.cbor"));
    add("aws-nitrotpm-2", "2026-02-02T08:00:00Z", &|set, _| report(set, "document.cbor"));
    add("gcp-vtpm", "2026-01-01", &|set, _| Saved {
        quote: set.quote(Some(set.0.join("ak-cert.der"))),
        ..Saved::default()
    });
    for (name, file) in [("gcp-vtpm-2026-snp", "amd"), ("gcp-vtpm-2026-tdx", "tdx")] {
        let fixture = format!("test-gcp-{file}-fixture.json");
        add(name, "2026-03-01", &|set, directory| google_quote(&json(&set.0.join(&fixture)), directory));
    }
    add("tdx-flashbots-azure-2026-06", "2026-06-09", &azure_quote);
    let googles_collateral = |directory: &Path| {
        converted(&set("tdx-flashbots-gcp").unwrap().0.join("gcp-tdx-collateral-1782809233226668671.yaml"), directory)
    };
    for (name, quote) in
        [("tdx-flashbots-gcp", "gcp-tdx-1782809233226668671"), ("tdx-google-cos-ccel", "cos-113-tdx-quote.dat")]
    {
        add(name, "2026-07-01", &|set, directory| saved(set.0.join(quote), googles_collateral(directory)));
    }
    add("tdx-google-spr", "2023-07-01", &|set, _| report(set, "tdx_prod_quote_SPR_E4.dat"));
    for (name, quote, at) in
        [("tdx-phala-v4", "tdx_quote", "2025-07-01"), ("tdx-phala-outdated", "tdx_quote_outdated", "2026-03-01")]
    {
        add(name, at, &|set, _| saved(set.0.join(quote), set.0.join(format!("{quote}_collateral.json"))));
    }
    samples
}

#[test]
fn the_manual_gives_the_verdict_of_the_default_policy_on_every_sample() {
    let Some(mut samples) = snp_samples() else { return };
    let scratch = tempfile::tempdir().unwrap();
    samples.extend(other_samples(scratch.path()));

    let entries = fs::read_dir(set("").unwrap().0).unwrap().map(|entry| entry.unwrap());
    let directories = entries.filter(|entry| entry.path().is_dir() && entry.file_name() != "amd-roots");
    let present: BTreeSet<String> = directories.map(|entry| entry.file_name().into_string().unwrap()).collect();
    assert_eq!(present, samples.iter().map(|sample| sample.name.clone()).collect());

    let manual = fs::read_to_string(MANUAL).unwrap();
    let mut unlisted = Vec::new();
    for sample in &samples {
        let verdict = sample.verdict(|_| {});
        let row = manual.lines().find(|line| line.contains(&format!("`{}`", sample.name))).unwrap_or_default();
        if !row.ends_with(&format!("| {verdict} |")) {
            unlisted.push((&sample.name, verdict));
        }
    }
    assert!(unlisted.is_empty(), "docs/guides/clouds.md lacks these verdicts: {unlisted:?}");
}

#[test]
fn only_their_old_firmware_keeps_azures_samples_out() {
    let samples = snp_samples().into_iter().flatten().filter(|sample| sample.name.starts_with("azure"));
    for sample in samples {
        let accept_any_firmware = |policy: &mut Policy| {
            for minimum in policy.0.snp.minimum_tcb_by_cpu.values_mut() {
                (minimum.snp, minimum.microcode, minimum.mitigations) = (0, 0, 0);
            }
        };
        assert_eq!(sample.verdict(accept_any_firmware), "passes", "{}", sample.name);
        let expect_another_driver = |policy: &mut Policy| {
            accept_any_firmware(policy);
            policy.0.images[0].pcrs.insert(2, [2; 32]);
        };
        assert_eq!(sample.verdict(expect_another_driver), "`pcr`", "{}", sample.name);
    }
}
