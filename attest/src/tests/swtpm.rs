//! A software TPM on loopback, and the means to dress it as a chip or as a cloud's vTPM.

use super::skip;
use crate::x509;
use rcgen::{CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose, PublicKeyData};
use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use tempfile::TempDir;
use tss_esapi::Context;
use tss_esapi::abstraction::{AsymmetricAlgorithmSelection::Ecc, DefaultKey, ek};
use tss_esapi::attributes::NvIndexAttributes;
use tss_esapi::handles::{NvIndexTpmHandle, PcrHandle};
use tss_esapi::interface_types::algorithm::HashingAlgorithm::Sha256;
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::resource_handles::{Hierarchy, NvAuth, Provision};
use tss_esapi::interface_types::session_handles::AuthSession::Password;
use tss_esapi::structures::{Auth, CreatePrimaryKeyResult, DigestValues, NvPublic, Public};

pub struct Swtpm {
    process: Child,
    pub tcti: String,
    pub state: TempDir,
}

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn below(parent: &Self) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(rcgen::BasicConstraints::Constrained(0));
        params.distinguished_name.push(DnType::CommonName, "Chip intermediate");
        Self(CertifiedIssuer::signed_by(params, KeyPair::generate().unwrap(), &parent.0).unwrap())
    }

    pub fn der(&self) -> &[u8] {
        self.0.der()
    }

    pub fn pem(&self) -> String {
        x509::pem("CERTIFICATE", self.der())
    }

    pub fn certify(&self, key: &Public, usage: KeyUsagePurpose) -> Vec<u8> {
        let Public::Ecc { unique, .. } = key else { panic!("not a P-256 key") };
        let padded = |number: &[u8]| [&[0; 32][number.len()..], number].concat();
        let mut params = CertificateParams::default();
        (params.is_ca, params.key_usages) = (IsCa::ExplicitNoCa, vec![usage]);
        let point = Point([vec![4], padded(unique.x()), padded(unique.y())].concat());
        params.signed_by(&point, &self.0).unwrap().der().to_vec()
    }
}

struct Point(Vec<u8>);

impl PublicKeyData for Point {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl Swtpm {
    pub fn blank() -> Option<Self> {
        Self::start(tempfile::tempdir().unwrap())
    }

    /// With a P-256 endorsement key that `authority` has certified.
    pub fn endorsed_by(authority: &Authority) -> Option<Self> {
        let tpm = Self::blank()?;
        let template = ek::create_ek_public_from_default_template_2(Ecc(EccCurve::NistP256), DefaultKey).unwrap();
        let key = primary(&mut tpm.context(), template).out_public;
        // As in many chips, the index is larger than the certificate.
        tpm.store(0x01c0_000a, &[authority.certify(&key, KeyUsagePurpose::KeyAgreement), vec![0xff; 40]].concat());
        Some(tpm)
    }

    /// As `swtpm_setup` makes it, with RSA and P-384 keys. Its authority is `issuercert.pem` in the state directory.
    pub fn manufactured() -> Option<Self> {
        let state = tempfile::tempdir().unwrap();
        let (path, directory) = (|name| state.path().join(name), state.path().display());
        let authority =
            "statedir = @\nsigningkey = @/signkey.pem\nissuercert = @/issuercert.pem\ncertserial = @/serial\n";
        let setup = "create_certs_tool = swtpm_localca\ncreate_certs_tool_config = @/ca\ncreate_certs_tool_options = @/options\n";
        let options = "--platform-manufacturer test\n--platform-version 1\n--platform-model test\n";
        for (name, text) in [("ca", authority), ("setup", setup), ("options", options)] {
            fs::write(path(name), text.replace('@', &directory.to_string())).unwrap();
        }
        let mut command = Command::new("swtpm_setup");
        command.args(["--tpm2", "--create-ek-cert", "--config"]).arg(path("setup")).arg("--tpmstate").arg(state.path());
        let Ok(output) = command.output() else { return skip("swtpm_setup (swtpm-tools) is not installed") };
        assert!(output.status.success(), "{output:?}");
        Self::start(state)
    }

    fn start(state: TempDir) -> Option<Self> {
        // The TCTI needs two ports in a row, which another process may take before swtpm binds them.
        for _ in 0..20 {
            let port = 10_000 + u16::from_le_bytes(secmpi_wire::random()) % 10_000 * 2;
            if [port, port + 1].iter().any(|&port| TcpListener::bind(("127.0.0.1", port)).is_err()) {
                continue;
            }
            let Ok(mut process) = spawn(state.path(), port) else { return skip("swtpm is not installed") };
            while process.try_wait().unwrap().is_none() {
                if [port, port + 1].iter().all(|&port| TcpStream::connect(("127.0.0.1", port)).is_ok()) {
                    return Some(Self { process, tcti: format!("swtpm:host=127.0.0.1,port={port}"), state });
                }
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        }
        panic!("swtpm does not start");
    }

    pub fn context(&self) -> Context {
        secmpi_tss::load().unwrap();
        Context::new(self.tcti.parse().unwrap()).unwrap()
    }

    pub fn store(&self, index: u32, data: &[u8]) {
        self.define(index, data, None);
    }

    /// As OpenHCL makes the index of its report: for its owner to read, or whoever knows a random password.
    pub fn store_with_password(&self, index: u32, data: &[u8]) {
        self.define(index, data, Some(secmpi_wire::random::<8>()[..].try_into().unwrap()));
    }

    fn define(&self, index: u32, data: &[u8], password: Option<Auth>) {
        let attributes = NvIndexAttributes::builder().with_owner_write(true).with_owner_read(true);
        let attributes = attributes.with_auth_read(password.is_some()).with_no_da(true).build().unwrap();
        let public = NvPublic::builder()
            .with_nv_index(NvIndexTpmHandle::new(index).unwrap())
            .with_index_name_algorithm(Sha256)
            .with_index_attributes(attributes)
            .with_data_area_size(data.len());
        self.context().execute_with_session(Some(Password), |tpm| {
            let handle = tpm.nv_define_space(Provision::Owner, password, public.build().unwrap()).unwrap();
            for (offset, chunk) in (0..).step_by(512).zip(data.chunks(512)) {
                tpm.nv_write(NvAuth::Owner, handle, chunk.try_into().unwrap(), offset).unwrap();
            }
        });
    }

    pub fn remove(&self, index: u32) {
        let mut tpm = self.context();
        let handle = tpm.tr_from_tpm_public(index.try_into().unwrap()).unwrap().into();
        tpm.execute_with_session(Some(Password), |tpm| tpm.nv_undefine_space(Provision::Platform, handle)).unwrap();
    }

    pub fn extend(&self, pcr: PcrHandle, digest: [u8; 32]) {
        let mut values = DigestValues::new();
        values.set(Sha256, digest[..].try_into().unwrap());
        self.context().execute_with_session(Some(Password), |tpm| tpm.pcr_extend(pcr, values)).unwrap();
    }
}

pub fn primary(tpm: &mut Context, template: Public) -> CreatePrimaryKeyResult {
    tpm.execute_with_session(Some(Password), |tpm| {
        tpm.create_primary(Hierarchy::Endorsement, template, None, None, None, None)
    })
    .unwrap()
}

fn spawn(state: &Path, port: u16) -> std::io::Result<Child> {
    let socket = |port| format!("type=tcp,bindaddr=127.0.0.1,port={port}");
    let mut command = Command::new("swtpm");
    // SAFETY: the function makes one system call.
    unsafe { command.pre_exec(close_descriptors_on_exec) };
    command
        .args(["socket", "--tpm2", "--flags", "not-need-init,startup-clear", "--tpmstate"])
        .arg(format!("dir={}", state.display()))
        .args(["--server", &socket(port), "--ctrl", &socket(port + 1)])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
}

/// libtss2 opens its sockets without `SOCK_CLOEXEC`, and swtpm serves one connection until it closes. A new swtpm that
/// inherited another test's connection would therefore block that test, and two could block each other for ever.
fn close_descriptors_on_exec() -> std::io::Result<()> {
    // SAFETY: the call takes numbers, and closes nothing yet.
    let failed = unsafe { libc::close_range(3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC as i32) } != 0;
    if failed { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}

#[test]
fn a_new_tpm_inherits_no_socket_of_another_test() {
    let socket = std::os::unix::net::UnixDatagram::unbound().unwrap();
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::empty()).unwrap();
    let Some(tpm) = Swtpm::blank() else { return };
    let target = |process: u32| fs::read_link(format!("/proc/{process}/fd/{}", socket.as_raw_fd())).ok();
    assert_ne!(target(tpm.process.id()), target(std::process::id()));
}

impl Drop for Swtpm {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
