//! The command line of Open MPI's and MPICH's launchers.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// The options whose number of values is the same in every launcher that has them, by that number.
const OPTIONS: [&str; 3] = [
    "oversubscribe nooversubscribe allow-run-as-root tag-output timestamp-output merge-stderr-to-stdout q quiet v \
     verbose report-bindings display-map display-allocation use-hwthread-cpus nolocal pernode bynode byslot bycore \
     s preload-binary noprefix l prepend-rank genvall envall genvnone envnone",
    "n np c N x H host hosts hostfile machinefile default-hostfile f rankfile rf wdir wd path prefix bind-to map-by \
     rank-by npernode npersocket ppn cpu-set cpu-list stdin timeout output output-filename display tune am app \
     configfile genvlist envlist launcher launcher-exec iface outfile-pattern errfile-pattern prepend-pattern \
     preload-files xterm",
    "mca gmca omca gomca prtemca pmixmca genv env",
];

/// One option with its values.
#[derive(Clone, Debug)]
pub struct Flag {
    /// Without its one or two dashes.
    pub name: String,
    pub values: Vec<OsString>,
    /// As it was typed.
    pub words: Vec<OsString>,
}

/// What stands between two colons.
#[derive(Clone, Debug, Default)]
pub struct Part {
    pub flags: Vec<Flag>,
    /// The program and its arguments; or all from `--` on, or from an option that nobody knows.
    pub rest: Vec<OsString>,
}

impl Flag {
    pub fn is(&self, names: &[&str]) -> bool {
        names.contains(&self.name.as_str())
    }

    /// The last value, or nothing.
    pub fn value(&self) -> &OsStr {
        self.values.last().map_or("".as_ref(), OsString::as_os_str)
    }

    /// Replaces the value of an option that has one.
    pub fn set(&mut self, value: impl Into<OsString>) {
        let option = self.words[0].as_bytes().split(|&byte| byte == b'=').next().unwrap_or_default();
        self.values = vec![value.into()];
        self.words = vec![OsStr::from_bytes(option).into(), self.values[0].clone()];
    }
}

impl Part {
    pub fn program(&self) -> Option<&OsString> {
        self.rest.iter().find(|word| *word != "--").filter(|word| !word.as_bytes().starts_with(b"-"))
    }

    pub fn words(&self) -> impl Iterator<Item = &OsString> {
        self.flags.iter().flat_map(|flag| &flag.words).chain(&self.rest)
    }
}

/// Given any other option as it was typed, and the word after it, `count` says how many values it takes.
pub fn parse(words: &[OsString], count: &dyn Fn(&str, Option<&OsStr>) -> Option<usize>) -> Vec<Part> {
    let part = |mut words: &[OsString]| {
        let mut flags = Vec::new();
        while let Some(flag) = first_flag(words, count) {
            words = &words[flag.words.len()..];
            flags.push(flag);
        }
        Part { flags, rest: words.to_vec() }
    };
    words.split(|word| word == ":").map(part).collect()
}

/// The inverse of [`parse`].
pub fn join(parts: &[Part]) -> Vec<OsString> {
    Vec::from_iter(parts.iter().map(|part| Vec::from_iter(part.words().cloned()))).join(&OsString::from(":"))
}

/// The words of each line of the file that `--app` or `-configfile` names.
pub fn lines_of(text: &str) -> Vec<Vec<OsString>> {
    let words = |line: &str| {
        let words = line.trim_start_matches('\u{feff}').split_whitespace();
        Vec::from_iter(words.take_while(|word| !word.starts_with('#') && !word.starts_with("//")).map(OsString::from))
    };
    text.lines().map(words).filter(|words| !words.is_empty()).collect()
}

fn first_flag(words: &[OsString], count: &dyn Fn(&str, Option<&OsStr>) -> Option<usize>) -> Option<Flag> {
    let mut halves = words.first()?.as_bytes().splitn(2, |&byte| byte == b'=');
    let (option, joined) = (str::from_utf8(halves.next()?).ok()?, halves.next());
    let name = Some(option.strip_prefix('-')?.trim_start_matches('-')).filter(|name| !name.is_empty())?;
    let next = words.get(1).map(OsString::as_os_str);
    let further = match OPTIONS.iter().position(|list| list.split(' ').any(|known| known == name)) {
        _ if joined.is_some() => 0,
        // MPICH also takes `-genv NAME=VALUE`.
        _ if matches!(name, "genv" | "env") && next?.as_bytes().contains(&b'=') => 1,
        known => known.or_else(|| count(option, next))?,
    };
    let words = words.get(..=further)?.to_vec();
    let values = joined.map_or_else(|| words[1..].to_vec(), |value| vec![OsStr::from_bytes(value).into()]);
    Some(Flag { name: name.into(), values, words })
}
