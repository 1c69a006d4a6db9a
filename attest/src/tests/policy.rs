//! Reading policies.

use super::*;
use crate::{Covers, Draft, Image};
use secmpi_wire::Assurance;
use std::fs;

fn load(bytes: &[u8]) -> Result<Policy> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Policy::load(file.path())
}

#[test]
fn mistakes_are_errors_that_name_their_cause() {
    let (pcr, measurement) = (format!("\"{}\"", "ab".repeat(32)), format!("[\"{}\"]", "ab".repeat(48)));
    let tcb = "bootloader = 1, tee = 0, snp = 1, microcode = 1";
    for (text, cause) in [
        ("minimun = \"simulated\"", "unknown field `minimun`"),
        ("minimum = \"secure\"", "unknown variant `secure`"),
        ("image = []", "this list is empty"),
        ("co_owners = []", "this list is empty"),
        ("reattest_seconds = 0", "at least 1"),
        ("[tpm]\nroots = []", "this list is empty"),
        ("[tpm]\nroots = [\"absent.pem\"]", "absent.pem: No such file"),
        ("[tpm]\nroots = [\"-----BEGIN CERTIFICATE-----\"]", "damaged PEM"),
        ("[tpm]\nchips = []", "this list is empty"),
        ("[tpm]\nchips = [\"abcd\"]", "must have 64 hex digits"),
        ("[tpm]\nchips = \"all\"", "a list, or \"any\""),
        ("[snp]\nchips = []", "this list is empty"),
        ("[snp]\nchips = [\"\"]", "16 or 128 hex digits"),
        ("[snp]\nvlek_providers = []", "this list is empty"),
        ("[snp]\nallow_debug = true", "unknown field `allow_debug`"),
        ("[snp]\nvmpl = 4", "use 0 to 3"),
        ("[snp]\nkey_service = \"amd\"", "is not a URL"),
        ("[snp]\nminimum_tcb.rome = { TCB }", "unknown variant `rome`"),
        ("[snp]\nminimum_tcb.turin = { TCB }", "turin needs fmc"),
        ("[snp]\nminimum_tcb.milan = { snp = 1 }", "missing field"),
        ("[deny]\nimages = [\"abcd\"]", "64 or 96 hex digits"),
        ("IMAGE", "would match any node"),
        ("IMAGE\npcrs = {}", "empty table"),
        ("IMAGE\npcr.4 = PCR", "unknown field `pcr`"),
        ("IMAGE\npcrs.4 = \"abcd\"", "4 hex digits, and it must have 64"),
        ("IMAGE\npcrs.4 = \"wxyz\"", "not hex"),
        ("IMAGE\npcrs.23 = PCR", "use 0 to 14"),
        ("IMAGE\npcrs.4 = PCR\npcrs.04 = PCR", "PCR 4 twice"),
        ("IMAGE\npcrs.9 = PCR", "needs PCR 4"),
        ("IMAGE\npcrs.4 = PCR\nIMAGE\npcrs.4 = PCR", "two images"),
        ("IMAGE\nsnp_covers = \"kernel\"\nsnp_measurements = []", "this list is empty"),
        ("IMAGE\nsnp_covers = \"kernel\"\npcrs.4 = PCR", "no snp_measurements"),
        ("IMAGE\nsnp_firmware = \"secmpi-1\"\npcrs.4 = PCR", "has snp_firmware"),
        ("IMAGE\ntdx_measurements = DIGESTS", "needs both tdx_covers"),
        ("IMAGE\ntdx_covers = 'kernel'\ntdx_measurements = DIGESTS", "needs rtmrs 0, 1 and 2"),
        ("IMAGE\ntdx_covers = 'paravisor'\ntdx_measurements = DIGESTS", "has a paravisor"),
        ("IMAGE\nsnp_covers = 'kernel'\nany_signed_paravisor = true", "has any_signed_paravisor"),
        (
            "IMAGE\nsnp_covers = 'paravisor'\nany_signed_paravisor = true\npcrs = { 4 = PCR, 9 = PCR }\n[azure]\nid_keys = 'any'",
            "any guest",
        ),
        ("[tdx]\ntcb_statuses = ['Revoked']", "unknown variant `Revoked`"),
        ("[tdx]\nkey_service = 'intel'", "tdx.key_service"),
        ("[snp]\nminimum_tcb_by_cpu.170101 = { TCB }", "no product has this family"),
        ("IMAGE\nsnp_measurements = DIGESTS", "needs snp_covers"),
        ("IMAGE\nsnp_covers = \"paravisor\"\nsnp_measurements = DIGESTS", "has a paravisor"),
    ] {
        let text =
            text.replace("IMAGE", "[[image]]\nname = \"a\"").replace("PCR", &pcr).replace("DIGESTS", &measurement);
        fails(load(format!("version = 1\n{}", text.replace("TCB", tcb)).as_bytes()), cause);
    }
    fails(load(b""), "begin with `version = 1`");
    fails(load(b"version = \"1\""), "is in quotes; write `version = 1`");
    fails(load(b"version = 2\nnew_key = true"), "has format version 2");
    fails(load(b"version = 1 # \xe9"), "not UTF-8");
}

#[test]
fn hex_case_line_ends_and_byte_order_marks_change_nothing() {
    let text = MAKER.policy();
    let digits = hex::encode(crate::synthetic::MEASUREMENT);
    let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants = [
        text.replace(&digits, &digits.to_uppercase()).into_bytes(),
        text.replace(&digits, &format!("0x{digits}")).into_bytes(),
        format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(),
        utf16,
        text.replace("confidential", "CONFIDENTIAL").into_bytes(),
        snp_policy("").to_toml().into_bytes(),
    ];
    for variant in variants {
        assert_eq!(load(&variant).unwrap().to_toml(), snp_policy("").to_toml());
    }
}

#[test]
fn an_error_quotes_no_more_than_the_start_of_a_long_line() {
    let long = "é".repeat(100_000);
    for (line, cause) in [
        (format!("minimum = '{long}'"), "expected one of `unattested`"),
        (format!("'{long}' = 1"), "`hafnium`, `deny`"),
        (format!("minimum = {long}"), "line 2"),
    ] {
        let message = load(format!("version = 1\n{line}").as_bytes()).unwrap_err().to_string();
        let most = message.lines().map(|line| line.matches('é').count()).max().unwrap();
        assert!((150..=200).contains(&most) && message.len() < 2000 && message.contains(cause), "{message:.3000}");
    }
}

#[test]
fn pem_may_be_indented_or_follow_other_text_but_not_be_cut_short() {
    let pem = crate::x509::pem("CERTIFICATE", &MAKER.root.certificate);
    for text in [pem.replace('\n', "\r\n    "), format!("Subject: a root\n\n{pem}"), pem.replace('\n', " ")] {
        assert_eq!(crate::x509::certificates(text.as_bytes()).unwrap()[0].der, MAKER.root.certificate);
    }
    assert!(crate::x509::certificates(format!("{pem}{pem:.100}").as_bytes()).unwrap_err().contains("damaged"));
}

#[test]
fn the_default_level_is_confidential() {
    assert_eq!(load(b"version = 1").unwrap().minimum(), Assurance::Confidential);
}

#[test]
fn roots_are_found_beside_the_policy_but_never_for_a_policy_without_a_file() {
    let directory = tempfile::tempdir().unwrap();
    let (path, text) = (directory.path().join("policy.toml"), "version = 1\n[tpm]\nroots = [\"root.der\"]");
    fs::write(directory.path().join("root.der"), &MAKER.root.certificate).unwrap();
    fs::write(&path, text).unwrap();
    let contained = Policy::parse(&Policy::load(&path).unwrap().to_toml()).unwrap();
    assert_eq!(contained.0.tpm.roots.certificates[0].der, MAKER.root.certificate);
    fails(Policy::parse(text), "must hold PEM");
}

#[test]
fn a_draft_reads_back_and_warns_of_what_it_lacks() {
    let boot = Image { name: "a\"\\b".into(), pcrs: [(4, [4; 32]), (11, [11; 32])].into(), ..Image::default() };
    let snp = Image {
        name: "snp".into(),
        snp_measurements: vec![[1; 48]],
        snp_covers: Some(Covers::Kernel),
        snp_firmware: Some(crate::GUEST_FIRMWARE.into()),
        ..Image::default()
    };
    let draft = Draft { images: vec![boot, snp], co_owners: vec![STRANGER], ..Draft::default() };
    let policy = Policy::parse(&draft.to_toml()).unwrap();
    assert_eq!((policy.images(), &policy.0.co_owners), (&draft.images[..], &draft.co_owners));
    let warnings = policy.warnings().join("\n");
    assert!(warnings.contains("does not pin what boots"));
    let bare = format!(
        "version = 1\n[[image]]\nname = 'a'\nsnp_covers = 'firmware'\nsnp_measurements = ['{}']",
        "ab".repeat(48)
    );
    let warnings = Policy::parse(&bare).unwrap().warnings().join("\n");
    assert!(["minimum_tcb", "revocation list"].iter().all(|words| warnings.contains(words)));
}
