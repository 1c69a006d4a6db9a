//! Variables that look like credentials stay on the owner's machine, unless the owner names them with `-x`.

use std::ffi::{OsStr, OsString};

use secmpi_proto::mpirun_line::{self, Part};

use crate::console::note;

/// A name with one of these words, or with a word that ends in one, as `PGPASSWORD` does.
const SECRET_WORDS: [&str; 9] =
    ["SECRET", "SECRETS", "TOKEN", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIAL", "CREDENTIALS", "APIKEY"];
/// A name with one of these as a whole.
const SECRET_PHRASES: [&str; 8] =
    ["API_KEY", "ACCESS_KEY", "ACCOUNT_KEY", "PRIVATE_KEY", "ENCRYPTION_KEY", "JWT", "PAT", "MYSQL_PWD"];
/// A name that ends in one of these says where a credential is, and does not hold it.
const PLACES: [&str; 3] = ["_FILE", "_PATH", "_DIR"];
/// Open MPI's list of variables to export, as `NAME;NAME=VALUE`.
const ENV_LIST: &str = "mca_base_env_list";

pub(super) fn looks_like_a_credential(name: &str, value: &str) -> bool {
    let name = name.to_ascii_uppercase();
    if value.is_empty() || name.contains("_MCA_") || PLACES.iter().any(|place| name.ends_with(place)) {
        return false;
    }
    let has_word = name.split('_').any(|word| SECRET_WORDS.iter().any(|secret| word.ends_with(secret)));
    let has_phrase = SECRET_PHRASES.iter().any(|phrase| format!("_{name}_").contains(&format!("_{phrase}_")));
    has_word || has_phrase || is_url_with_password(value)
}

/// As in `https://user:password@host/`.
fn is_url_with_password(value: &str) -> bool {
    let Some((scheme, rest)) = value.split_once("://") else { return false };
    let authority = rest.split('/').next().unwrap_or_default();
    let has_password = authority.rsplit_once('@').is_some_and(|(user, _)| user.contains(':'));
    has_password && !scheme.contains(char::is_whitespace)
}

/// The owner's variables that stay behind for this reason. `exported` are names, which may end in `*`.
pub(super) fn withheld(exported: &[String]) -> Vec<OsString> {
    let from_environment = std::env::var(format!("OMPI_MCA_{ENV_LIST}")).unwrap_or_default();
    let patterns = Vec::from_iter(exported.iter().map(String::as_str).chain(from_environment.split(';')));
    let is_exported = |name: &str| {
        patterns
            .iter()
            .any(|pattern| pattern.strip_suffix('*').map_or(*pattern == name, |start| name.starts_with(start)))
    };
    let mut names = Vec::new();
    for (name, value) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if looks_like_a_credential(&text, &value.to_string_lossy()) && !is_exported(&text) {
            names.push(name);
        }
    }
    names.sort();
    names
}

pub(super) fn announce(withheld: &[OsString]) {
    if !withheld.is_empty() {
        let names = withheld.join(OsStr::new(", "));
        note(format_args!(
            "these variables were not sent, since they look like credentials: {}; send one with -x NAME",
            names.display()
        ));
    }
}

/// The variables that a line of mpirun's exports by name. `files` are those that the line names, such as an appfile.
pub(super) fn exported_by(parts: &[Part], files: &[String]) -> Vec<String> {
    let lines_in_files = files.iter().flat_map(|text| mpirun_line::lines_of(text));
    let parts_in_files = Vec::from_iter(lines_in_files.flat_map(|words| mpirun_line::parse(&words, &|_, _| None)));
    let mut names = Vec::new();
    for flag in parts.iter().chain(&parts_in_files).flat_map(|part| &part.flags) {
        let is_env_list = flag.is(&["mca", "gmca", "omca", "gomca"]) && flag.values[0] == ENV_LIST;
        if is_env_list || flag.is(&["x", "genvlist", "envlist"]) {
            names.extend(flag.value().to_string_lossy().split([',', ';']).map(String::from));
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_known_by_their_names_or_by_a_password_in_a_url() {
        for name in ["AWS_SECRET_ACCESS_KEY", "GITHUB_TOKEN", "PGPASSWORD", "OPENAI_API_KEY", "GH_PAT", "db_passwd"] {
            assert!(looks_like_a_credential(name, "x"), "{name}");
        }
        for name in ["PATH", "TOKENIZERS_PARALLELISM", "MAX_TOKENS", "HF_TOKEN_PATH", "SORT_KEY", "OMPI_MCA_a_token"] {
            assert!(!looks_like_a_credential(name, "x"), "{name}");
        }
        assert!(looks_like_a_credential("DATABASE_URL", "postgres://me:word@db/a"));
        assert!(!looks_like_a_credential("REPOSITORY", "ssh://git@host:22/a:b@c"));
    }

    #[test]
    fn every_way_to_export_by_name_counts() {
        let words = Vec::from_iter(
            "-x A --mca mca_base_env_list B;C app -x Z : -envlist D,E app".split(' ').map(OsString::from),
        );
        let parts = mpirun_line::parse(&words, &|_, _| None);
        assert_eq!(exported_by(&parts, &["-np 1 -x F app".into()]), ["A", "B", "C", "D", "E", "F"]);
    }
}
