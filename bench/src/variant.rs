//! The argument of `--variant`: one more link, which is the default suite with other UCX settings.

use std::str::FromStr;

#[derive(Clone, Debug)]
pub(crate) struct Variant {
    pub name: String,
    pub settings: Vec<String>,
}

impl FromStr for Variant {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "give NAME:UCX_SETTING=VALUE[,UCX_SETTING=VALUE]..., NAME being letters, digits, - or _";
        let is_word =
            |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        let (name, list) = text.split_once(":UCX_").filter(|(name, _)| is_word(name)).ok_or(FORM)?;
        // A value may hold commas of its own.
        let settings: Vec<_> = list.split(",UCX_").map(|setting| format!("UCX_{setting}")).collect();
        let valid = settings.iter().all(|setting| setting.split_once('=').is_some_and(|(key, _)| is_word(key)));
        valid.then(|| Self { name: format!("sectcp+{name}"), settings }).ok_or(FORM)
    }
}
