use std::path::PathBuf;

use conduit_flow::explain::{Mermaid, Outline};

use crate::exit::Exit;
use crate::out;

#[derive(clap::Args)]
pub struct Args {
    /// A flow file, or a directory that holds flow.yaml
    flow: PathBuf,
    /// Print a Mermaid flowchart
    #[arg(long)]
    mermaid: bool,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let flow = conduit_flow::load(&args.flow, crate::VENDORS)?;
    if args.mermaid { out::say(Mermaid(&flow)) } else { out::say(Outline(&flow)) }.map(|()| Exit::Success)
}
