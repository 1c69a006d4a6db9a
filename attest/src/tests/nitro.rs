//! NitroTPM's documents: synthetic ones, and their collection from a software TPM that is given AWS's command.

use super::swtpm::Swtpm;
use super::*;
use crate::bytes::Hex;
use crate::collect::device::TpmDevice;
use crate::collect::tpm::Tpm;
use crate::collect::tpm::nitro::{self, Nitro};
use crate::synthetic::nitro::{Aws, Instance};
use crate::synthetic::{Saved, save};
use secmpi_wire::Assurance;
use tss_esapi::abstraction::{nv, pcr};
use tss_esapi::handles::NvIndexTpmHandle;
use tss_esapi::interface_types::algorithm::HashingAlgorithm::Sha384;
use tss_esapi::interface_types::resource_handles::NvAuth;
use tss_esapi::interface_types::session_handles::AuthSession::Password;
use tss_esapi::structures::{PcrSelectionList, PcrSlot};

static AWS: LazyLock<Aws> = LazyLock::new(Aws::default);

fn appraise(instance: &Instance, rules: &str, alter: impl Fn(&mut Evidence)) -> Result<Record> {
    let (file, root, image) = (tempfile::NamedTempFile::new().unwrap(), AWS.root(), Aws::image());
    save(instance, file.path()).unwrap();
    let policy =
        format!("version = 1\nminimum = 'measured'\nsynthetic_vendors = ['''{root}''']\n{image}[aws]\n{rules}");
    let attester = Attester::bare(&owners(), Start::AtBoot).with_tpm_device(Saved(file.path().into()));
    attest_altered(Policy::parse(&policy).unwrap(), &attester, alter)
}

#[test]
fn a_listed_instance_with_the_images_pcrs_and_its_owners_is_measured() {
    let (mut instance, listed) = (AWS.instance("i-01", &owners()), "instances = [\"i-01\"]");
    assert_eq!(appraise(&instance, listed, |_| {}).unwrap().assurance(), Assurance::Measured);
    refused(appraise(&instance, "", |_| {}), Check::Chip, listed);
    refused(appraise(&AWS.instance("i-02", &owners()), listed, |_| {}), Check::Chip, "instance i-02");
    refused(appraise(&AWS.instance("i-01", &[STRANGER]), listed, |_| {}), Check::Owner, "PCR 15");
    refused(appraise(&Aws::default().instance("i-01", &owners()), listed, |_| {}), Check::Chain, "another authority");
    instance.pcrs[9] = Hex([0; 48]);
    refused(appraise(&instance, listed, |_| {}), Check::Pcr, "PCR 9 = 0000");
    instance.pcrs.pop();
    refused(appraise(&instance, listed, |_| {}), Check::Pcr, "all 24");
}

#[test]
fn a_document_is_bound_to_the_nonce_and_the_nodes_key() {
    let instance = AWS.instance("i-01", &owners());
    let mut case = appraise(&instance, "instances = 'any'", |_| {}).unwrap().case;
    let rules = format!(
        "version = 1\nminimum = 'measured'\nsynthetic_vendors = ['''{}''']\naws.instances = 'any'\n",
        AWS.root()
    );
    let (policy, node) = (Policy::parse(&(rules + &Aws::image())).unwrap(), case.session.node);
    let binding = case.session.binding(&case.nonce.0, &owners(), Start::AtBoot);
    let mut with = |nonce: &[u8], key: PublicKey| {
        case.evidence.nitro = Some(instance.document(nonce, &key.0));
        case.appraise(&policy.0).map_err(Error::from)
    };
    with(&binding, node).unwrap();
    refused(with(&binding[..32], node), Check::Binding, "with the nonce");
    refused(with(&binding, STRANGER), Check::Binding, "for the key 0202");
}

/// AWS's command, done through the TPM's own: it answers with the request's nonce and key, or refuses an empty nonce.
fn serve_request(tcti: &str, command: &[u8]) -> Vec<u8> {
    let index = u32::from_be_bytes(command[10..14].try_into().unwrap());
    assert_eq!(hex::encode(command), format!("80020000001f20000001{index:08x}{index:08x}00000009400000090000000000"));
    let (mut context, index) =
        (tss_esapi::Context::new(tcti.parse().unwrap()).unwrap(), NvIndexTpmHandle::new(index).unwrap());
    let handle = context.tr_from_tpm_public(index.into()).unwrap().into();
    context.execute_with_session(Some(Password), |context| {
        let stored = nv::read_full(context, NvAuth::NvIndex(handle), index).unwrap();
        let nitro::Request::Attestation { nonce, public_key, .. } = coset::cbor::from_reader(&stored[..]).unwrap();
        let (document, mut answer) = ([&nonce[..], &public_key].concat().into(), Vec::new());
        let refusal = nitro::Response::Error("InvalidArgument".into());
        let response = if nonce.is_empty() { refusal } else { nitro::Response::Attestation { document } };
        coset::cbor::into_writer(&response, &mut answer).unwrap();
        // Reading has closed the handle.
        let handle =
            context.execute_without_session(|context| context.tr_from_tpm_public(index.into())).unwrap().into();
        context.nv_write(NvAuth::NvIndex(handle), handle, answer.try_into().unwrap(), 0).unwrap();
    });
    vec![0x80, 2, 0, 0, 0, 10, 0, 0, 0, 0]
}

#[test]
fn a_document_comes_through_an_index_that_is_then_removed_and_the_owners_are_in_its_bank() {
    let Some(tpm) = Swtpm::blank() else { return };
    let (plain, tcti) = (Tpm::named(&tpm.tcti).unwrap(), tpm.tcti.clone());
    assert_eq!(plain.document(b"nonce", b"key"), Ok(None));
    let send = Box::new(move |command: &[u8]| Ok(serve_request(&tcti, command)));
    // swtpm has no room for a whole document.
    let device = Tpm { nitro: Nitro { maker: *b"IBM\0", room: 2048, send }, ..plain };
    assert_eq!(&*device.document(b"nonce", b"key").unwrap().unwrap(), b"noncekey");
    assert!(device.document(b"", b"key").unwrap_err().contains("InvalidArgument"));
    assert!(nv::list(&mut tpm.context()).unwrap().is_empty());

    device.measure_owners(&crate::owners_digest(&owners()), Start::AtBoot).unwrap();
    let selection = PcrSelectionList::builder().with_selection(Sha384, &[PcrSlot::Slot15]).build().unwrap();
    let banks = pcr::read_all(&mut tpm.context(), selection).unwrap();
    let value = banks.pcr_bank(Sha384).unwrap().get_digest(PcrSlot::Slot15).unwrap().value();
    assert_eq!(value, AWS.instance("i-01", &owners()).pcrs[15].0);
}
