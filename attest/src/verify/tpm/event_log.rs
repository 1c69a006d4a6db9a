//! Replays the firmware's event log (TCG PC Client Platform Firmware Profile, section 10).

use crate::bytes::{Hex, Reader};
use crate::error::{Check, Refusal, require};
use crate::pcr::{PCR_COUNT, extend, extend_384};
use crate::verify::tpm::quote::SHA256;
use std::collections::BTreeMap;

const SHA384: u16 = 0x000c;
const NO_ACTION: u32 = 3;
/// The running system extends later PCRs too, and does not tell this log.
const LAST_BOOT_PCR: u32 = 9;

/// Checks that the log accounts for each PCR of the boot.
pub(super) fn check(log: &[u8], quoted: &[Hex<32>; PCR_COUNT]) -> Result<(), Refusal> {
    let replayed = replay(log)?;
    for (index, quoted) in (0..=LAST_BOOT_PCR).zip(quoted) {
        let value = Hex(replayed.get(&index).copied().unwrap_or_default());
        require!(
            value == *quoted,
            EventLog,
            format_args!("a log that gives {value} for PCR {index}"),
            format_args!("the quoted {quoted}"),
        );
    }
    Ok(())
}

/// Checks that a TDX guest's log accounts for RTMRs 0 to 2, which it numbers from 1. RTMR 3 is the running system's.
pub(crate) fn check_rtmrs(log: &[u8], quoted: &[Hex<48>; 4]) -> Result<(), Refusal> {
    let replayed = replay_bank(log, SHA384, extend_384)?;
    for (index, quoted) in (0..3).zip(quoted) {
        let value = Hex(replayed.get(&(index + 1)).copied().unwrap_or([0; 48]));
        let found = format_args!("a log that gives {value} for RTMR {index}");
        require!(value == *quoted, EventLog, found, format_args!("the quoted {quoted}"));
    }
    Ok(())
}

/// The SHA-256 values of the PCRs that the log touches.
pub(crate) fn replay(log: &[u8]) -> Result<BTreeMap<u32, [u8; 32]>, Refusal> {
    replay_bank(log, SHA256, extend)
}

fn replay_bank<const N: usize>(
    log: &[u8],
    bank: u16,
    extend: fn(&[u8; N], &[u8]) -> [u8; N],
) -> Result<BTreeMap<u32, [u8; N]>, Refusal> {
    let mut reader = Reader::new("event log", log);
    let sizes = digest_sizes(&mut reader)?;
    let mut pcrs = BTreeMap::new();
    while !reader.is_empty() {
        let (index, kind) = (reader.u32_le()?, reader.u32_le()?);
        // Firmware may hand over its whole buffer, filled up with ones.
        if index == u32::MAX && kind == u32::MAX {
            break;
        }
        let digest = digest_in(bank, &mut reader, &sizes)?;
        match (kind, reader.sized_le()?.strip_prefix(b"StartupLocality\0")) {
            (NO_ACTION, Some(&[locality])) if index == 0 && !pcrs.contains_key(&0) => {
                pcrs.entry(0).or_insert([0; N])[N - 1] = locality;
            }
            (NO_ACTION, _) => {}
            _ => {
                let digest = digest.ok_or_else(|| {
                    Check::EventLog.refusal(format_args!("an event without hash {bank:#x}"), "one with it")
                })?;
                let pcr = pcrs.entry(index).or_insert([0; N]);
                *pcr = extend(pcr, digest);
            }
        }
    }
    Ok(pcrs)
}

/// Reads the first event, which has the old SHA-1 layout and gives each algorithm's digest size.
fn digest_sizes(reader: &mut Reader) -> Result<BTreeMap<u16, u16>, Refusal> {
    let _index_kind_and_digest = reader.take(4 + 4 + 20)?;
    let mut header = Reader::new("event log", reader.sized_le()?);
    require!(header.take(16)? == b"Spec ID Event03\0", EventLog, "a log in another format", "a crypto-agile one");
    let _class_and_version = header.take(8)?;
    (0..header.u32_le()?).map(|_| Ok((header.u16_le()?, header.u16_le()?))).collect()
}

fn digest_in<'a>(bank: u16, reader: &mut Reader<'a>, sizes: &BTreeMap<u16, u16>) -> Result<Option<&'a [u8]>, Refusal> {
    let mut found = None;
    for _ in 0..reader.u32_le()? {
        let algorithm = reader.u16_le()?;
        let unknown = || Check::EventLog.refusal(format_args!("hash {algorithm:#x}"), "one that the log declares");
        let digest = reader.take((*sizes.get(&algorithm).ok_or_else(unknown)?).into())?;
        found = found.or((algorithm == bank).then_some(digest));
    }
    Ok(found)
}
