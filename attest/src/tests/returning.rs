//! An owner returns to a job from a new process, and attests its nodes over new connections.

use super::service::{Team, admit};
use super::*;
use std::fs;

fn reconnected(session: &Session) -> Session {
    Session { exporter: random(), ..*session }
}

#[test]
fn a_service_admits_the_node_again_also_after_a_restart_unless_its_policy_has_changed() {
    let (team, first, guest) = (Team::new(1000), session(), guest());
    let launcher = team.verifier();
    admit(&launcher, "a", &first, &guest).unwrap();
    launcher.roster(&["a"]).unwrap();

    let again = |team: &Team| admit(&team.verifier(), "a", &reconnected(&first), &guest);
    again(&team).unwrap();
    refused(admit(&team.verifier(), "a", &session(), &guest), Check::Binding, "with which it joined");
    let restarted = team.restarted();
    assert_eq!(restarted.verifier().signer(), launcher.signer());
    assert_eq!(again(&restarted).unwrap().session().node, first.node);
    for team in [team, restarted] {
        team.reload(&format!("{}[deny]\nchips = ['{}']", MAKER.policy(), guest.chip())).unwrap();
        refused(again(&team), Check::DenyList, &guest.chip());
    }
}

#[test]
fn two_processes_attest_one_node_at_once_but_cannot_swap_their_evidence() {
    let (team, attester, one) = (Team::new(1000), guest().attester(&owners()), session());
    let processes = [one, reconnected(&one)].map(|session| (team.verifier(), session));
    let ask_both = || {
        let ask = |(verifier, session): &(Verifier, Session)| verifier.begin("a", session, Start::AtBoot).unwrap();
        processes.each_ref().map(|process| attester.answer(&process.1, &ask(process)))
    };
    for ((verifier, _), response) in processes.iter().zip(ask_both()) {
        assert!(matches!(verifier.advance("a", &response), Ok(Step::Admitted(_))));
    }
    refused(processes[0].0.advance("a", &ask_both()[1]), Check::Binding, "relayed");
}

#[test]
fn an_embedded_verifier_needs_only_the_recorded_policy() {
    let (directory, first, mut guest) = (tempfile::tempdir().unwrap(), session(), guest());
    let list = crate::x509::pem("X509 CRL", &guest.host_table.pop().unwrap());
    fs::write(directory.path().join("amd.pem"), list).unwrap();
    fs::write(directory.path().join("policy.toml"), MAKER.policy() + "bundle = 'amd.pem'").unwrap();
    let to_root = "../".repeat(std::env::current_dir().unwrap().components().count());
    let launcher =
        verifier(Policy::load(format!("{to_root}{}/policy.toml", directory.path().display()).as_ref()).unwrap());
    admit(&launcher, "a", &first, &guest).unwrap();

    let recorded = Policy::parse(&launcher.policy().to_toml()).unwrap();
    assert!(recorded.0.snp.bundle.as_ref().unwrap().is_absolute());
    admit(&verifier(recorded.clone()), "a", &reconnected(&first), &guest).unwrap();
    guest.set(crate::verify::snp::report::at::MEASUREMENT, &[0; 48]);
    refused(admit(&verifier(recorded), "a", &reconnected(&first), &guest), Check::Measurement, "0000");
}
