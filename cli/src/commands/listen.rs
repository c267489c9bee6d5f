use std::collections::HashSet;
use std::path::{Path, PathBuf};

use conduit_channels::Mode;
use conduit_engine::Environment;
use conduit_flow::{FlowName, Gates, Manifest};
use conduit_listener::last_good_manifest;

use crate::exit::{Exit, Usage};
use crate::home::HomePath;
use crate::out;
use crate::serving::{ListenerCard, Options, self_named};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("source").required(true).args(["manifest", "flows"])))]
pub struct Args {
    /// A conduit.yaml or flows.yaml that lists the flows
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
    /// The flows to serve; without a name, a flow goes by its own
    #[arg(long, value_name = "NAME=PATH,…", value_delimiter = ',')]
    flows: Vec<String>,
    /// Take only this person's tickets, whatever the flows say: `me`, a name, or `any`
    #[arg(long, value_name = "WHO", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    assignee: Option<String>,
    /// Take only tickets with this label, whatever the flows say; may be repeated
    #[arg(long = "label", value_name = "LABEL", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    labels: Option<Vec<String>>,
    /// Check the flows, their secrets and this host, and exit
    #[arg(long)]
    pub validate: bool,
    #[command(flatten)]
    pub options: Options,
}

pub fn run(args: Args, home: &HomePath) -> anyhow::Result<Exit> {
    // Not the real path, so that a link to the manifest can be pointed at a new version.
    let path = args.manifest.as_deref().map(std::path::absolute).transpose()?;
    let manifest = match &path {
        Some(path) => manifest_or_last_good(path, home)?,
        None => Manifest::of(named_flows(&args.flows)?),
    };
    let home = home.or_in(manifest.runtime_dir.clone());
    let mut settings = args.options.settings(manifest, Mode::Live)?;
    settings.manifest = path;
    settings.gates = Gates { assignee: args.assignee, labels: args.labels };
    settings.tolerate_broken_flows = args.manifest.is_some();
    if args.validate {
        let problems = conduit_listener::check(&std::path::absolute(home.path()?)?, &settings);
        let exit = problems.into_iter().map(|problem| Exit::report(&problem.into())).fold(None, |_, exit| Some(exit));
        return exit.map_or_else(|| out::say("ready to listen").map(|()| Exit::Success), Ok);
    }
    let home = home.create()?;
    conduit_listener::listen(home.clone(), settings, |address| {
        ListenerCard { address, secrets: Environment::default() }.publish(&home);
        tracing::info!("listening on http://{address}");
    })?;
    Ok(Exit::Success)
}

fn manifest_or_last_good(path: &Path, home: &HomePath) -> anyhow::Result<Manifest> {
    Manifest::load(path, crate::VENDORS).or_else(|rejected| {
        let last_good = home.open()?.map(|(_, mut store)| last_good_manifest(&mut store, path)).transpose()?;
        Ok(last_good.flatten().ok_or(rejected)?)
    })
}

fn named_flows(entries: &[String]) -> anyhow::Result<Vec<(FlowName, PathBuf)>> {
    let named = |entry: &String| match entry.split_once('=') {
        Some((name, path)) => Ok((name.trim().parse().map_err(|error| Usage(format!("{error}")))?, path.into())),
        None => self_named(Path::new(entry)),
    };
    let flows: Vec<(FlowName, PathBuf)> = entries.iter().map(named).collect::<anyhow::Result<_>>()?;
    let mut seen = HashSet::new();
    match flows.iter().find(|(name, _)| !seen.insert(name)) {
        Some((name, _)) => Err(Usage(format!("--flows names {name} twice; give each flow a name of its own")).into()),
        None => Ok(flows),
    }
}
