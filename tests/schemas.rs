//! `conduit schema` against the loader, whose errors list the keys and the choices that it knows at each place.

use std::collections::{BTreeMap, BTreeSet};

use conduit_flow::Schema;
use serde_json::{Value, json};

use crate::support::*;

/// No key or choice, and like none, so that the loader lists them all.
const STRANGER: &str = "qqqq";

/// What a mapping under `key` has to hold before the loader reads on. Each of its choices is also tried.
fn seeds(key: &str) -> Vec<Value> {
    match key {
        "flow.yaml" => vec![json!({"flow": "f", "stations": {"id": "a", "worker": {"command": "true"}}})],
        "stations" => vec![json!({"id": "a", "worker": {"model": "m"}})],
        "check" => vec![json!({"critic": {"model": "m"}}), json!({"candidates_from": "a.json"})],
        "ingress" => {
            vec![json!({"route": "/h", "auth": {"type": "github", "secret_env": "S"}}), json!({"type": "tracker"})]
        }
        _ => vec![json!({})],
    }
}

/// A whole file, and a pointer to the value that is being tried.
#[derive(Clone)]
struct Place(Value, String);

impl Place {
    fn holding(&self, value: Value) -> Self {
        let mut file = self.0.clone();
        *file.pointer_mut(&self.1).unwrap() = value;
        Self(file, self.1.clone())
    }

    fn under(&self, key: &str) -> Self {
        let mut file = self.0.clone();
        file.pointer_mut(&self.1).unwrap()[key] = Value::Null;
        Self(file, format!("{}/{key}", self.1))
    }
}

/// The shapes that a lone value may have.
fn forms(schema: &Value) -> Vec<&Value> {
    schema["anyOf"].as_array().map_or(vec![schema], |all| all.iter().flat_map(forms).collect())
}

fn choices(schema: &Value) -> BTreeSet<String> {
    let names = forms(schema).into_iter().filter_map(|form| form["enum"].as_array()).flatten();
    names.map(|name| name.as_str().unwrap().to_owned()).collect()
}

struct Comparison {
    world: World,
    file_name: &'static str,
    differences: Vec<String>,
}

impl Comparison {
    /// What the loader offers instead of the stranger in each file.
    fn offers(&self, files: impl Iterator<Item = Place>) -> Vec<BTreeSet<String>> {
        let write = |(index, Place(file, _))| {
            let path = format!("{index}/{}", self.file_name);
            self.world.write(&path, &file.to_string());
            path
        };
        let paths: Vec<String> = files.enumerate().map(write).collect();
        let problems = self.world.conduit(&format!("validate --json {}", paths.join(" "))).objects();
        let offered = |path: &String| {
            let own = problems.iter().filter(|it| it["file"] == *path && it["message"].to_string().contains(STRANGER));
            let lists = own.filter_map(|it| it["fix"].as_str()?.strip_prefix("use one of "));
            lists.flat_map(|list| list.split(", ")).map(|name| name.trim_matches('`').to_owned()).collect()
        };
        paths.iter().map(offered).collect()
    }

    fn note(&mut self, place: &Place, described: BTreeSet<String>, offered: &[BTreeSet<String>]) {
        let known: BTreeSet<String> = offered.iter().flatten().cloned().collect();
        for name in known.symmetric_difference(&described) {
            let lacking = if known.contains(name) { "schema" } else { "loader" };
            self.differences.push(format!("{}: the {lacking} lacks `{name}`", place.1));
        }
    }

    fn compare(&mut self, key: &str, schema: &Value, places: &[Place]) {
        // Its errors show the whole form instead of a list.
        if key == "skip_when" || places.is_empty() {
            return;
        }
        if !choices(schema).is_empty() {
            let offered = self.offers(places.iter().map(|place| place.holding(json!(STRANGER))));
            self.note(&places[0], choices(schema), &offered);
        }
        for form in forms(schema) {
            if form["properties"].is_object() {
                self.compare_keys(key, form, places);
            } else if form["additionalProperties"].is_object() {
                let entries: Vec<Place> = places.iter().map(|place| place.holding(json!({})).under("any")).collect();
                self.compare("any", &form["additionalProperties"], &entries);
            }
        }
    }

    fn compare_keys(&mut self, key: &str, schema: &Value, places: &[Place]) {
        let properties = schema["properties"].as_object().unwrap();
        let mut variants = Vec::new();
        for seeded in places.iter().flat_map(|place| seeds(key).into_iter().map(|seed| place.holding(seed))) {
            variants.push(seeded.clone());
            for (name, shape) in properties {
                let chosen = choices(shape).into_iter().map(|choice| seeded.under(name).holding(json!(choice)));
                variants.extend(chosen.map(|Place(file, _)| Place(file, seeded.1.clone())));
            }
        }
        let offered = self.offers(variants.iter().map(|variant| variant.under(STRANGER)));
        self.note(&places[0], properties.keys().cloned().collect(), &offered);

        // Of one place's variants that take the same keys, the first stands for all.
        let tracker = |Place(file, at): &Place| {
            file.pointer(at).filter(|it| it["type"] == "tracker").map(|it| it["kind"].to_string())
        };
        let kind = |(index, keys)| (index * places.len() / variants.len(), keys, tracker(&variants[index]));
        let kinds = offered.iter().enumerate().map(kind);
        let distinct: BTreeMap<_, _> = kinds.zip(&variants).rev().collect();
        for (name, shape) in properties {
            let taking = distinct.iter().filter(|((_, keys, _), _)| keys.contains(name));
            self.compare(name, shape, &taking.map(|(_, variant)| variant.under(name)).collect::<Vec<_>>());
        }
    }
}

fn printed(world: &World, which: &str) -> Value {
    serde_json::from_str(&world.conduit(&format!("schema {which}")).exits(0).stdout).unwrap()
}

#[test]
fn the_schemas_have_the_keys_and_choices_of_the_loader_and_no_others() {
    for (which, file_name) in [("flow", "flow.yaml"), ("manifest", "conduit.yaml")] {
        let mut comparison = Comparison { world: World::new(), file_name, differences: Vec::new() };
        let schema = printed(&comparison.world, which);
        comparison.compare(file_name, &schema, &[Place(Value::Null, String::new())]);
        let differences = comparison.differences;
        assert!(differences.is_empty(), "bring kernel/flow/src/editor_schema up to date: {differences:#?}");
    }
}

#[test]
fn the_shipped_flows_pass_and_a_misspelt_key_does_not() {
    let world = World::new();
    let [flow, manifest] = ["flow", "manifest"].map(|which| Schema::new(printed(&world, which)).unwrap());
    let as_json = |text: &str| {
        let mut yaml: serde_yaml::Value = serde_yaml::from_str(text).unwrap();
        yaml.apply_merge().unwrap();
        serde_json::to_value(yaml).unwrap()
    };
    for dir in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/flows")).unwrap().flatten() {
        if dir.path().join("WORKFLOW.md").exists() {
            continue;
        }
        let text = read(&dir.path().join("flow.yaml"));
        assert_eq!(flow.check(&as_json(&text)), Ok(()), "{dir:?}");
        assert!(flow.check(&as_json(&text.replace("inputs:", "imputs:"))).is_err(), "{dir:?}");
    }
    world.conduit("init").exits(0);
    assert_eq!(manifest.check(&as_json(&read(&world.path("project/conduit.yaml")))), Ok(()));
    assert!(manifest.check(&json!({"flow": {}})).is_err());
}
