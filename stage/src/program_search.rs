//! Which programs on a node's disk the arguments of a launcher name.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use secmpi_proto::mpirun_line;

use crate::file_system::Program;

pub(crate) fn find(base: &Path, arguments: &[OsString]) -> Vec<Program> {
    locate(base, arguments, true)
}

/// Each program of a command line, or of the file of such lines that it names.
fn locate(base: &Path, arguments: &[OsString], may_name_file: bool) -> Vec<Program> {
    let is_value = |word: &OsStr| !word.as_encoded_bytes().starts_with(b"-") && executable(base, &[], word).is_none();
    let mut found = Vec::new();
    for part in mpirun_line::parse(arguments, &|_, next| Some(next.is_some_and(is_value).into())) {
        let (mut directory, mut search) = (base.to_owned(), Vec::new());
        for flag in &part.flags {
            match flag.name.as_str() {
                "wdir" | "wd" => directory = base.join(flag.value()),
                "path" => search.extend(env::split_paths(flag.value())),
                "app" | "configfile" if may_name_file => {
                    // A file that is absent or too large names no program. Whether it will do is for the launcher to say.
                    let bytes = secmpi_config::files::read(&base.join(flag.value())).unwrap_or_default();
                    let (text, _) = secmpi_config::decode(&bytes);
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
fn executable(directory: &Path, search: &[PathBuf], word: &OsStr) -> Option<Program> {
    let mut names = Vec::new();
    if !word.as_encoded_bytes().contains(&b'/') {
        let path = env::var_os("PATH").unwrap_or_default();
        names.extend(search.iter().cloned().chain(env::split_paths(&path)).map(|place| place.join(word)));
    }
    let mut places = names.into_iter().chain([word.into()]).map(|name| Program { path: directory.join(&name), name });
    places.find(|Program { path, .. }| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}
