//! Acting on the home of a service: as the user who owns it, and through its listener.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::anyhow;
use conduit_listener::{Host, run_in_listener};
use conduit_store::{Home, RunId, Store, Tx};

use crate::home::{HomePath, run_meant};

/// What a command needs beyond the files in the home.
pub enum Need<'a> {
    Nothing,
    /// The secrets of whoever runs it. Root has none of its own in another user's home.
    Secrets,
    /// The listener's secrets, if this run is the listener's.
    SecretsOf(&'a RunId),
    Listener,
    /// A file that only the caller may be able to read.
    File(&'a Path),
}

/// Set when root has opened the command's file as its standard input.
const OPENED_VARIABLE: &str = "CONDUIT_FILE_IS_STDIN";

/// As the package's unit has them.
const SERVICE_SECRETS_DIR: &str = "/etc/conduit/secrets";
pub const SERVICE_USER_HOME: &str = "/var/cache/conduit";
/// Linux refuses to start a program with a variable of twice this.
const VARIABLE_BYTES_MAX: usize = 64 << 10;

/// Stands in for systemd while the service is down. One that cannot be read is reported as unset where it is needed.
fn service_secrets() -> impl Iterator<Item = (OsString, String)> {
    let files = std::fs::read_dir(SERVICE_SECRETS_DIR).into_iter().flatten().flatten();
    let read = |file: std::fs::DirEntry| Some((file.file_name(), conduit_flow::read_text(&file.path()).ok()?));
    let fits_a_variable = |text: &str| text.len() <= VARIABLE_BYTES_MAX && !text.contains('\0');
    files.filter_map(read).filter(move |(_, text)| fits_a_variable(text)).map(|(name, text)| (name, text.trim().into()))
}

/// Opens the file of a [`Need::File`].
pub fn open_as_caller(path: &Path) -> anyhow::Result<File> {
    let opened = match std::env::var_os(OPENED_VARIABLE) {
        Some(_) => std::io::stdin().as_fd().try_clone_to_owned().map(File::from),
        None => File::open(path),
    };
    opened.map_err(|error| anyhow!("cannot read {}: {error}", path.display()))
}

/// Returns an exit code if the command has been carried out elsewhere, and `None` if this process should do it.
pub fn delegate(home: &HomePath, need: Need) -> anyhow::Result<Option<ExitCode>> {
    if Host::of_this_process().is_some() {
        return Ok(None);
    }
    let Ok(path) = home.path() else { return Ok(None) };
    let owner = path.metadata().ok().filter(|home| rustix::process::geteuid().is_root() && home.uid() != 0);
    let arguments = || std::env::args_os().skip(1);
    if let Some(home) = Home::find(&path)? {
        let is_for_listener = match need {
            Need::Nothing | Need::File(_) => false,
            Need::Listener => true,
            Need::Secrets => owner.is_some(),
            Need::SecretsOf(id) => {
                let find = |tx: &Tx| anyhow::Ok(tx.run_find(&run_meant(tx, id)?)?);
                owner.is_some() || Store::open(&home)?.read(find)?.is_some_and(|run| run.managed)
            }
        };
        // As text, because a broken pipe would otherwise count as the end of our own output.
        let failed = |error| anyhow!("cannot act through the listener: {error}");
        if is_for_listener && let Some(code) = run_in_listener(&home, arguments().collect()).map_err(failed)? {
            return Ok(Some(code.into()));
        }
    }
    let Some(owner) = owner else { return Ok(None) };
    // Even a reader of SQLite creates files, and the service could not open root's.
    let mut command = conduit_sandbox::own_program();
    command.args(arguments()).uid(owner.uid()).gid(owner.gid()).env_remove("HOME");
    if home.is_the_services() && !matches!(need, Need::Nothing | Need::File(_)) {
        command.env("HOME", SERVICE_USER_HOME).envs(service_secrets());
    }
    if let Need::File(path) = need {
        command.stdin(open_as_caller(path)?).env(OPENED_VARIABLE, "1");
    }
    let error = command.env("CONDUIT_HOME", std::path::absolute(&path)?).exec();
    Err(anyhow!("cannot act as the owner of {}: {error}; let everyone execute this program", path.display()))
}
