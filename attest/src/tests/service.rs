//! The stand-alone service and its audit log, on loopback.

use super::*;
use crate::service::audit::check_audit_log;
use crate::{AuditSummary, Service, ServiceFiles};
use secmpi_wire::Assurance;
use std::fs;
use std::io::Read;
use std::net::{SocketAddr, TcpListener, TcpStream};
use tempfile::TempDir;

pub struct Team {
    service: Service,
    pub files: ServiceFiles,
    address: SocketAddr,
    metrics: SocketAddr,
    _directory: TempDir,
}

fn files(directory: &TempDir) -> ServiceFiles {
    let path = |name| directory.path().join(name);
    let files = ServiceFiles { policy: path("policy.toml"), owners: path("owners"), state: path("state") };
    fs::write(&files.policy, MAKER.policy()).unwrap();
    fs::write(&files.owners, format!("\u{feff}# The team.\r\n\r\n{} first owner\r\n", OWNER.public())).unwrap();
    files
}

impl Team {
    pub fn new(calls_per_second: u32) -> Self {
        Self::start(tempfile::tempdir().unwrap(), calls_per_second)
    }

    /// A service with this one's key and log, which remembers nothing else.
    pub fn restarted(&self) -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("state")).unwrap();
        for name in ["service.key", "audit.log"] {
            fs::copy(self.files.state.join(name), directory.path().join("state").join(name)).unwrap();
        }
        Self::start(directory, 1000)
    }

    fn start(directory: TempDir, calls_per_second: u32) -> Self {
        let files = files(&directory);
        let service = Service::open(files.clone(), calls_per_second).unwrap();
        let [address, metrics] = [Service::serve, Service::serve_metrics].map(|serve| {
            let (service, socket) = (service.clone(), TcpListener::bind("127.0.0.1:0").unwrap());
            let address = socket.local_addr().unwrap();
            std::thread::spawn(move || serve(&service, &socket));
            address
        });
        Self { service, files, address, metrics, _directory: directory }
    }

    fn connect(&self, policy: Policy, owner: &Arc<SigningKey>) -> Result<Verifier> {
        Verifier::remote(&format!("{}@{}", self.service.key(), self.address), policy, owner.clone(), JOB)
    }

    pub fn verifier(&self) -> Verifier {
        self.connect(Policy::builtin(Assurance::Confidential), &OWNER).unwrap()
    }

    pub fn reload(&self, policy: &str) -> Result<()> {
        fs::write(&self.files.policy, policy).unwrap();
        self.service.reload()
    }

    fn get(&self, path: &str) -> String {
        let (mut stream, mut text) = (TcpStream::connect(self.metrics).unwrap(), String::new());
        write!(stream, "GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
        stream.read_to_string(&mut text).unwrap();
        text
    }
}

pub fn admit(verifier: &Verifier, name: &str, session: &Session, guest: &Guest) -> Result<Record> {
    let attester = guest.clone().attester(&owners());
    exchange(verifier, (name, session, Start::AtBoot), |request| attester.answer(session, request))
}

#[test]
fn it_admits_signs_counts_and_logs() {
    let team = Team::new(1000);
    let verifier = team.verifier();
    let record = admit(&verifier, "a", &session(), &guest()).unwrap();
    assert_eq!(record.reappraise(&verifier.policy()).unwrap(), Assurance::Confidential);
    refused(
        admit(&verifier, "b\"\n", &session(), &MAKER.guest(Product::Milan, &[STRANGER])),
        Check::Owner,
        "host data",
    );
    fails(verifier.roster(&["a", "b\"\n"]), "has not been admitted");
    assert_eq!(
        verifier.roster(&["a"]).unwrap().verify(&team.service.key()).unwrap().nodes[0].key,
        record.session().node
    );

    assert!(team.get("/health").starts_with("HTTP/1.1 200") && team.get("/").starts_with("HTTP/1.1 404"));
    let metrics = team.get("/metrics");
    for line in ["admitted_total 1", "rosters_total 1", "refused_total{check=\"owner\"} 1", "healthy 1"] {
        assert!(metrics.contains(&format!("\nsecmpi_attest_{line}\n")), "{metrics}");
    }
    let log = fs::read_to_string(team.files.state.join("audit.log")).unwrap();
    let events: Vec<_> =
        log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["event"].take()).collect();
    assert_eq!(events, ["started", "configured", "admitted", "refused", "roster"]);
}

#[test]
fn an_unlisted_owner_a_wrong_pin_and_a_bad_address_are_refused() {
    let (team, policy) = (Team::new(1000), || Policy::builtin(Assurance::Confidential));
    fails(team.connect(policy(), &Arc::new(SigningKey::generate().unwrap())), "does not list this owner");
    let remote = |address: String| Verifier::remote(&address, policy(), OWNER.clone(), JOB);
    fails(remote(format!("{STRANGER}@{}", team.address)), "does not hold the pinned key");
    fails(remote(team.address.to_string()), "KEY@HOST:PORT");
    refused(team.verifier().begin("a", &Session { owner: STRANGER, ..session() }, Start::AtBoot), Check::Owner, "");
    assert!(fs::read_to_string(team.files.state.join("audit.log")).unwrap().contains("\"refused\""));
}

#[test]
fn a_node_may_not_change_its_key_whatever_the_service_remembers() {
    let team = Team::new(1000);
    let verifier = team.verifier();
    admit(&verifier, "a", &session(), &guest()).unwrap();
    refused(verifier.begin("a", &session(), Start::AtBoot), Check::Binding, "node key");
    assert!(!team.get("/metrics").contains("check=\"binding\"} 1"), "it was left to the service");
}

#[test]
fn a_revocation_in_the_runs_own_bundle_counts() {
    let team = Team::new(1000);
    let bundle = team.files.state.join("own.pem");
    fs::write(&bundle, crate::x509::pem("X509 CRL", &MAKER.crl(-1..9, &[&MAKER.chips]))).unwrap();
    let verifier = team.connect(snp_policy(&format!("bundle = {bundle:?}")), &OWNER).unwrap();
    refused(admit(&verifier, "a", &session(), &guest()), Check::Revocation, "a revoked ASK");
}

#[test]
fn an_owners_software_tpms_count_for_nothing_at_a_service_that_wants_more() {
    let (team, authority) = (Team::new(1000), swtpm::Authority::new("Owner"));
    let Some(tpm) = swtpm::Swtpm::endorsed_by(&authority) else { return };
    team.reload(&Policy::builtin(Assurance::Simulated).to_toml().replacen("\"simulated\"", "\"measured\"", 1)).unwrap();
    let mut own = Policy::builtin(Assurance::Simulated);
    own.trust_simulated_root(authority.der()).unwrap();
    let (session, attester) = (session(), Attester::new(&owners(), Start::AtBoot, Some(&tpm.tcti)).unwrap());
    let verifier = team.connect(own, &OWNER).unwrap();
    let outcome = exchange(&verifier, ("a", &session, Start::AtBoot), |request| attester.answer(&session, request));
    refused(outcome, Check::Chain, "a TPM certificate");
}

#[test]
fn an_answer_counts_once_and_a_spent_nonce_is_replaced() {
    let (team, session, attester) = (Team::new(1000), session(), guest().attester(&owners()));
    let (verifier, other_process) = (team.verifier(), team.verifier());
    other_process.begin("a", &session, Start::AtBoot).unwrap();
    let response = attester.answer(&session, &verifier.begin("a", &session, Start::AtBoot).unwrap());
    assert!(matches!(verifier.advance("a", &response), Ok(Step::Admitted(_))));
    refused(verifier.advance("a", &response), Check::Nonce, "no open request");
    assert!(matches!(other_process.advance("a", &response), Ok(Step::Ask(_))));
    refused(other_process.advance("a", &response), Check::Binding, "replayed");
}

#[test]
fn a_reload_reaches_running_jobs_and_a_bad_one_changes_nothing() {
    let (team, session, guest) = (Team::new(1000), session(), guest());
    let verifier = team.verifier();
    let again = || admit(&verifier, "a", &session, &guest);
    fails(team.reload("version = 1\nimage = []"), "empty");
    again().unwrap();
    team.reload(&format!("reattest_seconds = 7\n{}[deny]\nchips = [\"{}\"]", MAKER.policy(), guest.chip())).unwrap();
    refused(again(), Check::DenyList, &guest.chip());
    assert_eq!(verifier.interval().as_secs(), 7);

    for (owners, cause) in [("# Nobody.", "no owner"), ("\nalice", "line 2")] {
        fs::write(&team.files.owners, owners).unwrap();
        fails(team.service.reload(), cause);
    }
    fs::write(&team.files.owners, STRANGER.to_string()).unwrap();
    team.service.reload().unwrap();
    fails(again(), "does not list this owner");
}

#[test]
fn a_lax_service_cannot_lower_the_owners_own_policy() {
    let team = Team::new(1000);
    let mut stricter = snp_policy("");
    stricter.0.images[0].snp_measurements = vec![[0; 48]];
    refused(admit(&team.connect(stricter, &OWNER).unwrap(), "b", &session(), &guest()), Check::Measurement, "");
    let denial = Policy::parse(&format!("version = 1\n[deny]\nchips = ['{}']", guest().chip())).unwrap();
    fails(team.connect(denial, &OWNER), "rules but no image");
    team.reload("version = 1\nminimum = \"unattested\"").unwrap();
    let verifier = team.verifier();
    refused(admit(&verifier, "a", &session(), &guest()), Check::Assurance, "at least confidential");
    fails(verifier.roster(&["a"]), "does not fit");
}

#[test]
fn a_mandate_lets_one_node_have_one_jobs_nodes_attested_and_no_more() {
    let (team, [node, other]) = (Team::new(1000), [(); 2].map(|()| Arc::new(SigningKey::generate().unwrap())));
    let deputy = |key: &Arc<SigningKey>, mandate| {
        let address = format!("{}@{}", team.service.key(), team.address);
        Verifier::deputy(&address, Policy::builtin(Assurance::Confidential), key.clone(), mandate)
    };
    let mandate = crate::Mandate::new(&OWNER, JOB, &node.public());
    let verifier = deputy(&node, mandate.clone()).unwrap();
    admit(&verifier, "a", &session(), &guest()).unwrap();
    fails(verifier.roster(&["a"]), "a node may only ask about its own job");

    let another_job = secmpi_wire::JobId::random();
    fails(deputy(&other, mandate.clone()), "does not list this owner");
    fails(deputy(&node, crate::Mandate { job: another_job, ..mandate }), "does not list this owner");
    fails(deputy(&node, crate::Mandate::new(&other, JOB, &node.public())), "does not list this owner");
}

#[test]
fn an_owner_over_its_rate_is_put_off_and_idle_strangers_keep_nobody_out() {
    let team = Team::new(2);
    let _idle: Vec<TcpStream> = (0..140).map(|_| TcpStream::connect(team.address).unwrap()).collect();
    let (verifier, session) = (team.verifier(), session());
    let limited = (0..200).any(|_| {
        verifier.begin("a", &session, Start::AtBoot).unwrap();
        !team.get("/metrics").contains("limited_total 0")
    });
    assert!(limited && !team.get("/metrics").contains("failed_handshakes_total 0"));
}

#[test]
fn an_owner_has_room_for_so_many_nodes_and_those_can_attest_again() {
    let (verifier, session) = (Team::new(1000).verifier(), session());
    let begin = |node: usize| verifier.begin(&node.to_string(), &session, Start::AtBoot);
    (0..8).try_for_each(|node| begin(node).map(drop)).unwrap();
    fails(begin(8), "which is the limit");
    begin(0).unwrap();
}

/// The files of a service that has started twice, and the summary of its log of four entries.
fn logged(directory: &TempDir) -> (ServiceFiles, std::path::PathBuf, AuditSummary) {
    let files = files(directory);
    let log = files.state.join("audit.log");
    for _ in 0..2 {
        // Another test's child may hold the log's lock between its fork and its exec.
        let open = || {
            Service::open(files.clone(), 1).inspect_err(|_| std::thread::sleep(std::time::Duration::from_millis(50)))
        };
        assert!((0..100).any(|_| open().is_ok()));
    }
    let summary = check_audit_log(&log, None, None).unwrap();
    (files, log, summary)
}

#[test]
fn any_change_to_the_log_shows() {
    let directory = tempfile::tempdir().unwrap();
    let (_, log, summary) = logged(&directory);
    let original = fs::read_to_string(&log).unwrap();
    let lines: Vec<&str> = original.split_inclusive('\n').collect();
    let check = |text: &[u8]| {
        fs::write(&log, text).unwrap();
        check_audit_log(&log, summary.service.as_ref(), Some(&summary.head))
    };
    assert_eq!(check(original.as_bytes()).unwrap().entries, 4);
    fails(check_audit_log(&log, Some(&STRANGER), None), "another key");
    fails(check([lines[0], lines[2], lines[3]].concat().as_bytes()), "line 2 does not follow");
    fails(check(lines[..3].concat().as_bytes()), "cut short");
    fails(check(original.replace("\"number\":4", "\"number\":5").as_bytes()), "line 4 is not signed");
    fails(check(original.replace("{\"version\":1", "{\"version\":2").as_bytes()), "format version 2");
    for offset in (0..original.len() - 1).step_by(37) {
        let mut changed = original.clone().into_bytes();
        changed[offset] ^= 1;
        fs::write(&log, changed).unwrap();
        assert!(check_audit_log(&log, None, None).is_err(), "byte {offset}");
    }
}

#[test]
fn a_restart_drops_a_torn_entry_but_stops_at_a_damaged_one_or_a_running_twin() {
    let directory = tempfile::tempdir().unwrap();
    let (files, log, before) = logged(&directory);
    let intact = fs::read_to_string(&log).unwrap();
    let restart = |text: String| {
        fs::remove_file(&log).and_then(|()| fs::write(&log, text)).unwrap();
        Service::open(files.clone(), 1)
    };
    fails(restart(intact.replace("\"number\":2", "\"number\":9")), "move it away");
    let _running = restart(intact + "{\"version\":1,\"num").unwrap();
    assert_eq!(check_audit_log(&log, None, Some(&before.head)).unwrap().entries, 6);
    assert!(fs::read_to_string(&log).unwrap().contains("\"dropped_bytes\":17"));
    fails(Service::open(files, 1), "another service");
}
