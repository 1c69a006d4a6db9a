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
use secmpi_proto::mpirun_line;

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
    let is_value = |word: &OsStr| !word.as_encoded_bytes().starts_with(b"-") && executable(base, &[], word).is_none();
    let mut found = Vec::new();
    for part in mpirun_line::parse(arguments, &|_, next| Some(next.is_some_and(is_value).into())) {
        let (mut directory, mut search) = (base.to_owned(), Vec::new());
        for flag in &part.flags {
            match flag.name.as_str() {
                "wdir" | "wd" => directory = base.join(flag.value()),
                "path" => search.extend(env::split_paths(flag.value())),
                "app" | "configfile" if may_name_file => {
                    let text = std::fs::read_to_string(base.join(flag.value())).unwrap_or_default();
                    found.extend(mpirun_line::lines_of(&text).iter().flat_map(|words| locate(base, words, false)));
                }
                _ => {}
            }
        }
        found.extend(part.program().and_then(|word| executable(&directory, &search, word)));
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
