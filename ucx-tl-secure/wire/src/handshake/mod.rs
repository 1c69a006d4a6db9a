//! From a fresh byte stream to a pair of record keys.
//!
//! ```text
//! initiator                                   responder
//!           <-- TLS 1.3, both keys in the roster -->
//!   Hello: job, own interface, the one meant  -->
//!                                             <--  Verdict
//!           <----------- records ----------->
//! ```
//!
//! Hello and Verdict are TLS application data. [`Handshake::input`] asks for no byte beyond the current TLS record,
//! so rustls never sees one of our records.

mod error;
mod messages;
#[cfg(test)]
mod tests;

pub use error::HandshakeError;
pub use messages::Interface;

use crate::crypto::self_test;
use crate::keys::{Keys, SECRET};
use crate::record::{Opener, Sealer};
use crate::tls::{Ciphers, ClientTemplate};
use crate::{InterfaceId, PublicKey, Roster, SigningKey, Suite, tls};
use messages::{Hello, Verdict};
use rustls::{ClientConnection, Connection, ServerConfig, ServerConnection};
use std::collections::HashMap;
use std::io::{Read, Write};
use std::sync::Arc;
use zeroize::Zeroizing;

const VERSION: u8 = 1;
const TLS_HEADER: usize = 5;
/// A whole handshake is about 1.8 KB each way; this bounds what a stranger can make us hold or parse.
const MAX_INPUT: usize = 8 << 10;

/// What a rank needs to shake hands: its node's key, the roster and the job's suite.
pub struct Credentials {
    key: Arc<SigningKey>,
    roster: Roster,
    suite: Suite,
    nodes: Arc<HashMap<PublicKey, usize>>,
    client: ClientTemplate,
    server: Arc<ServerConfig>,
}

impl Credentials {
    pub fn new(key: SigningKey, roster: Roster, suite: Suite) -> Result<Self, HandshakeError> {
        if !self_test(suite)? {
            return Err(HandshakeError::SelfTest(suite));
        }
        let nodes: Arc<HashMap<_, _>> = Arc::new(roster.nodes.iter().map(|node| node.key).zip(0..).collect());
        if !nodes.contains_key(&key.public()) {
            return Err(HandshakeError::NotInRoster);
        }
        let (key, admitted) = (Arc::new(key), nodes.clone());
        let is_admitted = move |peer: &PublicKey| admitted.contains_key(peer);
        // Whoever chooses AES-GCM for records may be bound to approved algorithms, and so gets no ChaCha20 here either.
        let offered = if suite == Suite::Aes256Gcm { Ciphers::AesOnly } else { Ciphers::ChaChaFirst };
        let client = ClientTemplate::new(offered, key.clone(), &alpn(suite));
        let server = tls::server_config_for(Ciphers::ChaChaFirst, key.clone(), &alpn(suite), is_admitted);
        Ok(Self { key, roster, suite, nodes, client, server })
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// The roster's index of the node that has `key`.
    pub fn node_of(&self, key: &PublicKey) -> Option<usize> {
        self.nodes.get(key).copied()
    }

    /// A new interface on this node.
    pub fn new_interface(&self, rank: Option<u32>) -> Interface {
        Interface { node: self.key.public(), id: InterfaceId::random(), rank }
    }

    /// The interface as messages name it: "rank 3 on node-b".
    pub fn describe(&self, interface: &Interface) -> String {
        let node = self.node_of(&interface.node).map_or("an unknown node", |index| &self.roster.nodes[index].name);
        match interface.rank {
            Some(rank) => format!("rank {rank} on {node}"),
            None => format!("a process on {node}"),
        }
    }
}

fn alpn(suite: Suite) -> Vec<u8> {
    format!("sectcp/{VERSION}+{}", suite.name()).into_bytes()
}

/// The outcome of a handshake: whom it reached, and the only way to exchange records with them.
pub struct Session {
    pub peer: Interface,
    pub sealer: Sealer,
    pub opener: Opener,
}

/// One side of a handshake. Whatever it returns, send [`Self::output`] before going on or hanging up.
pub struct Handshake {
    credentials: Arc<Credentials>,
    own: Interface,
    /// Whom the initiator means to reach; `None` on the responder.
    meant: Option<Interface>,
    tls: Connection,
    /// The TLS record that is arriving, and how much of it is here.
    record: Vec<u8>,
    filled: usize,
    received: usize,
}

impl Handshake {
    pub fn initiate(credentials: Arc<Credentials>, own: Interface, peer: Interface) -> Result<Self, HandshakeError> {
        credentials.node_of(&peer.node).ok_or(HandshakeError::OtherJob)?;
        let config = credentials.client.admitting(move |key| *key == peer.node);
        let tls = ClientConnection::new(config, tls::server_name())?.into();
        let hello = Hello { job: credentials.roster.job, from: own.id, rank: own.rank, to: peer.id };
        let mut handshake = Self::new(credentials, own, Some(peer), tls);
        // rustls holds this back until the responder has proved its key.
        handshake.say(&hello.encode());
        Ok(handshake)
    }

    pub fn respond(credentials: Arc<Credentials>, own: Interface) -> Result<Self, HandshakeError> {
        let tls = ServerConnection::new(credentials.server.clone())?.into();
        Ok(Self::new(credentials, own, None, tls))
    }

    fn new(credentials: Arc<Credentials>, own: Interface, meant: Option<Interface>, tls: Connection) -> Self {
        Self { credentials, own, meant, tls, record: vec![0; TLS_HEADER], filled: 0, received: 0 }
    }

    /// Appends the bytes that are due to be sent.
    pub fn output(&mut self, out: &mut Vec<u8>) {
        while self.tls.wants_write() {
            self.tls.write_tls(out).expect("a vector takes all");
        }
    }

    /// Where the next bytes from the stream go. Report them with [`Self::received`].
    pub fn input(&mut self) -> &mut [u8] {
        &mut self.record[self.filled..]
    }

    /// Whether the other end has sent anything.
    pub fn has_heard(&self) -> bool {
        self.received > 0
    }

    /// Takes `count` new bytes of [`Self::input`].
    ///
    /// A responder calls `welcome` with the authenticated initiator, and declines it as a duplicate on `false`.
    pub fn received(
        &mut self,
        count: usize,
        welcome: impl FnOnce(&Interface) -> bool,
    ) -> Result<Option<Session>, HandshakeError> {
        self.filled += count;
        self.received += count;
        if self.filled < self.record.len() {
            return Ok(None);
        }
        if let [20..=23, 3, 3, high, low] | [22, 3, 1, high, low] = self.record[..] {
            let length = usize::from(u16::from_be_bytes([high, low]));
            if length == 0 || self.received + length > MAX_INPUT {
                return Err(HandshakeError::NotSectcp);
            }
            self.record.resize(TLS_HEADER + length, 0);
            return Ok(None);
        }
        if self.record.len() == TLS_HEADER {
            return Err(HandshakeError::NotSectcp);
        }
        let Some(message) = self.process_record()? else { return Ok(None) };
        let peer = match self.meant {
            Some(peer) => Verdict::decode(&message)?.into_result().map(|()| peer)?,
            None => self.judge(&Hello::decode(&message)?, welcome)?,
        };
        let sealer = Sealer::new(self.keys(&peer, self.meant.is_some())?);
        Ok(Some(Session { peer, sealer, opener: Opener::new(self.keys(&peer, self.meant.is_none())?) }))
    }

    /// Gives the complete record to rustls, and returns the application data that it held, if any.
    fn process_record(&mut self) -> Result<Option<Vec<u8>>, HandshakeError> {
        let mut unread = self.record.as_slice();
        while !unread.is_empty() {
            self.tls.read_tls(&mut unread).ok().filter(|&count| count > 0).ok_or(HandshakeError::NotSectcp)?;
        }
        self.record.truncate(TLS_HEADER);
        self.filled = 0;
        let mut message = vec![0; self.tls.process_new_packets()?.plaintext_bytes_to_read()];
        if message.is_empty() {
            return Ok(None);
        }
        // rustls lets a peer go on that names no protocol at all.
        if self.tls.alpn_protocol() != Some(&alpn(self.credentials.suite)) {
            return Err(HandshakeError::NotSectcp);
        }
        self.tls.reader().read_exact(&mut message).map_err(|_| HandshakeError::NotSectcp)?;
        Ok(Some(message))
    }

    fn judge(&mut self, hello: &Hello, welcome: impl FnOnce(&Interface) -> bool) -> Result<Interface, HandshakeError> {
        let node = tls::peer_key(&self.tls).ok_or(HandshakeError::WrongKey)?;
        let peer = Interface { node, id: hello.from, rank: hello.rank };
        let verdict = if hello.job != self.credentials.roster.job {
            Verdict::OtherJob
        } else if hello.to != self.own.id {
            Verdict::OtherInterface
        } else if !welcome(&peer) {
            Verdict::Duplicate
        } else {
            Verdict::Accepted
        };
        self.say(&[verdict as u8]);
        verdict.into_result().map(|()| peer)
    }

    fn say(&mut self, message: &[u8]) {
        self.tls.writer().write_all(message).expect("rustls buffers 64 KiB");
    }

    fn keys(&self, peer: &Interface, from_initiator: bool) -> Result<Keys, HandshakeError> {
        let Credentials { suite, roster, .. } = &*self.credentials;
        let (initiator, responder) = if self.meant.is_some() { (self.own.id, peer.id) } else { (peer.id, self.own.id) };
        let context =
            [&roster.job.0[..], &initiator.0, &responder.0, &[u8::from(from_initiator)], &alpn(*suite)].concat();
        let mut secret = Zeroizing::new([0; SECRET]);
        self.tls.export_keying_material(&mut secret[..], b"EXPORTER-sectcp", Some(&context))?;
        Ok(Keys::new(*suite, &secret)?)
    }
}
