//! The TPM commands that collection needs, through libtss2. Dropping a connection flushes its keys and sessions.

use crate::bytes::Bytes;
use crate::collect::device::Collected;
use crate::evidence::Credential;
use crate::pcr::PCR_COUNT;
use crate::session::sha384;
use tss_esapi::abstraction::{AsymmetricAlgorithmSelection, DefaultKey, ek, nv, pcr};
use tss_esapi::attributes::{NvIndexAttributes, ObjectAttributesBuilder};
use tss_esapi::constants::{CapabilityType, PropertyTag, SessionType};
use tss_esapi::handles::{AuthHandle, KeyHandle, NvIndexTpmHandle, PcrHandle, TpmHandle};
use tss_esapi::interface_types::algorithm::{
    HashingAlgorithm::{Sha256, Sha384},
    PublicAlgorithm,
};
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::resource_handles::{Hierarchy, NvAuth, Provision};
use tss_esapi::interface_types::session_handles::AuthSession::{self, Password};
use tss_esapi::structures::{
    CapabilityData, DigestValues, EccPoint, EccScheme, HashScheme, NvPublic, PcrSelectionList, PcrSlot, Public,
    PublicBuilder, PublicEccParametersBuilder, SignatureScheme, SymmetricDefinition,
};
use tss_esapi::traits::{Marshall, UnMarshall};
use tss_esapi::{Context, Error, TctiNameConf, WrapperErrorKind};

const FIRST_NV_INDEX: u32 = 0x0100_0000;

pub(super) struct Connection {
    context: Context,
    /// The NV indices that exist. Asking for any other would make libtss2 print an error.
    indices: Vec<u32>,
}

impl Connection {
    pub fn open(tcti: &TctiNameConf) -> Collected<Self> {
        secmpi_tss::load().map_err(|cause| format!("its TPM needs libtss2, from the package tpm2-tss: {cause}"))?;
        let unreachable = |cause| format!("cannot reach its TPM ({cause}); the agent's user may need the group `tss`");
        let mut tpm = Self { context: Context::new(tcti.clone()).map_err(unreachable)?, indices: Vec::new() };
        tpm.indices = tpm.run("list its storage", list_indices)?;
        Ok(tpm)
    }

    fn run<T>(&mut self, task: &str, work: impl FnOnce(&mut Context) -> tss_esapi::Result<T>) -> Collected<T> {
        work(&mut self.context).map_err(|cause| format!("its TPM failed to {task}: {cause}"))
    }

    pub fn has(&self, index: u32) -> bool {
        self.indices.contains(&index)
    }

    /// Reads with the index's own empty password where it has one, since a chip's owner may have set theirs.
    pub fn read(&mut self, index: u32) -> Collected<Vec<u8>> {
        self.read_by(index, true)
    }

    /// For an index that has a password which nobody knows.
    pub fn read_as_owner(&mut self, index: u32) -> Collected<Vec<u8>> {
        self.read_by(index, false)
    }

    fn read_by(&mut self, index: u32, prefer_itself: bool) -> Collected<Vec<u8>> {
        self.run(&format!("read NV index {index:#x}"), |context| {
            let index = NvIndexTpmHandle::new(index)?;
            let handle = context.tr_from_tpm_public(index.into())?.into();
            let by_itself = prefer_itself && context.nv_read_public(handle)?.0.attributes().auth_read();
            let authority = if by_itself { NvAuth::NvIndex(handle) } else { NvAuth::Owner };
            context.execute_with_session(Some(Password), |context| nv::read_full(context, authority, index))
        })
    }

    pub fn is_made_by(&mut self, maker: [u8; 4]) -> Collected<bool> {
        let found = self.run("name its maker", |context| context.get_tpm_property(PropertyTag::Manufacturer))?;
        Ok(found == Some(u32::from_be_bytes(maker)))
    }

    /// Leaves `message` in a new index of `room` bytes, and returns what is there after `work`.
    pub fn through_index(
        &mut self,
        message: &[u8],
        room: usize,
        work: impl FnOnce(u32) -> Collected<()>,
    ) -> Collected<Vec<u8>> {
        let index = (FIRST_NV_INDEX..).find(|&index| !self.has(index)).expect("a TPM has few indices");
        let handle = self.run("make an NV index", |context| {
            let attributes = NvIndexAttributes::builder().with_auth_read(true).with_auth_write(true).build()?;
            let public =
                NvPublic::builder().with_nv_index(NvIndexTpmHandle::new(index)?).with_index_name_algorithm(Sha256);
            let public = public.with_index_attributes(attributes).with_data_area_size(room).build()?;
            context
                .execute_with_session(Some(Password), |context| context.nv_define_space(Provision::Owner, None, public))
        })?;
        let written = self.run("write an NV index", |context| {
            let write =
                |context: &mut Context| context.nv_write(NvAuth::NvIndex(handle), handle, message.try_into()?, 0);
            context.execute_with_session(Some(Password), write)
        });
        let answer = written.and_then(|()| work(index)).and_then(|()| self.read(index));
        let removed = self.run("remove an NV index", |context| {
            let handle = context.tr_from_tpm_public(index.try_into()?)?.into();
            context.execute_with_session(Some(Password), |context| context.nv_undefine_space(Provision::Owner, handle))
        });
        answer.and_then(|answer| removed.map(|()| answer))
    }

    pub fn pcrs(&mut self) -> Collected<Vec<[u8; 32]>> {
        self.run("read the SHA-256 bank of PCRs", |context| {
            // `read_all` would ask for ever if the bank were off.
            if context.pcr_read(all_pcrs()?)?.2.is_empty() {
                return Err(Error::WrapperError(WrapperErrorKind::UnsupportedParam));
            }
            let banks = pcr::read_all(context, all_pcrs()?)?;
            let value = |slot| banks.pcr_bank(Sha256)?.get_digest(slot)?.value().try_into().ok();
            slots()?
                .into_iter()
                .map(value)
                .collect::<Option<_>>()
                .ok_or(Error::WrapperError(WrapperErrorKind::WrongValueFromTpm))
        })
    }

    pub fn extend_owner_pcr(&mut self, digest: &[u8; 32], also_sha384: bool) -> Collected<()> {
        const _: () = assert!(crate::pcr::OWNER_PCR == 15);
        self.run("measure the owners", |context| {
            let mut values = DigestValues::new();
            values.set(Sha256, digest[..].try_into()?);
            if also_sha384 {
                values.set(Sha384, sha384(digest)[..].try_into()?);
            }
            context.execute_with_session(Some(Password), |context| context.pcr_extend(PcrHandle::Pcr15, values))
        })
    }

    /// A primary key, so that the TPM derives the same one for the quote and for activation. Also its TPMT_PUBLIC.
    pub fn attestation_key(&mut self) -> Collected<(KeyHandle, Bytes)> {
        self.run("derive the attestation key", |context| {
            let (handle, public) = primary(context, attestation_template()?)?;
            Ok((handle, Bytes(public.marshall()?)))
        })
    }

    pub fn key_from_template(&mut self, index: u32) -> Collected<KeyHandle> {
        let template = self.read(index)?;
        self.run("derive the provider's key", |context| Ok(primary(context, Public::unmarshall(&template)?)?.0))
    }

    pub fn persistent(&mut self, handle: u32) -> Collected<KeyHandle> {
        self.run(&format!("find key {handle:#x}"), |context| Ok(context.tr_from_tpm_public(handle.try_into()?)?.into()))
    }

    /// A TPMS_ATTEST of all PCRs and its TPMT_SIGNATURE, by the key's own scheme.
    pub fn quote(&mut self, key: KeyHandle, nonce: &[u8]) -> Collected<(Bytes, Bytes)> {
        self.run("quote", |context| {
            let quote =
                |context: &mut Context| context.quote(key, nonce.try_into()?, SignatureScheme::Null, all_pcrs()?);
            let (attest, signature) = context.execute_with_session(Some(Password), quote)?;
            Ok((Bytes(attest.marshall()?), Bytes(signature.marshall()?)))
        })
    }

    pub fn activate(&mut self, algorithm: AsymmetricAlgorithmSelection, credential: &Credential) -> Collected<Bytes> {
        let (key, _) = self.attestation_key()?;
        self.run("activate the credential", |context| {
            let (endorsement, public) =
                primary(context, ek::create_ek_public_from_default_template_2(algorithm, DefaultKey)?)?;
            let session = if public.object_attributes().user_with_auth() { Some(Password) } else { endorser(context)? };
            let (blob, seed) = (credential.blob[..].try_into()?, credential.encrypted_seed[..].try_into()?);
            let activate = |context: &mut Context| context.activate_credential(key, endorsement, blob, seed);
            Ok(context.execute_with_sessions((Some(Password), session, None), activate)?.value().into())
        })
    }
}

fn list_indices(context: &mut Context) -> tss_esapi::Result<Vec<u32>> {
    let mut indices: Vec<u32> = Vec::new();
    loop {
        let next = indices.last().map_or(FIRST_NV_INDEX, |last| last + 1);
        let (CapabilityData::Handles(handles), more) = context.get_capability(CapabilityType::Handles, next, 64)?
        else {
            return Ok(indices);
        };
        indices.extend(handles.iter().map(|&handle: &TpmHandle| u32::from(handle)));
        if !more || handles.is_empty() {
            return Ok(indices);
        }
    }
}

fn slots() -> tss_esapi::Result<Vec<PcrSlot>> {
    (0..PCR_COUNT).map(|index| PcrSlot::try_from(1u32 << index)).collect()
}

fn all_pcrs() -> tss_esapi::Result<PcrSelectionList> {
    PcrSelectionList::builder().with_selection(Sha256, &slots()?).build()
}

fn primary(context: &mut Context, template: Public) -> tss_esapi::Result<(KeyHandle, Public)> {
    let create =
        |context: &mut Context| context.create_primary(Hierarchy::Endorsement, template, None, None, None, None);
    context.execute_with_session(Some(Password), create).map(|key| (key.key_handle, key.out_public))
}

fn attestation_template() -> tss_esapi::Result<Public> {
    let attributes = ObjectAttributesBuilder::new()
        .with_fixed_tpm(true)
        .with_fixed_parent(true)
        .with_sensitive_data_origin(true)
        .with_user_with_auth(true)
        // The key has no password to guess, and nodes that are switched off abruptly must not lock it out.
        .with_no_da(true)
        .with_restricted(true)
        .with_sign_encrypt(true);
    let scheme = EccScheme::EcDsa(HashScheme::new(Sha256));
    let parameters = PublicEccParametersBuilder::new_unrestricted_signing_key(scheme, EccCurve::NistP256);
    PublicBuilder::new()
        .with_public_algorithm(PublicAlgorithm::Ecc)
        .with_name_hashing_algorithm(Sha256)
        .with_object_attributes(attributes.build()?)
        .with_ecc_parameters(parameters.with_restricted(true).build()?)
        .with_ecc_unique_identifier(EccPoint::default())
        .build()
}

/// A session that satisfies the policy of RSA 2048 and P-256 endorsement keys: the endorsement hierarchy's consent.
fn endorser(context: &mut Context) -> tss_esapi::Result<Option<AuthSession>> {
    let session =
        context.start_auth_session(None, None, None, SessionType::Policy, SymmetricDefinition::Null, Sha256)?;
    let policy = session.ok_or(Error::WrapperError(WrapperErrorKind::WrongValueFromTpm))?.try_into()?;
    let (nonce, hash, reference) = Default::default();
    context.execute_with_session(Some(Password), |context| {
        context.policy_secret(policy, AuthHandle::Endorsement, nonce, hash, reference, None)
    })?;
    Ok(session)
}
