//! Documents from AWS's NitroTPM. A request is left in an NV index, and a command of AWS's own replaces it by the answer.
//!
//! AWS's crate for this needs libtss2 4, which Debian 12 lacks.

use crate::bytes::Bytes;
use crate::collect::device::Collected;
use crate::collect::tpm::connection::Connection;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

const NSM_REQUEST: u32 = 0x2000_0001;
const WITH_SESSIONS: u16 = 0x8002;
/// TPM_RS_PW, with no nonce, no attributes and an empty password.
const NO_PASSWORD: [u8; 9] = [0x40, 0, 0, 9, 0, 0, 0, 0, 0];

/// Sends a command that libtss2 does not know, and returns the response.
pub(crate) type Raw = Box<dyn Fn(&[u8]) -> io::Result<Vec<u8>> + Send + Sync>;

pub(crate) struct Nitro {
    /// The manufacturer that such a TPM names.
    pub maker: [u8; 4],
    /// The size of the index.
    pub room: usize,
    pub send: Raw,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Attestation { user_data: Option<ByteBuf>, nonce: ByteBuf, public_key: ByteBuf },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Response {
    Attestation { document: ByteBuf },
    Error(String),
}

impl Nitro {
    /// The NitroTPM at `device`, which may be the kernel's resource manager.
    pub(super) fn at(device: String) -> Self {
        let device = without_resource_manager(Path::new(&device));
        let send = move |command: &[u8]| {
            let with_path = |cause: io::Error| io::Error::new(cause.kind(), format!("{}: {cause}", device.display()));
            transmit(&device, command).map_err(with_path)
        };
        Self { maker: *b"AMZN", room: 8192, send: Box::new(send) }
    }

    pub(super) fn document(&self, tpm: &mut Connection, nonce: &[u8], key: &[u8]) -> Collected<Bytes> {
        let request =
            Request::Attestation { user_data: None, nonce: nonce.to_vec().into(), public_key: key.to_vec().into() };
        let mut encoded = Vec::new();
        coset::cbor::into_writer(&request, &mut encoded).expect("a request can be encoded");
        let answer = tpm.through_index(&encoded, self.room, |index| self.command(index))?;
        match coset::cbor::from_reader(&answer[..])
            .map_err(|cause| format!("NitroTPM's answer is unusable: {cause}"))?
        {
            Response::Attestation { document } => Ok(Bytes(document.into_vec())),
            Response::Error(code) => Err(format!("NitroTPM gave no document: {code}")),
        }
    }

    /// The index is named twice: as the authority, and as the buffer.
    fn command(&self, index: u32) -> Collected<()> {
        let fields = [NSM_REQUEST, index, index, NO_PASSWORD.len() as u32].map(u32::to_be_bytes);
        let length = (2 + 4 + fields.as_flattened().len() + NO_PASSWORD.len()) as u32;
        let command = [&WITH_SESSIONS.to_be_bytes()[..], &length.to_be_bytes(), fields.as_flattened(), &NO_PASSWORD];
        let response = (self.send)(&command.concat()).map_err(|cause| format!("cannot reach its NitroTPM: {cause}"))?;
        match response.get(6..10) {
            Some([0, 0, 0, 0]) => Ok(()),
            code => Err(format!("NitroTPM refused the request with code {}", hex::encode(code.unwrap_or_default()))),
        }
    }
}

/// `/dev/tpm0` for `/dev/tpmrm0`. Linux's resource manager refuses a command that the TPM does not list, so AWS's
/// command goes to the TPM itself. NV indices are global, so the request can still be left through the manager.
fn without_resource_manager(device: &Path) -> PathBuf {
    let name = device.file_name().unwrap_or_default().to_string_lossy();
    match name.strip_prefix("tpmrm") {
        Some(number) => device.with_file_name(format!("tpm{number}")),
        None => device.to_owned(),
    }
}

fn transmit(device: &Path, command: &[u8]) -> io::Result<Vec<u8>> {
    let mut device = File::options().read(true).write(true).open(device)?;
    device.write_all(command)?;
    let mut response = vec![0; 4096];
    let length = device.read(&mut response)?;
    response.truncate(length);
    Ok(response)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A file stands in for each device: the command overwrites its start, and the rest is read as the response.
    #[test]
    fn the_command_goes_past_the_resource_manager_which_would_refuse_it() {
        const COMMAND_BYTES: usize = 31;
        let directory = tempfile::tempdir().unwrap();
        let device = |name: &str, code: u32| {
            let path = directory.path().join(name);
            let content = [&[0; COMMAND_BYTES][..], &[0x80, 1, 0, 0, 0, 10], &code.to_be_bytes()].concat();
            std::fs::write(&path, content).unwrap();
            path.display().to_string()
        };
        // TPM_RC_COMMAND_CODE, from the resource manager's layer.
        let manager = device("tpmrm0", 0x000b_0143);
        let request = |device: &String| Nitro::at(device.clone()).command(0x0100_0000);
        assert!(request(&manager).unwrap_err().contains("tpm0: No such file"));
        let tpm = device("tpm0", 0);
        assert_eq!((request(&manager), request(&tpm)), (Ok(()), Ok(())));
        device("tpm0", 0x0143);
        assert!(request(&manager).unwrap_err().contains("code 00000143"));
    }
}
