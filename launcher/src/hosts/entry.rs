//! One mention of a host: `[USER@]HOST[:SLOTS]`, and in a hostfile its `KEY=VALUE` settings.

use std::net::Ipv6Addr;

use super::host::{Host, MAX_HOSTS, MAX_SLOTS};

/// What is wrong with one line or list item.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Flaw {
    #[error("a host's name is missing")]
    NoName,
    #[error("{0:?} is not a host name or address")]
    Name(String),
    #[error("{0:?} looks like several hosts; name each by itself (`scontrol show hostnames` expands ranges)")]
    Several(String),
    #[error("{0:?} is not a user name")]
    User(String),
    #[error("{0:?} is not a number of slots from 1 to {MAX_SLOTS}")]
    Count(String),
    #[error("{0:?} could be a number of slots or another host; write slots={0}, or give it its own line")]
    StrayNumber(String),
    #[error("unexpected {0:?}; a line holds one host, then settings such as slots=4")]
    StrayWord(String),
    #[error("unknown setting {0:?}; the known ones are slots, max_slots and user")]
    UnknownKey(String),
    #[error("port= is not supported; set the port in ~/.ssh/config, or use --rsh 'ssh -p PORT'")]
    Port,
    #[error("{0} is given twice; keep one")]
    Twice(&'static str),
    #[error("{slots} slots are more than max_slots={max} allows")]
    OverMax { slots: u32, max: u32 },
    #[error("{0} was named before, so this count could replace or add to the earlier one; give its total on one line")]
    Recounted(String),
    #[error("{0} was named before with another user; a host can have only one")]
    OtherUser(String),
    #[error("there are more than {MAX_HOSTS} hosts, which is the limit")]
    TooManyHosts,
    #[error("this comment is never closed with */")]
    OpenComment,
}

pub(super) struct Entry {
    pub(super) host: Host,
    /// `slots=` states a host's total, so Open MPI refuses it on a second line. MPICH's `HOST:N` lines add up.
    states_total: bool,
}

impl Entry {
    pub(super) fn from_word(word: &str) -> Result<Self, Flaw> {
        // The last `@`, since directory services make user names such as ada@example.org.
        let (user, rest) = word.rsplit_once('@').map_or((None, word), |(user, rest)| (Some(user), rest));
        let (name, slots) = split_slots(rest)?;
        let (user, slots) = (user.map(user_name).transpose()?, slots.map(count).transpose()?);
        Ok(Self { host: Host { host: name.into(), slots, max_slots: None, user }, states_total: false })
    }

    /// Reads a line without its comments; a blank one gives `None`.
    pub(super) fn from_line(line: &str) -> Result<Option<Self>, Flaw> {
        let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        let mut words = line.split_whitespace();
        let Some(first) = words.next() else { return Ok(None) };
        let mut entry = Self::from_word(first)?;
        words.try_for_each(|word| entry.set(word))?;
        entry.host.slots = entry.host.slots.or(entry.host.max_slots);
        check_max(&entry.host)?;
        Ok(Some(entry))
    }

    fn set(&mut self, word: &str) -> Result<(), Flaw> {
        let Some((key, value)) = word.split_once('=') else {
            return Err(if count(word).is_ok() {
                Flaw::StrayNumber(word.into())
            } else {
                Flaw::StrayWord(word.into())
            });
        };
        let host = &mut self.host;
        match key.to_ascii_lowercase().replace('-', "_").as_str() {
            "slots" | "cpu" | "count" => set_once(&mut host.slots, count(value)?, "the number of slots")?,
            "max_slots" | "max_cpu" | "max_count" | "slots_max" | "cpu_max" | "count_max" => {
                set_once(&mut host.max_slots, count(value)?, "max_slots")?
            }
            "user" | "username" | "user_name" => return set_once(&mut host.user, user_name(value)?, "the user"),
            "port" => return Err(Flaw::Port),
            _ => return Err(Flaw::UnknownKey(key.into())),
        }
        self.states_total = true;
        Ok(())
    }

    /// Counts this as a further mention of `known`.
    pub(super) fn add_to(self, known: &mut Host) -> Result<(), Flaw> {
        if self.host.user != known.user {
            return Err(Flaw::OtherUser(self.host.host));
        }
        if self.states_total {
            return Err(Flaw::Recounted(self.host.host));
        }
        known.slots = Some(count(&(known.slots.unwrap_or(1) + self.host.slots.unwrap_or(1)).to_string())?);
        check_max(known)
    }
}

impl From<Host> for Entry {
    fn from(host: Host) -> Self {
        Self { host, states_total: false }
    }
}

/// Equal for two spellings of one host. The domain counts: a.x and a.y are different machines.
pub(super) fn identity(name: &str) -> String {
    name.parse::<Ipv6Addr>().map_or_else(|_| name.to_ascii_lowercase(), |address| address.to_string())
}

/// A bare IPv6 address is all address: slots after one need brackets, as in `[fd00::1]:4`.
fn split_slots(text: &str) -> Result<(&str, Option<&str>), Flaw> {
    if is_ipv6(text) {
        return Ok((text, None));
    }
    let (name, slots) = match text.rsplit_once(':') {
        Some((name, slots)) if !text.ends_with(']') => (name, Some(slots)),
        _ => (text, None),
    };
    match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(address) if is_ipv6(address) => Ok((address, slots)),
        _ if is_name(name) && name.len() <= 253 => Ok((name, slots)),
        _ if name.is_empty() => Err(Flaw::NoName),
        None if name.contains([',', '[']) => Err(Flaw::Several(text.into())),
        _ => Err(Flaw::Name(text.into())),
    }
}

fn is_ipv6(text: &str) -> bool {
    let (address, zone) = text.split_once('%').map_or((text, None), |(address, zone)| (address, Some(zone)));
    address.parse::<Ipv6Addr>().is_ok() && zone.is_none_or(is_name)
}

/// Names end up as arguments of ssh and srun, so they may not look like options or hold what a shell would read.
pub(super) fn is_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
}

fn user_name(text: &str) -> Result<String, Flaw> {
    if text.splitn(2, '@').all(is_name) { Ok(text.into()) } else { Err(Flaw::User(text.into())) }
}

fn count(text: &str) -> Result<u32, Flaw> {
    text.parse().ok().filter(|count| (1..=MAX_SLOTS).contains(count)).ok_or_else(|| Flaw::Count(text.into()))
}

fn set_once<T>(field: &mut Option<T>, value: T, what: &'static str) -> Result<(), Flaw> {
    field.replace(value).map_or(Ok(()), |_| Err(Flaw::Twice(what)))
}

fn check_max(host: &Host) -> Result<(), Flaw> {
    match (host.slots, host.max_slots) {
        (Some(slots), Some(max)) if slots > max => Err(Flaw::OverMax { slots, max }),
        _ => Ok(()),
    }
}
