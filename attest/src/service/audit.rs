//! The audit log: one JSON object on each line, which holds the hash of the line before and ends in a signature.

use crate::bytes::{Bytes, Hex};
use crate::error::{Error, Result};
use crate::service::lock::lock;
use crate::session::sha256;
use crate::time::Time;
use crate::verify::claims::Verdict;
use secmpi_wire::{Assurance, JobId, PublicKey, Signature, SigningKey};
use serde::{Deserialize, Serialize};
use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

const VERSION: u32 = 1;
const PURPOSE: &str = "audit entry";
const SIGNATURE_KEY: &str = ",\"signature\":\"";
/// The longest entry holds a policy.
const MAX_LINE: u64 = 128 << 20;

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub(super) enum Event<'a> {
    /// `dropped_bytes` were left of an entry that a crash cut short, and that was therefore never acted on.
    Started {
        service: PublicKey,
        dropped_bytes: u64,
    },
    Configured {
        policy: Hex<32>,
        owners: Vec<PublicKey>,
        text: String,
    },
    Admitted {
        owner: PublicKey,
        job: JobId,
        node: &'a str,
        key: PublicKey,
        chip: Option<&'a Bytes>,
        policy: Hex<32>,
        #[serde(flatten)]
        verdict: &'a Verdict,
    },
    Refused {
        owner: PublicKey,
        job: JobId,
        node: &'a str,
        policy: Hex<32>,
        reason: String,
    },
    Roster {
        owner: PublicKey,
        job: JobId,
        nodes: usize,
        assurance: Assurance,
    },
}

#[derive(Serialize)]
struct Entry<'a> {
    version: u32,
    number: u64,
    time: Time,
    #[serde(flatten)]
    event: &'a Event<'a>,
    previous: Hex<32>,
}

/// What checking needs of an entry.
#[derive(Deserialize)]
struct ChainFields {
    version: u32,
    previous: Option<Hex<32>>,
    service: Option<PublicKey>,
}

/// An audit log that has been found intact.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct AuditSummary {
    pub entries: u64,
    /// The key that signed it.
    pub service: Option<PublicKey>,
    /// The SHA-256 of its last entry, which covers all before.
    #[serde(with = "hex")]
    pub head: [u8; 32],
    /// The length of an unfinished entry at its end.
    pub unfinished_bytes: u64,
    #[serde(skip)]
    length: u64,
}

pub(super) struct AuditLog {
    file: File,
    key: Arc<SigningKey>,
    end: Mutex<LogTail>,
}

struct LogTail {
    summary: AuditSummary,
    /// Why the last write failed. Part of its entry may still be in the file.
    fault: Option<String>,
    /// Why a flush failed. The kernel may then have dropped entries, so only a restart, which rereads them, helps.
    lost: Option<String>,
}

/// Checks the log at `path`: that `service` signed it, and that it still has the entry whose hash is `head`.
pub fn check_audit_log(path: &Path, service: Option<&PublicKey>, head: Option<&[u8; 32]>) -> Result<AuditSummary> {
    let file = File::open(path).map_err(|cause| Error::file(path, cause))?;
    let summary = scan(&file, service, head).map_err(|cause| Error::file(path, cause))?;
    Some(summary).filter(|summary| summary.entries > 0).ok_or_else(|| Error::file(path, "the log has no entries"))
}

fn scan(file: &File, service: Option<&PublicKey>, mut sought: Option<&[u8; 32]>) -> Result<AuditSummary, String> {
    let mut summary = AuditSummary { service: service.copied(), ..AuditSummary::default() };
    let (mut reader, mut line, mut last) = (BufReader::new(file), Vec::new(), Vec::new());
    loop {
        line.clear();
        let length =
            (&mut reader).take(MAX_LINE).read_until(b'\n', &mut line).map_err(|cause| cause.to_string())? as u64;
        if line.last() != Some(&b'\n') && length < MAX_LINE {
            summary.unfinished_bytes = length;
            break;
        }
        summary.follow(&line).map_err(|fault| format!("line {} {fault}", summary.entries + 1))?;
        sought = sought.filter(|head| **head != summary.head);
        std::mem::swap(&mut line, &mut last);
    }
    // The last signature covers the whole chain.
    if summary.entries > 0 && !summary.service.is_some_and(|key| is_signed(&last, &key)) {
        return Err(format!(
            "line {} is not signed by the service: it, or the whole log, was rewritten",
            summary.entries
        ));
    }
    match sought {
        Some(head) => Err(format!("no entry has the hash {}: the log was cut short or replaced", hex::encode(head))),
        None => Ok(summary),
    }
}

fn is_signed(line: &[u8], key: &PublicKey) -> bool {
    let parts = str::from_utf8(line).ok().and_then(|line| line.strip_suffix("\"}\n")?.rsplit_once(SIGNATURE_KEY));
    parts.is_some_and(|(text, digits)| {
        let exact = digits.parse::<Signature>().ok().filter(|signature| signature.to_string() == digits);
        exact.is_some_and(|signature| key.verify(PURPOSE, text.as_bytes(), &signature).is_ok())
    })
}

impl AuditSummary {
    fn follow(&mut self, line: &[u8]) -> Result<(), String> {
        let fields: ChainFields = serde_json::from_slice(line).map_err(|_| "is not an audit entry")?;
        if fields.version != VERSION {
            return Err(format!("has format version {}, not {VERSION}; upgrade secmpi", fields.version));
        }
        if fields.previous != Some(Hex(self.head)) {
            return Err("does not follow the line before it: an entry was changed, removed or moved".into());
        }
        if let Some(named) = fields.service.filter(|named| self.service.get_or_insert(*named) != named) {
            return Err(format!("is from the service with another key, {named}"));
        }
        self.extend(line);
        Ok(())
    }

    fn extend(&mut self, line: &[u8]) {
        (self.entries, self.length, self.head) = (self.entries + 1, self.length + line.len() as u64, sha256(line));
    }
}

impl AuditLog {
    /// Opens or creates the log, checks it, and records the start.
    pub fn open(path: &Path, key: Arc<SigningKey>) -> Result<Self> {
        let opened = OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path);
        let file = opened.map_err(|cause| Error::file(path, cause))?;
        file.try_lock().map_err(|_| {
            Error::file(path, "another service is using this log; give each service its own --state directory")
        })?;
        let damaged = |cause| {
            Error::file(
                path,
                format_args!(
                    "{cause}; keep the log as evidence, and move it away so that the service can start a new one"
                ),
            )
        };
        let summary = scan(&file, Some(&key.public()), None).map_err(damaged)?;
        // A new file survives a power cut only once its directory does.
        let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        File::open(directory).and_then(|directory| directory.sync_all()).map_err(|cause| Error::file(path, cause))?;
        let started = Event::Started { service: key.public(), dropped_bytes: summary.unfinished_bytes };
        let fault = (summary.unfinished_bytes > 0).then(String::new);
        let log = Self { file, key, end: Mutex::new(LogTail { summary, fault, lost: None }) };
        log.append(&started).map(|()| log)
    }

    /// Returns once the entry is on the disk. The caller acts on nothing that could not be logged.
    pub fn append(&self, event: &Event) -> Result<()> {
        // The flush is outside the lock, so that one serves all entries that were written meanwhile.
        let flush = |()| self.file.sync_data().inspect_err(|cause| lock(&self.end).lost = Some(cause.to_string()));
        let appended = self.write(event).and_then(flush);
        appended.map_err(|cause| {
            Error::Service(format!("it admits no node while its audit log cannot be written: {cause}"))
        })
    }

    pub fn fault(&self) -> Option<String> {
        let end = lock(&self.end);
        end.lost.clone().or_else(|| end.fault.clone())
    }

    fn write(&self, event: &Event) -> io::Result<()> {
        let mut end = lock(&self.end);
        if let Some(cause) = &end.lost {
            return Err(io::Error::other(format!("{cause}; restart the service")));
        }
        let (number, previous) = (end.summary.entries + 1, Hex(end.summary.head));
        let mut text = serde_json::to_string(&Entry { version: VERSION, number, time: Time::now(), event, previous })?;
        text.pop();
        let line = format!("{text}{SIGNATURE_KEY}{}\"}}\n", self.key.sign(PURPOSE, text.as_bytes()));
        let clean = if end.fault.is_some() { self.file.set_len(end.summary.length) } else { Ok(()) };
        let written = clean.and_then(|()| (&self.file).write_all(line.as_bytes()));
        end.fault = written.as_ref().err().map(ToString::to_string);
        written.map(|()| end.summary.extend(line.as_bytes()))
    }
}
