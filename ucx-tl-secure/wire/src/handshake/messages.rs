//! The two messages that follow TLS, and the name of an interface.

use super::HandshakeError;
use crate::{InterfaceId, JobId, PublicKey};

const NO_RANK: u32 = u32::MAX;

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interface {
    pub node: PublicKey,
    pub id: InterfaceId,
    /// For messages only.
    pub rank: Option<u32>,
}

impl Interface {
    pub const LEN: usize = 52;

    pub fn encode(&self) -> [u8; Self::LEN] {
        [&self.node.0[..], &self.id.0, &encode_rank(self.rank)].concat().try_into().expect("the parts add up")
    }

    pub fn decode(bytes: &[u8; Self::LEN]) -> Self {
        Self {
            node: PublicKey(field(bytes, 0)),
            id: InterfaceId(field(bytes, 32)),
            rank: decode_rank(field(bytes, 48)),
        }
    }
}

pub(super) struct Hello {
    pub(super) job: JobId,
    pub(super) from: InterfaceId,
    pub(super) to: InterfaceId,
    pub(super) rank: Option<u32>,
}

impl Hello {
    const LEN: usize = 52;

    pub(super) fn encode(&self) -> Vec<u8> {
        [&self.job.0[..], &self.from.0, &self.to.0, &encode_rank(self.rank)].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, HandshakeError> {
        if bytes.len() != Self::LEN {
            return Err(HandshakeError::NotSectcp);
        }
        let (from, to) = (InterfaceId(field(bytes, 16)), InterfaceId(field(bytes, 32)));
        Ok(Self { job: JobId(field(bytes, 0)), from, to, rank: decode_rank(field(bytes, 48)) })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Verdict {
    Accepted = 0,
    Duplicate = 1,
    OtherInterface = 2,
    OtherJob = 3,
}

impl Verdict {
    pub(super) fn decode(bytes: &[u8]) -> Result<Self, HandshakeError> {
        let all = [Self::Accepted, Self::Duplicate, Self::OtherInterface, Self::OtherJob];
        all.into_iter().find(|&verdict| bytes == [verdict as u8]).ok_or(HandshakeError::NotSectcp)
    }

    pub(super) fn into_result(self) -> Result<(), HandshakeError> {
        match self {
            Self::Accepted => Ok(()),
            Self::Duplicate => Err(HandshakeError::Duplicate),
            Self::OtherInterface => Err(HandshakeError::OtherInterface),
            Self::OtherJob => Err(HandshakeError::OtherJob),
        }
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("the caller checked the length")
}

fn encode_rank(rank: Option<u32>) -> [u8; 4] {
    rank.unwrap_or(NO_RANK).to_le_bytes()
}

fn decode_rank(bytes: [u8; 4]) -> Option<u32> {
    Some(u32::from_le_bytes(bytes)).filter(|&rank| rank != NO_RANK)
}
