//! The record keys of a connection that carries a job's private network between two agents.

use rustls::ConnectionCommon;
use zeroize::Zeroizing;

use crate::crypto::self_test;
use crate::handshake::HandshakeError;
use crate::keys::{Keys, SECRET};
use crate::record::{Opener, Sealer};
use crate::{JobId, Suite};

/// Not the label of the ranks' keys, so that neither kind of connection can stand in for the other.
const LABEL: &[u8] = b"EXPORTER-secmpi-packets";

/// Derives both directions' keys from a completed handshake. Call it once for each connection.
pub fn packet_keys<Side>(
    connection: &ConnectionCommon<Side>,
    is_client: bool,
    job: JobId,
    suite: Suite,
) -> Result<(Sealer, Opener), HandshakeError> {
    if !self_test(suite)? {
        return Err(HandshakeError::SelfTest(suite));
    }
    let keys = |is_from_client: bool| -> Result<Keys, HandshakeError> {
        let context = [&job.0[..], &[u8::from(is_from_client)], suite.name().as_bytes()].concat();
        let mut secret = Zeroizing::new([0; SECRET]);
        connection.export_keying_material(&mut secret[..], LABEL, Some(&context))?;
        Ok(Keys::new(suite, &secret)?)
    };
    Ok((Sealer::new(keys(is_client)?), Opener::new(keys(!is_client)?)))
}
