use super::*;
use crate::Suite;
use crate::keys::{Keys, Part};
use fastrand::Rng;

fn keys(suite: Suite) -> Keys {
    Keys::new(suite, &std::array::from_fn(|index| index as u8)).unwrap()
}

/// Random messages, and each as a sealed record. Keys ratchet every few records.
fn stream(suite: Suite, random: &mut Rng) -> (Vec<Vec<u8>>, Vec<Vec<u8>>) {
    let mut sealer = Sealer::new(keys(suite));
    sealer.ratchet_every(random.u64(1..4000));
    let mut one = |_| {
        let body = [0, 1, random.usize(..100), random.usize(..3000)][random.usize(..4)];
        let inline = random.usize(..=if body == 0 { MAX_INLINE } else { MAX_INLINE_WITH_BODY });
        let mut message = vec![0; inline + body];
        random.fill(&mut message);
        let mut record = [&[0; HEAD], &message[inline..]].concat();
        let source = if random.bool() { Body::From(&message[inline..]) } else { Body::InPlace(body) };
        assert_eq!(sealer.seal(RecordKind::Message, 3, &message[..inline], source, &mut record), Ok(HEAD + body));
        (message, record)
    };
    (0..12).map(&mut one).unzip()
}

/// Opens `bytes` as they arrive in random pieces, up to the first error.
fn receive(suite: Suite, mut bytes: &[u8], random: &mut Rng) -> (Vec<Vec<u8>>, Option<RecordError>) {
    let (mut opener, mut buffer, mut messages) = (Opener::new(keys(suite)), Vec::new(), Vec::new());
    loop {
        let step = match (opener.awaited(), buffer.first_chunk().copied()) {
            (Some(head), _) if buffer.len() >= head.body_len() => {
                let mut body: Vec<u8> = buffer.drain(..head.body_len()).collect();
                opener.open_body(None, &mut body).map(|()| messages.push([head.inline(), &body].concat()))
            }
            (None, Some(sealed)) => opener.open_head(&sealed).map(|head| {
                buffer.drain(..HEAD);
                messages.extend((head.body_len() == 0).then(|| head.inline().to_vec()));
            }),
            _ if bytes.is_empty() => return (messages, None),
            _ => {
                buffer.extend(bytes.split_off(..random.usize(1..=bytes.len().min(200))).unwrap());
                Ok(())
            }
        };
        if let Err(error) = step {
            return (messages, Some(error));
        }
    }
}

fn for_each_seed(check: impl Fn(Suite, &mut Rng)) {
    for seed in 0..300 {
        println!("seed {seed}");
        check(Suite::ALL[seed as usize % Suite::ALL.len()], &mut Rng::with_seed(seed));
    }
}

#[test]
fn any_split_of_the_stream_gives_the_messages() {
    for_each_seed(|suite, random| {
        let (messages, records) = stream(suite, random);
        assert_eq!(receive(suite, &records.concat(), random), (messages, None));
    });
}

#[test]
fn an_altered_replayed_reordered_or_dropped_record_stops_the_stream_there() {
    for_each_seed(|suite, random| {
        let (messages, mut records) = stream(suite, random);
        let at = random.usize(1..records.len() - 1);
        match random.u8(..4) {
            0 => {
                let byte = random.usize(..records[at].len());
                records[at][byte] ^= 1 << random.u8(..8);
            }
            1 => records.insert(at, records[random.usize(..at)].clone()),
            2 => records.swap(at, at + 1),
            _ => drop(records.remove(at)),
        }
        assert_eq!(receive(suite, &records.concat(), random), (messages[..at].to_vec(), Some(RecordError::BadTag)));
    });
}

#[test]
fn a_bad_body_is_wiped_and_nothing_opens_afterwards() {
    for suite in Suite::ALL {
        let (mut sealer, mut opener) = (Sealer::new(keys(suite)), Opener::new(keys(suite)));
        let (mut record, mut next, mut out) = ([0; HEAD + 100], [0; HEAD], [1; 100]);
        sealer.seal(RecordKind::GetData, 0, &[], Body::From(&[7; 100]), &mut record).unwrap();
        sealer.seal(RecordKind::Close, 0, &[], Body::NONE, &mut next).unwrap();
        record[HEAD + 99] ^= 1;
        opener.open_head(record.first_chunk().unwrap()).unwrap();
        assert_eq!(opener.open_body(Some(&record[HEAD..]), &mut out), Err(RecordError::BadTag));
        assert_eq!(out, [0; 100]);
        assert_eq!(opener.open_head(&next).unwrap_err(), RecordError::BadTag);
    }
}

#[test]
fn a_genuine_head_beyond_the_limits_is_refused() {
    let too_long = (MAX_BODY as u32 + 1).to_le_bytes();
    let heads: [&[u8]; 6] =
        [&[0], &[8], &[1, 0, 41], &[1, 0, 0, 2], &[1, 0, 25, 0, 1], &[&[1, 0, 0, 0], &too_long[..]].concat()];
    for start in heads {
        let mut head = [0; HEAD];
        head[..start.len()].copy_from_slice(start);
        let tag = keys(Suite::default()).seal(0, Part::Head, None, &mut head[..PLAIN_HEAD]).unwrap();
        head[PLAIN_HEAD..].copy_from_slice(&tag);
        assert_eq!(Opener::new(keys(Suite::default())).open_head(&head).unwrap_err(), RecordError::Malformed);
    }
}

#[test]
#[allow(unsafe_code)]
fn a_forked_child_cannot_seal() {
    for suite in Suite::ALL {
        let mut sealer = Sealer::new(keys(suite));
        let mut seal = || sealer.seal(RecordKind::Message, 0, b"x", Body::NONE, &mut [0; HEAD]);
        let mut status = -1;
        // SAFETY: the child allocates nothing, takes no lock, and exits.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(i32::from(seal() != Err(RecordError::Forked))),
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        assert_eq!((status, seal()), (0, Ok(HEAD)));
    }
}

#[test]
fn the_specifications_vectors_hold() {
    let specification: String =
        include_str!("../../../../docs/internals/wire-protocol.md").split_whitespace().collect();
    for suite in Suite::ALL {
        let (mut sealer, mut out) = (Sealer::new(keys(suite)), [0; 2 * HEAD + 6]);
        sealer.ratchet_every(1);
        let first = sealer.seal(RecordKind::Message, 5, b"hello", Body::From(b" world"), &mut out).unwrap();
        sealer.seal(RecordKind::Close, 0, &[], Body::NONE, &mut out[first..]).unwrap();
        assert!(
            specification.contains(&format!("{}:{}", suite.name(), hex::encode(out))),
            "{suite}: {}",
            hex::encode(out)
        );
    }
}
