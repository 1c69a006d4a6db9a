//! Which programs a launcher's arguments name.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Access, access};

use crate::disk::cannot;
use crate::file::File;
use crate::nodes::{Nodes, ask};
use crate::protocol::{Request, receive_answer};

/// The options of Open MPI's and MPICH's launchers, by the number of their values. They take one dash or two.
const OPTIONS: [&str; 3] = [
    "oversubscribe nooversubscribe allow-run-as-root tag-output timestamp-output merge-stderr-to-stdout q quiet v \
     verbose report-bindings display-map display-allocation use-hwthread-cpus nolocal l prepend-rank genvall envall",
    "n np c N x H host hosts hostfile machinefile f rankfile rf wdir wd path prefix bind-to map-by rank-by npernode \
     npersocket ppn cpu-set cpu-list stdin timeout output output-filename display tune am app configfile genvlist \
     envlist launcher launcher-exec iface outfile-pattern errfile-pattern prepend-pattern preload-files xterm",
    "mca gmca omca prtemca pmixmca genv env",
];

/// The digest of each program that `arguments` start, as the first node finds it. One that it lacks is left out.
///
/// `directory` is the job's working directory, if that is not its private one.
pub async fn programs(nodes: &impl Nodes, directory: Option<&Path>, arguments: &[OsString]) -> Result<Vec<File>> {
    let request = Request::Programs { directory: directory.map(Into::into), arguments: arguments.to_vec() };
    let asked = async { receive_answer(&mut ask(nodes, 0, request).await?).await };
    asked.await.with_context(|| format!("cannot measure the program on {}", nodes.name(0)))
}

pub(crate) fn find(base: &Path, arguments: &[OsString]) -> Result<Vec<File>> {
    let mut files = Vec::new();
    for (path, name) in locate(base, arguments, true) {
        match File::measure(&path, &name) {
            Ok(file) if !files.contains(&file) => files.push(file),
            // A program may be executable and yet not readable.
            Err(error) if error.kind() != std::io::ErrorKind::PermissionDenied => {
                return Err(error).context(cannot("read", &name));
            }
            _ => {}
        }
    }
    Ok(files)
}

/// The path and the name of each program of a command line, or of the file of such lines that it names.
fn locate(base: &Path, arguments: &[OsString], may_name_file: bool) -> Vec<(PathBuf, PathBuf)> {
    let mut found = Vec::new();
    for part in arguments.split(|word| word == ":") {
        let (mut words, mut directory, mut search) = (part.iter(), base.to_owned(), Vec::new());
        let mut may_be_value = false;
        while let Some(word) = words.next() {
            let Some(option) = word.to_str().filter(|word| word.starts_with('-')) else {
                let program = executable(&directory, &search, word);
                if program.is_some() || !may_be_value {
                    found.extend(program);
                    break;
                }
                may_be_value = false;
                continue;
            };
            let option = option.trim_start_matches('-');
            let (name, joined) = option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value)));
            let count = OPTIONS.iter().position(|list| list.split(' ').any(|known| known == name));
            may_be_value = count.is_none() && joined.is_none() && !name.is_empty();
            let value = joined.map(OsStr::new).or_else(|| words.by_ref().take(count?).next().map(OsString::as_os_str));
            match (name, value) {
                ("wdir" | "wd", Some(value)) => directory = base.join(value),
                ("path", Some(value)) => search.extend(env::split_paths(value)),
                ("app" | "configfile", Some(value)) if may_name_file => {
                    for line in std::fs::read_to_string(base.join(value)).unwrap_or_default().lines() {
                        let words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
                        found.extend(locate(base, &words.map(OsString::from).collect::<Vec<_>>(), false));
                    }
                }
                // MPICH also takes `-genv NAME=VALUE`.
                ("genv" | "env", Some(value)) if value.as_encoded_bytes().contains(&b'=') => {}
                _ if count == Some(2) => drop(words.next()),
                _ => {}
            }
        }
    }
    found
}

/// A bare name is sought in `search`, then in `PATH`, and last in the working directory.
fn executable(directory: &Path, search: &[PathBuf], word: &OsStr) -> Option<(PathBuf, PathBuf)> {
    let mut names = Vec::new();
    if !word.as_encoded_bytes().contains(&b'/') {
        let path = env::var_os("PATH").unwrap_or_default();
        names.extend(search.iter().cloned().chain(env::split_paths(&path)).map(|place| place.join(word)));
    }
    let mut places = names.into_iter().chain([word.into()]).map(|name| (directory.join(&name), name));
    places.find(|(path, _)| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}
