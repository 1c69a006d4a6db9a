//! `secmpi attest` and `secmpi policy` on files, with evidence that real hardware signed.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use secmpi_local::{Cluster, Options, TCTI};
use secmpi_tests::{Lab, PATIENCE, Run, Sandbox, built, eventually, is_root, repository, skip};

const MILAN: &str = "--report sets/snp-milan-stogas/report.bin --vek sets/snp-milan-stogas/vek.der";

/// A sandbox in which `sets` is the shared evidence.
fn with_evidence() -> Option<Sandbox> {
    let (sandbox, sets) = (Sandbox::new(), repository("").join("../shared/evidence"));
    if !sets.is_dir() {
        skip("../shared/evidence is absent");
        return None;
    }
    symlink(sets, sandbox.path("sets")).unwrap();
    Some(sandbox)
}

#[test]
fn inspect_reads_every_encoding_and_fails_on_a_changed_report() {
    let Some(sandbox) = with_evidence() else { return };
    let inspect = |files: &str| sandbox.secmpi(&format!("attest inspect --at 2026-08-01 {files}")).run();
    let expected = fs::read(sandbox.path("sets/snp-milan-stogas/expected.json")).unwrap();
    let expected: serde_json::Value = serde_json::from_slice(&expected).unwrap();
    let table = inspect(MILAN);
    table
        .succeeds()
        .prints("Milan")
        .prints(expected["measurement"].as_str().unwrap())
        .prints("snp=29")
        .prints("debug=false");
    let json: serde_json::Value = serde_json::from_str(&inspect(&format!("{MILAN} --json")).stdout).unwrap();
    assert_eq!(json["reported_tcb"], expected["reported_tcb"]);

    let encode = "cp sets/snp-milan-stogas/report.bin sets/snp-milan-stogas/vek.der .; base64 report.bin >base64
        od -An -v -tx1 report.bin | tr a-f A-F | sed 's/$/\\r/' >hex; openssl x509 -inform der -in vek.der -text >vek.pem";
    sandbox.command("sh").args(["-ec", encode]).run().succeeds();
    for files in ["--report hex --vek vek.der", "--report base64 --vek vek.pem"] {
        assert_eq!(inspect(files).succeeds().stdout, table.stdout);
    }
    let mut changed = fs::read(sandbox.path("report.bin")).unwrap();
    changed[0x90] ^= 1;
    sandbox.write("changed", changed);
    inspect("--report changed --vek vek.der").exits(1).says("the signature check failed").lacks("genuine");
    inspect("--report vek.der --vek report.bin").exits(1).says("neither a certificate nor a CRL");
    inspect("--report absent --vek vek.der").exits(1).says("absent: No such file");
}

#[test]
fn inspect_recognises_a_tdx_quote_and_a_nitrotpm_document() {
    let Some(sandbox) = with_evidence() else { return };
    let inspect = |words: &str| sandbox.secmpi(&format!("attest inspect --report {words}")).run();
    let (quote, collateral) = ("sets/tdx-phala-v4/tdx_quote", "sets/tdx-phala-v4/tdx_quote_collateral.json");
    let table = inspect(&format!("{quote} --collateral {collateral} --at 2025-07-01"));
    table.succeeds().prints("tcb status      UpToDate").prints("measurement     91eb2b44").prints("rtmr 3");
    sandbox
        .secmpi(&format!("attest bundle --out intel.pem --add {collateral}"))
        .run()
        .succeeds()
        .prints("b0c06f000000");
    assert_eq!(inspect(&format!("{quote} --collateral intel.pem --at 2025-07-01")).stdout, table.stdout);
    inspect(&format!("{quote} --collateral {collateral} --at 2025-08-01")).exits(1).says("expired at 2025-07-19");
    inspect(quote).exits(1).says("--collateral");
    let document = inspect("sets/aws-nitrotpm-1/document.cbor --at 2026-02-03T11:00:00Z --json");
    document.succeeds().prints(r#""kind": "nitrotpm""#).prints(r#""instance": "i-01cfb383223e42522""#);
}

#[test]
fn a_vlek_needs_its_chain_and_expires() {
    let Some(sandbox) = with_evidence() else { return };
    let files = "--report sets/snp-milan-aws-vlek/report.bin --vek sets/snp-milan-aws-vlek/vek.der";
    let inspect = |more: &str| sandbox.secmpi(&format!("attest inspect {files} {more}")).run();
    inspect("--at 2025-06-01 --chain sets/amd-roots/milan-asvk.pem").succeeds().prints("VLEK of CN=cc-us-east-2");
    inspect("--at 2025-06-01").exits(1).says("ASVK").says("--chain");
    inspect("--at 2026-06-01").exits(1).says("expired at 2025-12-10");
}

#[test]
fn a_drafted_policy_and_a_bundle_verify_a_report_offline() {
    let Some(sandbox) = with_evidence() else { return };
    let secmpi = |words: &str| sandbox.command("unshare").words("--map-root-user --net secmpi").words(words).run();
    secmpi("attest bundle --out amd.pem --add sets/snp-milan-stogas/vek.der sets/amd-roots/milan.crl").succeeds();
    let report = "--report sets/snp-milan-stogas/report.bin";
    let init = format!("policy init {report} --at 2026-08-01 --bundle amd.pem --out policy.toml");
    secmpi(&init).exits(1).says("--covers kernel");
    secmpi(&format!("{init} --covers kernel")).succeeds().says("never confidential");
    secmpi(&format!("{init} --covers kernel")).exits(1).says("exists");

    let verify = |more: &str| secmpi(&format!("attest verify --policy policy.toml {more}"));
    verify(&format!("{report} --at 2026-08-01")).exits(1).says("measure again");
    // Only `image measure` writes this line, and no real report here is of our firmware.
    let draft = fs::read_to_string(sandbox.path("policy.toml")).unwrap();
    sandbox.write("policy.toml", draft.replace("snp_covers", "snp_firmware = 'secmpi-1'\nsnp_covers"));
    secmpi("policy check policy.toml").succeeds().prints("minimum confidential, 1 image").lacks("warning");
    verify(&format!("{report} --at 2026-08-01"))
        .succeeds()
        .prints("confidential")
        .prints("not checked: freshness, owners");
    verify(&format!("{report} --at 2026-09-01")).exits(1).says("stale CRL");
    verify(&format!("{report} --at 2026-08-01 --nonce 00")).exits(1).says("the binding check failed");
    verify("--report sets/snp-milan-gosev/report.bin --vek sets/snp-milan-gosev/vek.der --at 2026-08-01")
        .exits(1)
        .says("debug guest");
    sandbox.write("amd.pem", "damaged!");
    secmpi("policy check policy.toml").exits(1).says("amd.pem");
}

#[test]
fn a_policy_drafted_from_a_listening_agent_admits_it() {
    let (sandbox, options) = (Sandbox::unprivileged(), Options { nodes: 1, tpm: true, capture: None });
    let cluster = Cluster::start(&built("libexec/secmpi/secmpi-local"), &options).unwrap();
    let user =
        if is_root() { format!("--reuid {0} --regid {0} --clear-groups", Sandbox::ORDINARY_UID) } else { "".into() };
    let inside = |words: &str| sandbox.adopt(cluster.nodes()[0].command("setpriv")).words(&user).words(words).start();
    sandbox.write("root.der", cluster.ek_ca().unwrap());
    sandbox.write("cluster.toml", "version = 1\nnode = [{ name = 'node0' }]");
    let owner = sandbox.secmpi("attest key").run().stdout;
    let _agent = inside(&format!("secmpi-agent serve --owner {owner} --tpm {TCTI}"));
    assert!(eventually(PATIENCE, || !inside("ss -Hltn sport = :7420").finish().stdout.is_empty()));

    inside("secmpi policy init --node node0").finish().exits(1).says("the chain check failed");
    inside("secmpi policy init --node node0 --tpm-root root.der --out policy.toml").finish().succeeds();
    inside("secmpi policy init --cluster . --tpm-root root.der").finish().succeeds().prints("pcrs.4 = ");
    inside("secmpi run --cluster . hostname").finish().succeeds().prints("node0").says("level simulated");

    // A policy without an image gets one from the command that both messages name.
    let draft = fs::read_to_string(sandbox.path("policy.toml")).unwrap();
    sandbox.write("policy.toml", draft.split_once("[[image]]").unwrap().0);
    let run = || inside("secmpi run --cluster . hostname").finish();
    let check = || sandbox.secmpi("policy check policy.toml").run();
    check().says("`secmpi policy init` drafts one");
    run().fails().says("`secmpi policy init` drafts one");
    sandbox.write("policy.toml", inside("secmpi policy init --cluster . --tpm-root root.der").finish().stdout);
    check().succeeds().lacks("drafts one");
    run().succeeds();
}

#[test]
fn a_policy_is_drafted_from_all_the_hosts_of_a_list_or_none() {
    let lab = Lab::new(Sandbox::new(), 1);
    let init = |words: &str| lab.sandbox.secmpi(&format!("policy init --rsh ./rsh --out policy.toml {words}")).run();
    init("--host node0").exits(1).says("node node0").says("only `--policy unattested` fits it");
    init("--host absent").exits(1).says("node absent");
    assert!(!lab.sandbox.path("policy.toml").exists());
    lab.assert_nothing_left();
}

#[test]
fn a_policy_drafted_from_an_image_alone_is_for_sev_snp() {
    let sandbox = Sandbox::new();
    sandbox.script("measure", "echo \"# $*\"");
    let install = "install -D $(command -v secmpi) own/bin/secmpi; install -D measure own/libexec/secmpi/secmpi-image";
    sandbox.command("sh").args(["-ec", install]).run().succeeds();
    let init = |words: &str| sandbox.command(sandbox.path("own/bin/secmpi")).words("policy init").words(words).run();
    init("--image image").succeeds().prints("--vcpus 1,2,4,8,").says("-- --vcpus N");
    init("--image image -- --vcpus 12").succeeds().prints("image --vcpus 12");
}

#[test]
fn the_shipped_policies_are_valid_and_a_typing_error_is_not() {
    let sandbox = Sandbox::new();
    for level in ["confidential", "simulated", "unattested"] {
        let path = sandbox.installed(&format!("share/secmpi/policies/{level}.toml"));
        sandbox.secmpi("policy check").arg(path).run().succeeds().prints(&format!("minimum {level}"));
    }
    sandbox.write("typo.toml", "version = 1\n[snp]\nallow_smp = false\n");
    sandbox.secmpi("policy check typo.toml").run().exits(1).says("line 3").says("unknown field `allow_smp`");
}

#[test]
fn the_build_that_is_installed_knows_no_synthetic_roots() {
    let sandbox = Sandbox::new();
    sandbox.write("synthetic.toml", "version = 1\n[snp]\nsynthetic_roots = [\"root.pem\"]\n");
    sandbox.secmpi("policy check synthetic.toml").run().exits(1).says("unknown field `synthetic_roots`");
}

#[test]
fn the_owners_key_is_made_once_and_host_data_ignores_the_order_of_owners() {
    let sandbox = Sandbox::new();
    let output = |words: &str| sandbox.secmpi(words).run().succeeds().stdout.clone();
    let (key, other) = (output("attest key"), "ab".repeat(32));
    assert_eq!((key.len(), &key), (65, &output("attest key")));
    assert_eq!(sandbox.home().join(".config/secmpi/owner.key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(output("attest host-data"), output(&format!("attest host-data {key}")));
    assert_eq!(
        output(&format!("attest host-data {key} {other}")),
        output(&format!("attest host-data {other} {key} {key}"))
    );
    assert_ne!(output("attest host-data"), output(&format!("attest host-data {other}")));
}

#[test]
fn a_policy_is_drafted_from_a_saved_quote_as_the_message_advises() {
    let Some(sandbox) = with_evidence() else { return };
    sandbox.secmpi("policy init").run().fails().says("--quote");
    symlink(sandbox.path("sets/gcp-vtpm"), sandbox.path("vm")).unwrap();
    let quote = "--quote vm/quote.msg --signature vm/quote.sig --pcrs vm/pcrs.bin --ak-cert vm/ak-cert.der";
    let draft = format!("policy init {quote} --provider-root vm/tpm_ek_intermediate_2.crt --out policy.toml");
    sandbox.secmpi(&draft).run().succeeds();
    sandbox.secmpi(&format!("attest verify {quote} --policy policy.toml")).run().succeeds().prints("measured");
}
