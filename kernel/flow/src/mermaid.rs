//! A flow as a Mermaid diagram.

use std::fmt::{self, Display, Formatter};

use crate::explain::{edge_label, entry_label, route_label};
use crate::model::{Flow, Target, VisitResult};
use crate::names::StationId;
use crate::routing::START;

pub struct Mermaid<'a>(pub &'a Flow);

/// Mermaid reads `#<code>;` as that character, which keeps a name from being taken for syntax or markup.
fn label(text: &str) -> String {
    let plain = |c: char| c.is_alphanumeric() || " -_./:,×".contains(c);
    text.chars().map(|c| if plain(c) { c.to_string() } else { format!("#{};", u32::from(c)) }).collect()
}

impl Display for Mermaid<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let flow = self.0;
        let lane = |name: &str| format!("{name}([{name}])");
        let station_node = |id: &StationId| flow.positions.get(id).map_or(lane("start"), |index| format!("s{index}"));
        let node = |target: &Target| target.station().map_or(lane(target.as_str()), station_node);
        let routes = |f: &mut Formatter, from: &str, id: &StationId| {
            for route in flow.routing.iter().filter_map(|routing| routing.nodes.get(id)).flat_map(|it| &it.routes) {
                let arrow = if route.leads_back || route.on_error { "-.->" } else { "-->" };
                let text = Some(route_label(route)).filter(|text| !text.is_empty());
                let text = text.map(|text| format!("|\"{}\"|", label(&text))).unwrap_or_default();
                let end = route.to.entries().is_empty().then(|| lane("done"));
                for to in route.to.entries().iter().map(station_node).chain(end) {
                    writeln!(f, "    {from} {arrow}{text} {to}")?;
                }
            }
            Ok(())
        };
        writeln!(f, "flowchart TD")?;
        for (index, binding) in flow.ingress.iter().enumerate() {
            writeln!(f, "    in{index}[/\"{}\"/] --> {}", label(&entry_label(binding)), station_node(flow.start()))?;
        }
        if flow.start().as_str() == START {
            routes(f, &lane("start"), flow.start())?;
        }
        for (index, station) in flow.stations.iter().enumerate() {
            let (open, close) = match station.work {
                _ if station.work.judges() => ("{", "}"),
                _ if station.effectful => ("[[", "]]"),
                _ => ("[", "]"),
            };
            writeln!(f, "    s{index}{open}\"{}\"{close}", label(station.id.as_str()))?;
            if let Some(fan_out) = &station.fan_out {
                writeln!(f, "    s{index} ==>|children| s{}", flow.positions[&fan_out.child_entry])?;
            }
            for edge in &station.edges {
                match edge.on {
                    VisitResult::Passed if let Target::Routes { node, .. } = &edge.to => {
                        routes(f, &format!("s{index}"), node)?
                    }
                    _ if matches!(edge.to, Target::Routes { .. }) => {}
                    VisitResult::Passed => writeln!(f, "    s{index} --> {}", node(&edge.to))?,
                    VisitResult::Rejected => {
                        writeln!(f, "    s{index} -.->|\"{}\"| {}", edge_label(edge), node(&edge.to))?
                    }
                    VisitResult::Failed => {}
                }
            }
        }
        Ok(())
    }
}
