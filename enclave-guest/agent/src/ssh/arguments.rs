//! OpenSSH's command line.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// The options of OpenSSH 9 that take a value.
const WITH_VALUE: &[u8] = b"BbcDEeFIiJLlmOoPpQRSWw";

#[derive(Debug, PartialEq)]
pub(super) struct Arguments {
    /// Without a user or a port.
    pub host: String,
    /// The letters of the options that were given.
    options: Vec<u8>,
    /// The command's words, joined as ssh joins them.
    pub line: Option<OsString>,
}

impl Arguments {
    /// `None` if they name no host.
    pub fn parse(mut words: &[OsString]) -> Option<Self> {
        let mut options = Vec::new();
        let has_ended_options = take_options(&mut words, &mut options);
        let destination = words.split_off_first()?.to_str()?;
        // ssh takes options after the destination too.
        if !has_ended_options {
            take_options(&mut words, &mut options);
        }
        let line = (!words.is_empty()).then(|| words.join(OsStr::new(" ")));
        Some(Self { host: host_of(destination).to_owned(), options, line })
    }

    /// The first option that was given and is one of `letters`.
    pub fn find(&self, letters: &str) -> Option<char> {
        self.options.iter().map(|letter| char::from(*letter)).find(|letter| letters.contains(*letter))
    }
}

/// Takes the options at the start of `words`. Returns whether they ended with `--`.
fn take_options(words: &mut &[OsString], options: &mut Vec<u8>) -> bool {
    while let Some(letters) = words.first().and_then(|word| word.as_bytes().strip_prefix(b"-")) {
        words.split_off_first();
        if letters == b"-" {
            return true;
        }
        let Some(last) = letters.iter().position(|letter| WITH_VALUE.contains(letter)) else {
            options.extend(letters);
            continue;
        };
        options.extend(&letters[..=last]);
        let is_value_next_word = last + 1 == letters.len();
        if is_value_next_word {
            words.split_off_first();
        }
    }
    false
}

/// From `[USER@]HOST` or `ssh://[USER@]HOST[:PORT]`.
fn host_of(destination: &str) -> &str {
    let authority = destination.strip_prefix("ssh://");
    let with_user = authority.unwrap_or(destination);
    let host = with_user.rsplit_once('@').map_or(with_user, |(_, host)| host);
    match authority {
        Some(_) => host.split_once(':').map_or(host, |(host, _port)| host),
        None => host,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Option<(String, String, String)> {
        let arguments = Arguments::parse(&Vec::from_iter(line.split(' ').map(OsString::from)))?;
        let line = arguments.line.unwrap_or_default().into_string().unwrap();
        Some((arguments.host, String::from_utf8(arguments.options).unwrap(), line))
    }

    #[test]
    fn options_stand_on_both_sides_of_the_host_and_end_with_the_command() {
        for (line, host, options, command) in [
            ("-T -ax -o A=b -n me@n1 sh -l -c x", "n1", "Taxon", "sh -l -c x"),
            ("-qp22 -l me n1 -oA=b -- -x", "n1", "qplo", "-x"),
            ("-- n1 -n", "n1", "", "-n"),
            ("ssh://me@n1:2222", "n1", "", ""),
        ] {
            assert_eq!(parse(line), Some((host.into(), options.into(), command.into())));
        }
        assert_eq!(parse("-V"), None);
        assert_eq!(parse("-Q cipher"), None);
    }
}
