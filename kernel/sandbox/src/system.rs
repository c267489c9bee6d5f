//! What a program under the Law may read of the host.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// By directory. A `*` ends a prefix. Files that often hold a token, such as `npmrc` and `pip.conf`, are left out.
const READABLE: &[(&str, &str)] = &[
    ("/", "usr bin sbin lib lib32 lib64 libx32 nix/store"),
    ("/etc", "ld.so.cache ld.so.conf ld.so.conf.d ld-musl-* alternatives passwd group nsswitch.conf"),
    ("/etc", "hosts host.conf resolv.conf gai.conf networks protocols services"),
    ("/etc", "localtime timezone locale.alias os-release debian_version mime.types magic fonts terminfo"),
    ("/etc", "ssl/certs ssl/cert.pem ssl/openssl.cnf ca-certificates/extracted crypto-policies gnutls/config"),
    ("/etc/pki", "ca-trust tls/certs tls/cert.pem tls/openssl.cnf"),
    // Git stops if it cannot read its settings.
    ("/etc", "gitconfig gitattributes python* perl java* ImageMagick-*"),
    ("/proc", "cpuinfo meminfo stat loadavg uptime version filesystems sys/vm/overcommit_memory"),
    ("/sys", "devices/system/cpu kernel/mm/transparent_hugepage"),
];

const PROGRAMS: &[(&str, &str)] =
    &[("/", "bin sbin"), ("/usr", "bin sbin libexec games"), ("/usr/local", "bin sbin libexec games")];

pub(crate) const DEVICES: &[&str] = &["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];
pub(crate) const TERMINALS: &[&str] = &["/dev/tty", "/dev/ptmx", "/dev/pts"];

pub(crate) static READABLE_PATHS: LazyLock<BTreeSet<PathBuf>> = LazyLock::new(|| real_paths(READABLE));
pub(crate) static PROGRAM_DIRS: LazyLock<BTreeSet<PathBuf>> = LazyLock::new(|| real_paths(PROGRAMS));

pub(crate) fn entries(dir: impl AsRef<Path>) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

fn real_paths(table: &[(&str, &str)]) -> BTreeSet<PathBuf> {
    let expand = |dir: &str, name: &str| match name.strip_suffix('*') {
        Some(prefix) => {
            let matching = entries(dir).filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
            matching.map(|entry| entry.path()).collect()
        }
        None => vec![Path::new(dir).join(name)],
    };
    let paths = table.iter().flat_map(|(dir, names)| names.split(' ').flat_map(move |name| expand(dir, name)));
    paths.filter_map(|path| path.canonicalize().ok()).collect()
}
