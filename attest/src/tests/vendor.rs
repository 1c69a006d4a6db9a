//! AMD's certificates, from a mock of the key service on loopback.

use super::mock::{Mock, requests};
use super::*;
use crate::bytes::Bytes;
use crate::collect::device::SnpDevice;
use crate::evidence::SnpEvidence;
use crate::service::vendor::Vendor;
use crate::synthetic::{Issuer, in_days};
use crate::verify::snp::chain::Genuine;
use crate::verify::snp::report::at;
use crate::{Bundle, Time, x509};
use std::path::Path;
use std::sync::Mutex;

const CRL: &str = "/vcek/v1/Genoa/crl";

/// Starts the mock, and returns it with a policy that names it.
fn serve(files: Vec<(String, Bytes)>, faults: &[&'static str]) -> (Arc<Mutex<Mock>>, Policy) {
    let (mock, url) = Mock { files, faults: faults.iter().copied().collect(), ..Mock::default() }.start();
    (mock, snp_policy(&format!("key_service = \"{url}/\"")))
}

/// A report from a host that supplies nothing, and what the key service has for it.
fn bare_report() -> (SnpEvidence, Vec<(String, Bytes)>) {
    let guest = guest();
    let vcek = format!("/vcek/v1/Genoa/{}?blSPL=3&teeSPL=1&snpSPL=20&ucodeSPL=200", guest.chip());
    let files = [vcek, CRL.into()].into_iter().zip(guest.host_table.clone()).collect();
    (SnpEvidence { host_table: Vec::new(), ..guest.report(&[0; 64]).unwrap() }, files)
}

fn check(vendor: &Vendor, evidence: &SnpEvidence, Policy(rules): &Policy) -> Result<()> {
    let (rules, now) = (&rules.snp, Time::now());
    let collateral = vendor.collateral(evidence, rules, now)?;
    Ok(Genuine::verify(&evidence.report, &collateral, rules, now)?.check_revocation(&collateral.crls, rules, now)?)
}

fn vendor(policy: &Policy, cache: Option<&Path>) -> Vendor {
    Vendor::new(&policy.0, cache.map(Path::to_owned)).unwrap()
}

#[test]
fn a_thousand_nodes_cause_one_request_for_each_item() {
    if ran_isolated() {
        return;
    }
    let providers = Issuer::new("SEV-VLEK-Synthetic", 3, false, Some(&MAKER.root));
    let mut guest = guest();
    guest.set(at::KEY_INFO, &[1 << 2]);
    guest.host_table = vec![guest.certificate(&providers, Product::Genoa, Some("cloud.example"))];
    let chain = [&providers, &MAKER.root].map(|issuer| x509::pem("CERTIFICATE", &issuer.certificate)).concat();
    let (by_chip, mut files) = bare_report();
    files.push(("/vlek/v1/Genoa/cert_chain".into(), chain.as_bytes().into()));
    files.push(("/vlek/v1/Genoa/crl".into(), MAKER.crl(-1..9, &[])));
    let (mock, policy) = serve(files, &[]);
    let (vendor, reports) = (vendor(&policy, None), [by_chip, guest.report(&[0; 64]).unwrap()]);
    std::thread::scope(|scope| {
        for report in reports.iter().cycle().take(100) {
            let collect = || (0..10).for_each(|_| drop(vendor.collateral(report, &policy.0.snp, Time::now()).unwrap()));
            scope.spawn(collect);
        }
    });
    reports.iter().for_each(|report| check(&vendor, report, &policy).unwrap());
    assert_eq!(requests(&mock), 4);
}

#[test]
fn the_cache_serves_a_later_process_and_survives_damage() {
    if ran_isolated() {
        return;
    }
    let ((report, files), cache) = (bare_report(), tempfile::tempdir().unwrap());
    let (mock, policy) = serve(files, &[]);
    let run = |policy: &Policy| check(&vendor(policy, Some(cache.path())), &report, policy);
    refused(run(&snp_policy("")), Check::Chain, "no VCEK for this report");
    for policy in [&policy, &policy, &snp_policy("")] {
        run(policy).unwrap();
        assert_eq!(requests(&mock), 2);
    }
    std::fs::write(cache.path().join("vcek-v1-Genoa-crl.pem"), "damaged").unwrap();
    run(&policy).unwrap();
    assert_eq!(requests(&mock), 3);
}

#[test]
fn a_list_that_is_a_day_old_is_asked_for_again() {
    if ran_isolated() {
        return;
    }
    let ((report, files), cache) = (bare_report(), tempfile::tempdir().unwrap());
    let (mock, policy) = serve(files, &[]);
    let run = || check(&vendor(&policy, Some(cache.path())), &report, &policy);
    run().unwrap();
    mock.lock().unwrap().files[1].1 = MAKER.crl(0..30, &[&MAKER.chips]);
    let yesterday = std::time::UNIX_EPOCH + std::time::Duration::from_secs(in_days(-1).0);
    std::fs::File::open(cache.path().join("vcek-v1-Genoa-crl.pem")).unwrap().set_modified(yesterday).unwrap();
    refused(run(), Check::Revocation, "a revoked ASK");
}

#[test]
fn rate_limits_and_server_errors_are_waited_out() {
    if ran_isolated() {
        return;
    }
    let (report, files) = bare_report();
    let (mock, policy) =
        serve(files, &["429 Too Many Requests\r\nRetry-After: 1", "503 Service Unavailable", "500 Error"]);
    let began = std::time::Instant::now();
    check(&vendor(&policy, None), &report, &policy).unwrap();
    assert!(began.elapsed().as_secs() >= 1, "Retry-After was ignored");
    assert_eq!(requests(&mock), 5);
}

#[test]
fn an_outage_or_an_unknown_chip_is_not_asked_about_again_and_again() {
    if ran_isolated() {
        return;
    }
    let (down, policy) = serve(Vec::new(), &["503 Service Unavailable"; 50]);
    let shared = vendor(&policy, None);
    (0..3).for_each(|_| fails(check(&shared, &bare_report().0, &policy), "503 Service Unavailable in 5 attempts"));
    assert_eq!(requests(&down), 5);

    let ((empty, policy), (report, _)) = (serve(Vec::new(), &[]), bare_report());
    let shared = vendor(&policy, None);
    (0..3).for_each(|_| fails(check(&shared, &report, &policy), "404 Not Found"));
    assert_eq!(requests(&empty), 1);
}

#[test]
fn a_wrong_answer_is_refused_and_not_cached() {
    if ran_isolated() {
        return;
    }
    for wrong in [bare_report().1.remove(0).1, b"<html>Sign in</html>"[..].into()] {
        let ((report, mut files), cache) = (bare_report(), tempfile::tempdir().unwrap());
        files[0].1 = wrong;
        let (_, policy) = serve(files, &[]);
        fails(check(&vendor(&policy, Some(cache.path())), &report, &policy), "the answer is");
        assert_eq!(cache.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn a_hosts_outdated_certificate_gives_way_to_the_key_services() {
    if ran_isolated() {
        return;
    }
    let (mut report, files) = bare_report();
    report.host_table = vec![b"no certificate"[..].into(), guest().host_table.remove(0)];
    let (_, policy) = serve(files, &[]);
    check(&vendor(&policy, None), &report, &policy).unwrap();
}

#[test]
fn a_certificate_that_is_issued_during_the_request_is_taken() {
    if ran_isolated() {
        return;
    }
    let (report, files) = bare_report();
    let (_, policy) = serve(files.clone(), &[]);
    assert_eq!(vendor(&policy, None).collateral(&report, &policy.0.snp, in_days(-2)).unwrap().vek, files[0].1);
}

#[test]
fn a_bundle_grows_serves_offline_and_is_kept_when_an_update_fails() {
    if ran_isolated() {
        return;
    }
    let (directory, [(first, mut files), (second, more)]) =
        (tempfile::tempdir().unwrap(), [(); 2].map(|()| bare_report()));
    let (input, path) = (directory.path().join("input"), directory.path().join("amd.pem"));
    files.extend(more);
    // The synthetic root stands for every product.
    files.extend(["Milan", "Turin"].map(|product| (CRL.replace("Genoa", product), files[1].1.clone())));
    let (_, online) = serve(files, &[]);
    let write = |bundle: Bundle, bytes: &[u8]| {
        std::fs::write(&input, bytes).unwrap();
        bundle.write_under(&online.0, None, &path, Time::now())
    };
    let of_report = || Bundle { reports: vec![input.clone()], ..Bundle::default() };
    write(of_report(), &first.report).unwrap();
    assert!(write(of_report(), &second.report).unwrap()[1].starts_with("Genoa: 2 VCEK or VLEK, a revocation list"));
    fails(write(of_report(), &bare_report().0.report), "404");
    let foreign = Issuer::new("ARK-Synthetic", 1, false, None).certificate;
    fails(write(Bundle { files: vec![input.clone()], ..Bundle::default() }, &foreign), "does not chain");

    let offline = snp_policy(&format!("bundle = {path:?}"));
    [first, second].iter().for_each(|report| check(&vendor(&offline, None), report, &offline).unwrap());
}

#[test]
fn a_replayed_list_does_not_erase_a_known_revocation() {
    if ran_isolated() {
        return;
    }
    let ((evidence, mut files), cache) = (bare_report(), tempfile::tempdir().unwrap());
    files[1].1 = MAKER.crl(0..30, &[&MAKER.chips]);
    let (mock, policy) = serve(files, &[]);
    for _ in 0..3 {
        refused(check(&vendor(&policy, Some(cache.path())), &evidence, &policy), Check::Revocation, "a revoked ASK");
        mock.lock().unwrap().files[1].1 = MAKER.crl(-5..30, &[]);
        let list = std::fs::File::open(cache.path().join("vcek-v1-Genoa-crl.pem")).unwrap();
        list.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
    }
    assert_eq!(requests(&mock), 4);
}
