use std::path::PathBuf;

use conduit_flow::{Manifest, Rejected, find_manifest};
use serde_json::json;

use crate::exit::Exit;
use crate::out::{self, Out};

#[derive(clap::Args)]
pub struct Args {
    /// A flow, a manifest, or a directory that holds flow.yaml or conduit.yaml
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    /// Print each problem as a JSON object on a line of its own
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let (mut out, mut rejections) = (Out::new(), Vec::new());
    for path in args.paths {
        let manifest = match find_manifest(&path).map(|manifest| Manifest::load(&manifest, crate::VENDORS)).transpose()
        {
            Ok(manifest) => manifest,
            Err(rejected) => {
                rejections.push(rejected);
                continue;
            }
        };
        let flows = manifest.as_ref().map_or(vec![&path], |it| it.flows.iter().map(|(_, path)| path).collect());
        if flows.is_empty() && !args.json {
            out.line(format_args!("{}: the manifest is valid, and lists no flows", path.display()))?;
        }
        for path in flows {
            match conduit_flow::load_under(path, crate::VENDORS, manifest.as_ref()) {
                Ok(flow) => {
                    flow.warnings
                        .iter()
                        .for_each(|text| out::note(format_args!("{}: warning: {text}", path.display())));
                    if !args.json {
                        out.line(format_args!("{}: flow {} is valid", path.display(), flow.name))?;
                    }
                }
                Err(rejected) => rejections.push(rejected),
            }
        }
    }
    for rejected @ Rejected { problems, .. } in &rejections {
        if !args.json {
            out::note(rejected);
        }
        for it in problems.iter().filter(|_| args.json) {
            let file = it.file.to_string_lossy();
            out.json(&json!({ "file": file, "line": it.line, "code": it.code, "message": it.message, "fix": it.fix }))?;
        }
    }
    out.finish().map(|()| if rejections.is_empty() { Exit::Success } else { Exit::Usage })
}
