//! Proof that an agent has erased a job.
//!
//! An agent takes a new key when it erases a job. An owner who returns and meets another key cannot tell that from an
//! impostor, so the agent keeps a statement that it signed with the old key.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use secmpi_proto::frame;
use secmpi_proto::liveness::Loss;
use secmpi_proto::session::{Opening, Retirement};
use secmpi_wire::{PublicKey, SigningKey};

use crate::tls::{ANOTHER_KEY, Carrier, classify};

const PURPOSE: &str = "key retirement";
/// An owner who returns after more jobs than this gets no proof, and must give the job up by hand.
const MAX_KEPT: usize = 1024;

/// The keys that an agent has retired, oldest first.
#[derive(Clone, Default)]
pub struct Retirements(Arc<Mutex<VecDeque<(PublicKey, Retirement)>>>);

impl Retirements {
    /// Call this only when nothing is left of the job that had `key`.
    pub fn add(&self, key: &SigningKey) {
        let retirement = Retirement(key.sign(PURPOSE, &key.public().0));
        let mut kept = self.lock();
        if kept.len() == MAX_KEPT {
            kept.pop_front();
        }
        kept.push_back((key.public(), retirement));
    }

    pub(crate) fn find(&self, wanted: PublicKey) -> Option<Retirement> {
        self.lock().iter().find(|(key, _)| *key == wanted).map(|(_, retirement)| *retirement)
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<(PublicKey, Retirement)>> {
        self.0.lock().expect("nothing panics while it holds the retirements")
    }
}

/// Returns the connection if its peer has proved the `expected` key. Any other peer is sent only that public key, and
/// may answer with proof that it is retired.
pub async fn expect_key(mut carrier: Carrier, expected: PublicKey) -> Result<Carrier, Loss> {
    if carrier.peer == expected {
        return Ok(carrier);
    }
    frame::send(&mut carrier.stream, &Opening::AskForRetirement(expected)).await.map_err(classify)?;
    let answer = frame::receive::<Option<Retirement>>(&mut carrier.stream).await;
    match answer {
        Ok(Some(Retirement(signature))) if expected.verify(PURPOSE, &expected.0, &signature).is_ok() => {
            Err(Loss::Gone("its agent has erased the job".into()))
        }
        _ => Err(Loss::Unreachable(ANOTHER_KEY.into())),
    }
}
