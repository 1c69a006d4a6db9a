//! Quotes that real TDX platforms signed, with Intel's collateral of their day.

use super::hardware::{Set, date, set};
use super::*;
use crate::bytes::{Bytes, Hex};
use crate::evidence::{IntelCollateral, TdxEvidence};
use crate::verify::tdx::TrustDomain;
use crate::{Covers, Saved, SavedQuote, Survey};
use secmpi_wire::Assurance;
use serde_json::{Value, value::RawValue};
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use yaml_rust2::{Yaml, YamlLoader};

fn yaml(path: &Path) -> Yaml {
    YamlLoader::load_from_str(&fs::read_to_string(path).unwrap()).unwrap().remove(0)
}

/// The same collateral in JSON.
pub fn converted(path: &Path, directory: &Path) -> PathBuf {
    let fields = yaml(path)
        .into_hash()
        .unwrap()
        .into_iter()
        .map(|(key, value)| (key.into_string().unwrap(), value.into_string()));
    let json = directory.join("collateral.json");
    fs::write(&json, serde_json::to_vec(&fields.collect::<HashMap<_, _>>()).unwrap()).unwrap();
    json
}

pub fn saved(report: PathBuf, collateral: PathBuf) -> Saved {
    Saved { report: Some(report), certificates: vec![collateral], ..Saved::default() }
}

fn inspect(saved: &Saved, at: &str) -> Result<Value> {
    saved.inspect(date(at)).map(|inspection| serde_json::to_value(inspection).unwrap())
}

fn draft(saved: &Saved, at: &str) -> Policy {
    Policy::parse(&Survey { name: "real".into(), ..Survey::default() }.saved(saved, date(at)).unwrap().to_toml())
        .unwrap()
}

#[test]
fn version_4_quotes_pass_their_own_drafts_while_their_collateral_is_fresh() {
    let (Some(phala), Some(google)) = (set("tdx-phala-v4"), set("tdx-flashbots-gcp")) else { return };
    let directory = tempfile::tempdir().unwrap();
    let collateral = converted(&google.0.join("gcp-tdx-collateral-1782809233226668671.yaml"), directory.path());
    let phala = saved(phala.0.join("tdx_quote"), phala.0.join("tdx_quote_collateral.json"));
    let google = saved(google.0.join("gcp-tdx-1782809233226668671"), collateral);
    for (saved, at, later, mrtd) in
        [(&phala, "2025-07-01", "2025-07-20", "91eb2b44"), (&google, "2026-07-01", "2026-07-31", "9bf86e62")]
    {
        let (fields, policy) = (inspect(saved, at).unwrap(), draft(saved, at));
        assert!(
            fields["measurement"].as_str().unwrap().starts_with(mrtd) && fields["tcb_status"] == "UpToDate",
            "{fields}"
        );
        let nonce = hex::decode(fields["report_data"].as_str().unwrap()).unwrap();
        assert_eq!(saved.verify(&policy, Some(&nonce), &[], date(at)).unwrap().assurance(), Assurance::Measured);
        refused(saved.verify(&policy, Some(b"another"), &[], date(at)), Check::Binding, "report data");
        refused(saved.verify(&policy, None, &owners(), date(at)), Check::Owner, "MRCONFIGID");
        refused(inspect(saved, later), Check::Validity, "expired at");
    }
    refused(inspect(&Saved { certificates: google.certificates, ..phala }, "2026-07-01"), Check::Certificate, "Fmspc");
}

/// The directory of samples in the source of `dcap-qvl`, which Cargo has unpacked to build it.
fn samples_of_dcap_qvl() -> Option<PathBuf> {
    let usual_home = || Some(std::env::home_dir()?.join(".cargo"));
    let cargo_home = std::env::var_os("CARGO_HOME").map(PathBuf::from).or_else(usual_home)?;
    let registries = fs::read_dir(cargo_home.join("registry/src")).ok()?;
    registries.flatten().map(|registry| registry.path().join("dcap-qvl-0.7.1/sample")).find(|path| path.is_dir())
}

#[test]
fn a_version_5_quote_passes_its_own_draft() {
    let Some(samples) = samples_of_dcap_qvl().or_else(|| skip("Cargo has not unpacked dcap-qvl 0.7.1")) else { return };
    let saved = saved(samples.join("tdx_quote_td15ex"), samples.join("tdx_quote_td15ex_collateral.json"));
    let at = "2026-10-15";
    let fields = inspect(&saved, at).unwrap();
    assert!(fields["quote_version"] == 5 && fields["tcb_status"] == "UpToDate", "{fields}");
    let mut policy = draft(&saved, at);
    policy.0.tdx.key_service = None;
    assert_eq!(saved.verify(&policy, None, &[], date(at)).unwrap().assurance(), Assurance::Measured);
    refused(inspect(&saved, "2026-11-08"), Check::Validity, "expired at");
}

#[test]
fn changing_a_signed_byte_of_a_quote_makes_it_fail() {
    let Some(set) = set("tdx-phala-v4") else { return };
    let collateral = serde_json::from_slice(&fs::read(set.0.join("tdx_quote_collateral.json")).unwrap()).ok();
    let quote = Bytes(fs::read(set.0.join("tdx_quote")).unwrap());
    let (evidence, policy) =
        (TdxEvidence { quote, event_log: Bytes::default(), collateral }, Policy::builtin(Assurance::Measured));
    TrustDomain::verify(&evidence, &policy.0, date("2025-07-01")).unwrap();
    // Header and body; signature and key; the quoting enclave's report and its signature.
    for offset in (0..632).chain(636..764).chain(770..1218).step_by(7) {
        let mut changed = evidence.clone();
        changed.quote.0[offset] ^= 1 << (offset % 8);
        assert!(TrustDomain::verify(&changed, &policy.0, date("2025-07-01")).is_err(), "byte {offset}");
    }
}

#[test]
fn platforms_below_every_level_that_intel_lists_are_refused() {
    let (Some(outdated), Some(early), Some(chains)) =
        (set("tdx-phala-outdated"), set("tdx-google-spr"), set("tdx-phala-v4"))
    else {
        return;
    };
    let version_5 = saved(outdated.0.join("tdx_quote_outdated"), outdated.0.join("tdx_quote_outdated_collateral.json"));
    refused(inspect(&version_5, "2026-03-01"), Check::Tcb, "No matching TCB level");

    // This set lacks the chain of Intel's signing key. Another set has that key, but in a certificate of a later date.
    let read = |name| fs::read(early.0.join(name)).unwrap();
    let signed = |name, member| {
        let answer = read(name);
        let members: HashMap<&str, &RawValue> = serde_json::from_slice(&answer).unwrap();
        (members[member].get().to_owned(), serde_json::from_str(members["signature"].get()).unwrap())
    };
    let mut set: IntelCollateral =
        serde_json::from_slice(&fs::read(chains.0.join("tdx_quote_collateral.json")).unwrap()).unwrap();
    (set.tcb_info, set.tcb_info_signature) = signed("sample_tcbInfo_response", "tcbInfo");
    (set.qe_identity, set.qe_identity_signature) = signed("sample_qeIdentity_response", "enclaveIdentity");
    (set.pck_crl, set.root_ca_crl) = (Bytes(read("pckcrl")), Bytes(read("rootcrl.der")));
    let (quote, rules) = (Bytes(read("tdx_prod_quote_SPR_E4.dat")), Policy::builtin(Assurance::Measured).0);
    assert!(set.is_intels(&rules) && set.family() == crate::verify::tdx::collateral::Family::of(&quote).ok());
    let evidence = TdxEvidence { quote, event_log: Bytes::default(), collateral: Some(set) };
    refused(
        TrustDomain::verify(&evidence, &rules, date("2023-07-01")).map_err(Error::from),
        Check::Validity,
        "NotValidYet",
    );
}

#[test]
fn a_real_event_log_replays_to_its_quotes_registers() {
    let (Some(cos), Some(google)) = (set("tdx-google-cos-ccel"), set("tdx-flashbots-gcp")) else { return };
    let (quote, directory) = (cos.0.join("cos-113-tdx-quote.dat"), tempfile::tempdir().unwrap());
    refused(
        inspect(&Saved { report: Some(quote.clone()), ..Saved::default() }, "2024-08-01"),
        Check::Chain,
        "--collateral",
    );
    let collateral = converted(&google.0.join("gcp-tdx-collateral-1782809233226668671.yaml"), directory.path());
    let with_log = |quote| Saved { event_log: Some(cos.0.join("ccel_data.dat")), ..saved(quote, collateral.clone()) };
    refused(
        inspect(&with_log(google.0.join("gcp-tdx-1782809233226668671")), "2026-07-01"),
        Check::EventLog,
        "for RTMR 0",
    );
    // By the collateral of two years later, its firmware is old.
    let verdict = with_log(quote.clone()).facts(&Policy::builtin(Assurance::Measured), date("2026-07-01"));
    refused(verdict.and_then(|(facts, _)| Ok(facts.tdx.unwrap().check(&Default::default(), false)?)), Check::Tcb, "");

    let bytes = fs::read(quote).unwrap();
    let rtmrs = [0, 1, 2, 3].map(|index| Hex(*bytes[48 + 328 + 48 * index..].first_chunk().unwrap()));
    crate::verify::tpm::event_log::check_rtmrs(&fs::read(cos.0.join("ccel_data.dat")).unwrap(), &rtmrs).unwrap();
}

/// Writes the parts of Azure's sample as files.
pub fn azure_quote(set: &Set, directory: &Path) -> Saved {
    let all = yaml(&set.0.join("azure-tdx-with-ak-intermediates-1780922561.yaml"));
    fn bytes(item: &Yaml) -> Vec<u8> {
        match item {
            Yaml::String(base64) => base64.clone().into(),
            Yaml::Integer(byte) => vec![*byte as u8],
            list => list.as_vec().unwrap().iter().flat_map(bytes).collect(),
        }
    }
    let write = |parent: &Yaml, name: &str| {
        fs::write(directory.join(name), bytes(&parent[name])).unwrap();
        directory.join(name)
    };
    let [message, signature, pcrs] =
        ["message", "signature", "pcrs"].map(|name| write(&all["tpm_attestation"]["quote"], name));
    let collateral = converted(&set.0.join("azure-collateral-with-ak-intermediates-1780922561.yaml"), directory);
    Saved {
        hcl_report: Some(write(&all, "hcl_report_base64")),
        quote: Some(SavedQuote { message, signature, pcrs, certificate: None }),
        ..saved(write(&all, "tdx_quote_base64"), collateral)
    }
}

#[test]
fn azures_quote_binds_its_vtpm_and_is_confidential() {
    let Some(set) = set("tdx-flashbots-azure-2026-06") else { return };
    let (directory, at) = (tempfile::tempdir().unwrap(), "2026-06-09");
    let saved = azure_quote(&set, directory.path());
    let mut policy = draft(&saved, at);
    policy.0.azure.allow_persisted_tpm = false;
    assert_eq!(policy.images()[0].covers(), Some(Covers::Paravisor));
    assert_eq!(saved.verify(&policy, Some(&[0; 32]), &[], date(at)).unwrap().assurance(), Assurance::Confidential);
    fails(Saved { report: saved.hcl_report.clone(), ..saved }.inspect(date(at)), "pass it as --hcl-report");
}
