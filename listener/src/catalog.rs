//! The flows being served, each with what it needs from this machine.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock};

use conduit_channels::Channels;
use conduit_flow::{Flow, FlowName};
use conduit_store::{Home, Store, StoreError};
use secrecy::SecretString;

use crate::{ListenError, Settings};

pub(crate) struct Served {
    pub name: FlowName,
    pub flow: Flow,
    /// One for each of the flow's bindings.
    pub secrets: Vec<SecretString>,
}

type Flows = BTreeMap<FlowName, Arc<Served>>;

pub(crate) struct Catalog(RwLock<Arc<Flows>>);

impl Served {
    pub fn new(name: &FlowName, flow: Flow, home: &Path, settings: &Settings) -> Result<Self, ListenError> {
        if flow.ingress.is_empty() {
            return Err(ListenError::NoIngress(name.clone()));
        }
        let missing =
            |variable: &str, needed_for| ListenError::MissingSecret { variable: variable.to_owned(), needed_for };
        let secret = |binding: &conduit_flow::Binding| {
            let secret = settings.environment.get(&binding.secret_env).filter(|secret| !secret.trim().is_empty());
            let needed_for = format!("set it to the secret that signs deliveries to {} of flow {name}", binding.route);
            secret.map(SecretString::from).ok_or_else(|| missing(&binding.secret_env, needed_for))
        };
        let secrets = flow.ingress.iter().map(secret).collect::<Result<_, _>>()?;
        let posts = !flow.egress.is_empty() || settings.alert_channel.is_some();
        if let Some(variable) = Channels::new(settings.mode, &settings.environment).missing_variable().filter(|_| posts)
        {
            return Err(missing(
                variable,
                format!("flow {name} needs it to post; `conduit dev` prints messages instead"),
            ));
        }
        conduit_engine::check_flow(&flow, home, &settings.environment)?;
        Ok(Self { name: name.clone(), flow, secrets })
    }
}

/// Finds what would keep these flows from being served, without storing anything.
pub fn check(home: &Path, settings: &Settings) -> Vec<ListenError> {
    let serve = |(name, path): &(FlowName, std::path::PathBuf)| {
        Served::new(name, conduit_flow::load(path, settings.vendors)?, home, settings)
    };
    let nothing = settings.flows.is_empty().then_some(ListenError::NoFlows);
    settings.flows.iter().map(serve).filter_map(Result::err).chain(nothing).collect()
}

impl Catalog {
    pub fn start(store: &mut Store, home: &Home, settings: &Settings) -> Result<Self, ListenError> {
        let catalog = Self(RwLock::default());
        for (name, path) in &settings.flows {
            let flow = match conduit_flow::load(path, settings.vendors) {
                Ok(flow) => flow,
                Err(rejected) if settings.tolerate_broken_flows => {
                    let last_good =
                        store.read(|tx| tx.flow_served(name)?.map(|it| tx.source_get(&it.source)).transpose())?;
                    let fate = if last_good.is_some() { "its last good version is served" } else { "it is not served" };
                    tracing::error!("flow {name} does not load, so {fate}:\n{rejected}");
                    let Some(source) = last_good else { continue };
                    conduit_flow::restore(source)?
                }
                Err(rejected) => return Err(rejected.into()),
            };
            catalog.serve(store, Served::new(name, flow, home.path(), settings)?, settings)?;
        }
        if catalog.flows().is_empty() { Err(ListenError::NoFlows) } else { Ok(catalog) }
    }

    pub fn flows(&self) -> Arc<Flows> {
        Arc::clone(&self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// Stores the flow first, so that a kernel can find it as soon as an event has been accepted for it.
    pub fn serve(&self, store: &mut Store, served: Served, settings: &Settings) -> Result<(), StoreError> {
        store.write(|tx| tx.flow_serve(&served.name, &served.flow.source, settings.alert_channel.as_ref()))?;
        let mut flows = self.0.write().unwrap_or_else(PoisonError::into_inner);
        Arc::make_mut(&mut flows).insert(served.name.clone(), Arc::new(served));
        Ok(())
    }
}
