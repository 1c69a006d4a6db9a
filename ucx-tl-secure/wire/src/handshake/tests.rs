use super::*;
use crate::record::{Body, HEAD, RecordError, RecordKind};
use crate::{Assurance, JobId, Member};

/// The credentials of the node with seed `own`, in a job of the nodes with the seeds `members`.
fn node(own: u8, members: &[u8], job: u8, suite: Suite) -> Arc<Credentials> {
    let key = |seed| SigningKey::from_seed(&[seed; 32]).unwrap();
    let member = |&seed: &u8| Member { name: format!("n{seed}"), key: key(seed).public(), level: Assurance::Simulated };
    let roster = Roster { job: JobId([job; 16]), owner: key(0).public(), nodes: members.iter().map(member).collect() };
    Arc::new(Credentials::new(key(own), roster, suite).unwrap())
}

fn member(own: u8) -> Arc<Credentials> {
    node(own, &[1, 2, 3], 1, Suite::default())
}

type Outcome = Option<Result<Session, HandshakeError>>;

/// Feeds `bytes` in pieces of at most `piece`, and leaves in it what the handshake did not ask for.
fn feed(side: &mut Handshake, bytes: &mut Vec<u8>, piece: usize, welcome: bool) -> Outcome {
    while !bytes.is_empty() {
        let count = side.input().len().min(bytes.len()).min(piece);
        side.input()[..count].copy_from_slice(&bytes[..count]);
        bytes.drain(..count);
        if let Some(outcome) = side.received(count, |_| welcome).transpose() {
            return Some(outcome);
        }
    }
    None
}

fn run(
    mut sides: [Handshake; 2],
    piece: usize,
    welcome: bool,
    mut alter: impl FnMut(usize, &mut Vec<u8>),
) -> [Outcome; 2] {
    let mut outcomes = [None, None];
    for flight in 0..4 {
        let (from, to) = (flight % 2, 1 - flight % 2);
        let mut bytes = Vec::new();
        sides[from].output(&mut bytes);
        alter(flight, &mut bytes);
        if outcomes[to].is_none() {
            outcomes[to] = feed(&mut sides[to], &mut bytes, piece, welcome);
        }
    }
    outcomes
}

/// `from` dials `reached`, while it means the interface that `meant` makes of it.
fn sides(from: Arc<Credentials>, reached: Arc<Credentials>, meant: impl Fn(Interface) -> Interface) -> [Handshake; 2] {
    let (own, theirs) = (from.new_interface(Some(4)), reached.new_interface(Some(7)));
    [Handshake::initiate(from, own, meant(theirs)).unwrap(), Handshake::respond(reached, theirs).unwrap()]
}

fn errors(sides: [Handshake; 2], welcome: bool) -> [HandshakeError; 2] {
    run(sides, 999, welcome, |_, _| {}).map(|outcome| outcome.unwrap().err().expect("the handshake must fail"))
}

#[test]
fn two_members_agree_on_a_key_for_each_direction_however_the_stream_is_split() {
    for (suite, piece) in Suite::ALL.into_iter().zip([1, 7, 100, 5000]) {
        let (a, b) = (node(1, &[1, 2], 1, suite), node(2, &[1, 2], 1, suite));
        let [mut one, mut two] =
            run(sides(a.clone(), b, |meant| meant), piece, true, |_, _| {}).map(|s| s.unwrap().unwrap());
        assert_eq!([a.describe(&one.peer), a.describe(&two.peer)], ["rank 7 on n2", "rank 4 on n1"]);
        let mut record = [0; HEAD];
        one.sealer.seal(RecordKind::Message, 1, b"ping", Body::NONE, &mut record).unwrap();
        assert_eq!(two.opener.open_head(&record).unwrap().inline(), b"ping");
        assert_eq!(one.opener.open_head(&record).unwrap_err(), RecordError::BadTag, "a reflected record");
    }
}

#[test]
fn the_bytes_after_the_verdict_are_left_alone() {
    let [mut a, mut b] = sides(member(1), member(2), |meant| meant);
    let mut bytes = Vec::new();
    for _ in 0..2 {
        feed(&mut a, &mut bytes, 999, true);
        a.output(&mut bytes);
        feed(&mut b, &mut bytes, 999, true);
        b.output(&mut bytes);
    }
    bytes.extend([23; HEAD]);
    assert!(feed(&mut a, &mut bytes, 999, true).unwrap().is_ok());
    assert_eq!(bytes, [23; HEAD]);
}

#[test]
fn a_node_outside_the_roster_is_refused() {
    let outsider = node(9, &[9, 2], 1, Suite::default());
    assert!(matches!(
        errors(sides(outsider, member(2), |meant| meant), true),
        [HandshakeError::Tls(_), HandshakeError::WrongKey]
    ));
}

#[test]
fn a_members_public_key_is_of_no_use_without_its_secret() {
    let impostor = || {
        let key = SigningKey::from_seed(&[9; 32]).unwrap().claiming(member(1).key.public());
        Arc::new(Credentials::new(key, member(1).roster.clone(), Suite::default()).unwrap())
    };
    assert!(matches!(errors(sides(impostor(), member(2), |meant| meant), true)[1], HandshakeError::WrongKey));
    assert!(matches!(errors(sides(member(2), impostor(), |meant| meant), true)[0], HandshakeError::WrongKey));
}

#[test]
fn a_key_outside_the_roster_makes_no_credentials() {
    let made = Credentials::new(SigningKey::from_seed(&[9; 32]).unwrap(), member(1).roster.clone(), Suite::default());
    assert!(matches!(made, Err(HandshakeError::NotInRoster)));
}

#[test]
fn a_member_that_names_no_protocol_is_refused() {
    let [mut initiator, responder] = sides(member(1), member(2), |meant| meant);
    let mut config = (*initiator.credentials.client.admitting(|_| true)).clone();
    config.alpn_protocols.clear();
    initiator.tls = ClientConnection::new(config.into(), tls::server_name()).unwrap().into();
    initiator.say(&Hello { job: JobId([1; 16]), from: initiator.own.id, rank: None, to: responder.own.id }.encode());
    assert!(matches!(run([initiator, responder], 999, true, |_, _| {})[1], Some(Err(HandshakeError::NotSectcp))));
}

#[test]
fn many_short_records_are_cut_off_at_the_same_limit_as_a_long_one() {
    let [_, mut responder] = sides(member(1), member(2), |meant| meant);
    // A ClientHello that announces 60,000 bytes, and comes 1,000 at a time.
    let record = [&[22, 3, 1, 3, 232, 1, 0, 234, 96][..], &[0; 996]].concat();
    assert!(feed(&mut responder, &mut record.repeat(8), 999, true).is_none());
    assert!(matches!(feed(&mut responder, &mut record.clone(), 999, true), Some(Err(HandshakeError::NotSectcp))));
}

#[test]
fn a_malformed_hello_or_verdict_is_refused() {
    assert!(Hello::decode(&[0; 52]).is_ok() && Hello::decode(&[0; 51]).is_err() && Hello::decode(&[0; 53]).is_err());
    assert!(Verdict::decode(&[0]).is_ok() && Verdict::decode(&[4]).is_err() && Verdict::decode(&[0, 0]).is_err());
}

#[test]
fn another_job_is_refused_even_with_the_same_keys() {
    let other = node(1, &[1, 2, 3], 2, Suite::default());
    assert!(matches!(
        errors(sides(other, member(2), |meant| meant), true),
        [HandshakeError::OtherJob, HandshakeError::OtherJob]
    ));
}

#[test]
fn a_connection_steered_to_another_node_or_rank_is_refused() {
    let to_node = sides(member(1), member(3), |reached| Interface { node: member(2).key.public(), ..reached });
    assert!(matches!(errors(to_node, true)[0], HandshakeError::WrongKey));
    let to_rank = sides(member(1), member(2), |reached| Interface { id: InterfaceId::random(), ..reached });
    assert!(matches!(errors(to_rank, true), [HandshakeError::OtherInterface, HandshakeError::OtherInterface]));
}

#[test]
fn another_suite_and_a_duplicate_are_refused() {
    let other = node(1, &[1, 2, 3], 1, Suite::Aes256Gcm);
    assert!(matches!(
        errors(sides(other, member(2), |meant| meant), true)[1],
        HandshakeError::Tls(rustls::Error::NoApplicationProtocol)
    ));
    assert!(matches!(errors(sides(member(1), member(2), |meant| meant), false)[0], HandshakeError::Duplicate));
}

#[test]
fn an_altered_flight_never_gives_the_initiator_a_session() {
    let (a, b) = (member(1), member(2));
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..80 {
        let outcomes = run(sides(a.clone(), b.clone(), |meant| meant), 999, true, |flight, bytes| {
            if flight == round % 4 {
                // The version in the header of a flight's first record is a legacy field that TLS ignores.
                let at = bytes.len() - 1 - random.usize(..bytes.len().min(500) - 11);
                bytes[at] ^= 1 << random.u8(..8);
            }
        });
        assert!(!matches!(outcomes[0], Some(Ok(_))), "round {round}");
    }
}

#[test]
fn garbage_and_oversized_records_are_refused_at_their_header() {
    for header in [&b"GET /"[..], &[22, 3, 1, 0x40, 0], &[22, 3, 1, 0, 0]] {
        let [_, mut responder] = sides(member(1), member(2), |meant| meant);
        assert!(matches!(feed(&mut responder, &mut header.to_vec(), 999, true), Some(Err(HandshakeError::NotSectcp))));
    }
}

#[test]
fn a_job_that_chooses_aes_gcm_shakes_hands_with_it_too() {
    use rustls::CipherSuite::{TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256};
    let cases = [(Suite::Aes256Gcm, TLS13_AES_256_GCM_SHA384), (Suite::Aegis128X2, TLS13_CHACHA20_POLY1305_SHA256)];
    for (suite, expected) in cases {
        let [from, reached] = [1, 2].map(|own| node(own, &[1, 2], 1, suite));
        let [mut initiator, mut responder] = sides(from, reached, |meant| meant);
        let mut client_hello = Vec::new();
        initiator.output(&mut client_hello);
        assert!(feed(&mut responder, &mut client_hello, 999, true).is_none());
        assert_eq!(responder.tls.negotiated_cipher_suite().unwrap().suite(), expected);
    }
}
