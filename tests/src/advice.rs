//! Taking the words of advice from a message.

use crate::Outcome;

/// The words of the advice that begins with `start`, up to the first character of `ends`.
#[track_caller]
pub fn advice<'a>(outcome: &'a Outcome, start: &str, ends: &[char]) -> &'a str {
    let text = [&outcome.stderr, &outcome.stdout].into_iter().find(|text| text.contains(start));
    let text = text.unwrap_or_else(|| panic!("no advice {start:?} in\n{outcome}"));
    text[text.find(start).unwrap()..].split(ends).next().unwrap()
}

/// The first command between backquotes that begins with `secmpi` and then `start`, without `secmpi`.
#[track_caller]
pub fn advised_command<'a>(outcome: &'a Outcome, start: &str) -> &'a str {
    advice(outcome, &format!("secmpi {start}"), &['`']).strip_prefix("secmpi ").unwrap()
}
