//! Documents that AWS's NitroTPM signed, and recent quotes of Google's vTPM.

use super::hardware::{date, set};
use super::mock::{Mock, requests};
use super::*;
use crate::bytes::Bytes;
use crate::policy::list::Allowed;
use crate::service::vendor::Vendor;
use crate::verify::nitro::Document;
use crate::{Saved, SavedQuote, Survey, x509};
use secmpi_wire::Assurance;
use serde_json::Value;
use std::fs;
use std::path::Path;

pub fn json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Writes the parts of a fixture of Google's vTPM as files.
pub fn google_quote(fixture: &Value, directory: &Path) -> Saved {
    let write = |name: &str, text: &str| {
        fs::write(directory.join(name), text).unwrap();
        directory.join(name)
    };
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let pcrs: String = (0..24).map(|index| text(&fixture["pcrs"]["sha256"][index.to_string()])).collect();
    let [message, signature] =
        ["attest_data", "signature"].map(|part| write(part, &text(&fixture["attestation"]["tpm"]["ecc_p256"][part])));
    let certificate = Some(write("chain", &text(&fixture["attestation"]["gcp"]["ak_cert_chain"])));
    let quote = SavedQuote { message, signature, pcrs: write("pcrs", &pcrs), certificate };
    Saved { quote: Some(quote), ..Saved::default() }
}

fn draft(saved: &Saved, at: &str) -> Policy {
    Policy::parse(&Survey { name: "real".into(), ..Survey::default() }.saved(saved, date(at)).unwrap().to_toml())
        .unwrap()
}

#[test]
fn nitrotpms_documents_are_measured_for_their_own_instance_and_three_hours() {
    let (Some(first), Some(second)) = (set("aws-nitrotpm-1"), set("aws-nitrotpm-2")) else { return };
    let mut earlier = None;
    for (set, at) in [(first, "2026-02-03T11:00:00Z"), (second, "2026-02-02T08:00:00Z")] {
        let expected = json(&set.0.join("test-nitro-fixture.json"));
        let saved = Saved { report: Some(set.0.join("document.cbor")), ..Saved::default() };
        let (fields, policy) = (serde_json::to_value(saved.inspect(date(at)).unwrap()).unwrap(), draft(&saved, at));
        assert_eq!([&fields["nonce"], &fields["pcrs"][4]], [&expected["nonce"], &expected["pcrs"]["sha384"]["4"]]);
        let nonce = hex::decode(expected["nonce"].as_str().unwrap()).unwrap();
        assert_eq!(saved.verify(&policy, Some(&nonce), &[], date(at)).unwrap().assurance(), Assurance::Measured);
        refused(saved.verify(&policy, Some(&nonce[1..]), &[], date(at)), Check::Binding, "with the nonce");
        refused(saved.verify(&policy, None, &owners(), date(at)), Check::Owner, "PCR 15");
        refused(saved.inspect(date("2026-02-04")), Check::Validity, "expired");
        if let Some(other) = earlier.replace(policy) {
            refused(saved.verify(&other, None, &[], date(at)), Check::Chip, "instance i-0082f89b039c97a0f;");
        }
    }
}

#[test]
fn changing_a_byte_of_a_document_makes_it_fail() {
    let Some(set) = set("aws-nitrotpm-1") else { return };
    let (document, policy) = (fs::read(set.0.join("document.cbor")).unwrap(), Policy::builtin(Assurance::Measured));
    for offset in (0..document.len()).step_by(41) {
        let mut changed = document.clone();
        changed[offset] ^= 1 << (offset % 8);
        assert!(Document::verify(&changed, &policy.0, date("2026-02-03T11:00:00Z")).is_err(), "byte {offset}");
    }
}

#[test]
fn googles_quotes_chain_to_its_pinned_root_and_name_their_project() {
    for (name, file) in
        [("gcp-vtpm-2026-snp", "test-gcp-amd-fixture.json"), ("gcp-vtpm-2026-tdx", "test-gcp-tdx-fixture.json")]
    {
        let Some(set) = set(name) else { return };
        let (all, directory, at) = (json(&set.0.join(file)), tempfile::tempdir().unwrap(), "2026-03-01");
        let saved = google_quote(&all, directory.path());
        let (mut policy, nonce) = (draft(&saved, at), hex::decode(all["nonce"].as_str().unwrap()).unwrap());
        assert_eq!((policy.0.google.projects.items(), policy.warnings()), (&["lockboot".into()][..], vec![]));
        assert_eq!(saved.verify(&policy, Some(&nonce), &[], date(at)).unwrap().assurance(), Assurance::Measured);
        policy.0.google.projects = Allowed::Only(vec!["mine".into()]);
        refused(saved.verify(&policy, None, &[], date(at)), Check::Chip, "in project \"lockboot\"");
        policy.0.google.projects = Allowed::default();
        refused(saved.verify(&policy, None, &[], date(at)), Check::Chain, "google.projects");
    }
}

#[test]
fn googles_authorities_are_found_by_their_links_and_kept_only_under_its_root() {
    if ran_isolated() {
        return;
    }
    let Some(set) = set("gcp-vtpm-2026-snp") else { return };
    let chain = json(&set.0.join("test-gcp-amd-fixture.json"))["attestation"]["gcp"]["ak_cert_chain"].take();
    let chain = x509::certificates(chain.as_str().unwrap().as_bytes()).unwrap();
    let [leaf, intermediate, root] = [0, 1, 2].map(|index| Bytes::from(&chain[index].der[..]));
    let find = |root: &Bytes| {
        let paths = [
            "/privateca-content-65d53b14-0000-212a-a633-883d24f57bb8/0c3e79eb0898d02ebb0a/ca.crt".to_owned(),
            "/privateca-content-62d71773-0000-21da-852e-f4f5e80d7778/032bf9d39db4fa06aade/ca.crt".to_owned(),
        ];
        let (mock, url) =
            Mock { files: paths.into_iter().zip([intermediate.clone(), root.clone()]).collect(), ..Mock::default() }
                .start();
        let Policy(rules) =
            Policy::parse(&format!("version = 1\ngoogle = {{ projects = ['a'], key_service = '{url}' }}")).unwrap();
        let vendor = Vendor::new(&rules, None).unwrap();
        let found = vendor.google_authorities(&leaf, &rules, date("2026-03-01"));
        assert_eq!(
            (vendor.google_authorities(&leaf, &rules, date("2026-03-01")).is_ok(), requests(&mock)),
            (found.is_ok(), 2)
        );
        found
    };
    assert_eq!(find(&root).unwrap(), [intermediate.clone(), root.clone()]);
    fails(find(&intermediate), "not an authority under Google's root");
}
