//! The few TPM 2.0 commands that the loader needs (TPM 2.0 Library, part 3), over any transport.

use crate::bytes::{Reader, concatenate};

/// Room for any of these commands and their responses.
pub type Buffer = [u8; 1024];
/// Tag (2), size (4), and the command or response code (4).
pub const HEADER_SIZE: usize = 10;

const NO_SESSIONS: [u8; 2] = [0x80, 0x01];
const SESSIONS: [u8; 2] = [0x80, 0x02];
const EMPTY_PASSWORD: &[u8] = &[0, 0, 0, 9, 0x40, 0, 0, 9, 0, 0, 0, 0, 0];
const ENDORSEMENT_HIERARCHY: [u8; 4] = [0x40, 0, 0, 0x0b];
const SHA256: [u8; 2] = [0, 0x0b];

const CREATE_PRIMARY: u32 = 0x131;
const STARTUP: u32 = 0x144;
const QUOTE: u32 = 0x158;
const FLUSH_CONTEXT: u32 = 0x165;
const PCR_EXTEND: u32 = 0x182;

const ALREADY_STARTED: u32 = 0x100;
const RETRY: u32 = 0x922;

/// A sized TPMT_PUBLIC. The same TPM always derives the same key from it. Without noDA, each power-off would count
/// as a wrong password, and the third would lock the key.
const ATTESTATION_KEY_TEMPLATE: &[u8] = &[
    0, 24, 0, 0x23, 0, 0x0b, // ECC, named by SHA-256
    0, 0x05, 0x04, 0x72, // restricted, sign, noDA, userWithAuth, sensitiveDataOrigin, fixedParent, fixedTPM
    0, 0, 0, 0x10, // no policy, no symmetric key
    0, 0x18, 0, 0x0b, 0, 0x03, 0, 0x10, // ECDSA with SHA-256 on P-256, no KDF
    0, 0, 0, 0, // an empty point
];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TpmError {
    #[error("the TPM does not answer")]
    Silent,
    #[error("the TPM's answer is malformed")]
    Malformed,
    #[error("the TPM refused command {command:#x} with code {code:#x}")]
    Refused { command: u32, code: u32 },
}

/// A loaded attestation key.
pub struct AttestationKey<'a> {
    handle: [u8; 4],
    /// Its TPMT_PUBLIC.
    pub public: &'a [u8],
}

pub trait Tpm {
    fn send(&mut self, command: &[u8]) -> Result<(), TpmError>;
    /// Fills `part` with the next bytes of the response.
    fn receive(&mut self, part: &mut [u8]) -> Result<(), TpmError>;

    fn start(&mut self) -> Result<(), TpmError> {
        match call(self, NO_SESSIONS, STARTUP, &[&[0, 0]], &mut [0; _]) {
            Ok(_) | Err(TpmError::Refused { code: ALREADY_STARTED, .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn extend(&mut self, pcr: u8, digest: &[u8; 32]) -> Result<(), TpmError> {
        let parts: [&[u8]; _] = [&[0, 0, 0, pcr], EMPTY_PASSWORD, &[0, 0, 0, 1], &SHA256, digest];
        call(self, SESSIONS, PCR_EXTEND, &parts, &mut [0; _]).map(drop)
    }

    fn attestation_key<'a>(&mut self, buffer: &'a mut Buffer) -> Result<AttestationKey<'a>, TpmError> {
        let (no_secret, no_creation_data) = (&[0, 4, 0, 0, 0, 0], &[0; 6]);
        let parts: [&[u8]; _] =
            [&ENDORSEMENT_HIERARCHY, EMPTY_PASSWORD, no_secret, ATTESTATION_KEY_TEMPLATE, no_creation_data];
        let mut response = Reader(call(self, SESSIONS, CREATE_PRIMARY, &parts, buffer)?);
        let (handle, _parameters_size, public) = (response.array(), response.u32(), response.sized());
        handle.zip(public).map(|(handle, public)| AttestationKey { handle, public }).ok_or(TpmError::Malformed)
    }

    /// Quotes one register and unloads the key. Gives the TPMS_ATTEST and its TPMT_SIGNATURE.
    fn quote<'a>(
        &mut self,
        key: &AttestationKey,
        pcr: u8,
        buffer: &'a mut Buffer,
    ) -> Result<(&'a [u8], &'a [u8]), TpmError> {
        let (no_nonce, the_keys_scheme, selection) = (&[0, 0], &[0, 0x10], (1u32 << pcr).to_le_bytes());
        let parts: [&[u8]; _] =
            [&key.handle, EMPTY_PASSWORD, no_nonce, the_keys_scheme, &[0, 0, 0, 1], &SHA256, &[3], &selection[..3]];
        let mut response = Reader(call(self, SESSIONS, QUOTE, &parts, buffer)?);
        let mut parameters = Reader(response.u32().and_then(|size| response.take(size as usize)).unwrap_or_default());
        let quote = parameters.sized().ok_or(TpmError::Malformed)?;
        call(self, NO_SESSIONS, FLUSH_CONTEXT, &[&key.handle], &mut [0; _])?;
        Ok((quote, parameters.0))
    }
}

/// Runs one command, and gives its response without the header.
fn call<'a>(
    tpm: &mut (impl Tpm + ?Sized),
    tag: [u8; 2],
    command: u32,
    parts: &[&[u8]],
    response: &'a mut Buffer,
) -> Result<&'a [u8], TpmError> {
    let mut request: Buffer = [0; _];
    let size = HEADER_SIZE + concatenate(&mut request[HEADER_SIZE..], parts).expect("the commands are short");
    concatenate(&mut request, &[&tag, &(size as u32).to_be_bytes(), &command.to_be_bytes()]);
    let mut outcome = (RETRY, 0);
    // A TPM asks for a retry once after start-up, on the first use of a key.
    for _ in 0..3 {
        tpm.send(&request[..size])?;
        outcome = read_response(tpm, response)?;
        if outcome.0 != RETRY {
            break;
        }
    }
    match outcome {
        (0, length) => Ok(&response[..length]),
        (code, _) => Err(TpmError::Refused { command, code }),
    }
}

fn read_response(tpm: &mut (impl Tpm + ?Sized), body: &mut Buffer) -> Result<(u32, usize), TpmError> {
    let mut header = [0; HEADER_SIZE];
    tpm.receive(&mut header)?;
    let mut fields = Reader(&header[2..]);
    let length = fields.u32().and_then(|size| (size as usize).checked_sub(HEADER_SIZE));
    let (length, code) = length.zip(fields.u32()).ok_or(TpmError::Malformed)?;
    tpm.receive(body.get_mut(..length).ok_or(TpmError::Malformed)?)?;
    Ok((code, length))
}
