//! Takes a node's evidence outside any job.

use crate::bytes::Hex;
use crate::error::{Error, printable};
use crate::evidence::{Answer, Evidence, MAX_HOST_TABLE, Question, Request, Response, Wanted};
use crate::service::vendor::pool::Pool;
use secmpi_wire::random;

/// The nonce that was sent, and the evidence.
pub(super) fn evidence<E: From<Error>>(
    wanted: Wanted,
    ask: &mut impl FnMut(Request) -> Result<Response, E>,
) -> Result<(Hex<32>, Evidence), E> {
    let nonce = Hex(random());
    match ask(Request(Question::Evidence { nonce, wanted }))?.0 {
        Answer::Evidence(evidence) => Ok((nonce, *evidence)),
        other => Err(unexpected(other).into()),
    }
}

pub(super) fn unexpected(answer: Answer) -> Error {
    match answer {
        Answer::Failed(cause) => Error::Collect(printable(&cause)),
        _ => Error::Collect("it answered another question".into()),
    }
}

/// What a bundle needs of a node: its SNP report or TDX quote, and in PEM whatever its host supplies. Neither is checked.
pub fn fetch_report<E: From<Error>>(
    mut ask: impl FnMut(Request) -> Result<Response, E>,
) -> Result<(Vec<u8>, String), E> {
    // Only under a paravisor does the report come through the TPM.
    for tpm in [false, true] {
        match evidence(Wanted { snp: true, tdx: true, tpm, ..Wanted::default() }, &mut ask)?.1 {
            Evidence { snp: Some(snp), .. } => {
                let mut host = Pool::default();
                snp.host_table.iter().take(MAX_HOST_TABLE).for_each(|entry| _ = host.add(entry));
                return Ok((snp.report.0, host.to_pem()));
            }
            Evidence { tdx: Some(tdx), .. } => return Ok((tdx.quote.0, String::new())),
            _ => {}
        }
    }
    Err(Error::Input("it has neither SEV-SNP nor TDX, and so needs no bundle".into()).into())
}
