mod starters;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use clap::builder::PossibleValue;
use conduit_engine::report::shell_quoted;
use conduit_flow::Manifest;

use crate::exit::{Exit, Usage};
use crate::out::Out;
use starters::{STARTERS, Starter};

#[derive(clap::Args)]
pub struct Args {
    /// Where to put conduit.yaml and the flow's directory
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// The flow to start from
    #[arg(long, value_name = "NAME", default_value = STARTERS[0].name)]
    from: Starter,
}

impl clap::ValueEnum for Starter {
    fn value_variants<'a>() -> &'a [Self] {
        STARTERS
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.name).help(self.about))
    }
}

pub fn run(Args { dir, from: Starter { name, files, needs_repository, input, .. } }: Args) -> anyhow::Result<Exit> {
    let (flow_dir, manifest) = (dir.join(name), dir.join(Manifest::FILE_NAME));
    if flow_dir.symlink_metadata().is_ok() {
        let problem = format!("{} exists, so nothing was written; move it, or name another DIR", flow_dir.display());
        return Err(Usage(problem).into());
    }
    for (file, content) in files {
        create(&flow_dir.join(file), content)?;
    }
    let mut out = Out::new();
    out.line(format_args!("Wrote {}", flow_dir.display()))?;
    let flow_file = files.iter().map(|(file, _)| *file).find(|file| *file == "WORKFLOW.md").unwrap_or("flow.yaml");
    let entry = format!("{name}: {name}/{flow_file}");
    if manifest.symlink_metadata().is_ok() {
        out.line(format_args!("Kept {}; add `{entry}` under its `flows`", manifest.display()))?;
    } else {
        let text = format!("# The flows that one listener serves, and what they share.\nflows:\n  {entry}\n");
        create(&manifest, text.as_bytes())?;
        out.line(format_args!("Wrote {}", manifest.display()))?;
    }
    if needs_repository && !dir.join(".git").exists() {
        let dir = shell_word(&dir);
        out.line(format_args!("\nIt belongs at the top of a git repository. To make one here:\n  git init {dir}"))?;
    }
    let input = input.map(|file| shell_word(&flow_dir.join(file)));
    let (flow_dir, manifest) = (shell_word(&flow_dir), shell_word(&manifest));
    out.line(format_args!("\nTry it on its sample event, without Slack:\n  conduit dev {flow_dir} --sample"))?;
    if let Some(input) = input {
        out.line(format_args!("Or run it once, on a file such as this:\n  conduit run {flow_dir} --input {input}"))?;
    }
    out.line(format_args!(
        "Put your own channels in its {flow_file}, and see what else it needs:\n  conduit doctor {manifest}\n\
         Serve it, or start conduit.service if this is /etc/conduit:\n  conduit listen --manifest {manifest}"
    ))?;
    out.finish().map(|()| Exit::Success)
}

/// A script is made executable.
fn create(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    let mode = if content.starts_with(b"#!") { 0o777 } else { 0o666 };
    let write = || -> io::Result<()> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::options().write(true).create_new(true).mode(mode).open(path)?.write_all(content)
    };
    write().map_err(|error| anyhow!("cannot write {}: {error}", path.display()))
}

fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    if is_plain { text.into_owned() } else { shell_quoted(&text) }
}
