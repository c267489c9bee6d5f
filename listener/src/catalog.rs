//! The flows being served.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use conduit_adapters::slack::SlackError;
use conduit_channels::Channels;
use conduit_engine::{Environment, own_secrets, secrets_passed_on};
use conduit_flow::{Flow, FlowName, SIGNING_SECRET_VARIABLE};
use conduit_store::{Home, Private, Store, now};
use secrecy::SecretString;

use crate::served::Served;
use crate::{ListenError, SERVICE_SECRETS, Settings};

type Flows = BTreeMap<FlowName, Arc<Served>>;

#[derive(Default)]
pub(crate) struct Catalog(RwLock<Arc<Flows>>);

/// `None` if the variable is unset or blank.
pub fn secret_text(environment: &Environment, variable: &str) -> Option<String> {
    environment
        .secret(variable)
        .or_else(|| environment.secret(&format!("CONDUIT_{variable}")).filter(|_| variable == SIGNING_SECRET_VARIABLE))
}

pub(crate) fn secret(settings: &Settings, variable: &str) -> Option<SecretString> {
    secret_text(&settings.environment, variable).map(SecretString::from)
}

fn resolve(channels: &Channels, store: &mut Store, name: &str) -> Result<String, ListenError> {
    const PAUSES_MAX: usize = 5;
    channels.recheck_name(store, name)?;
    for _ in 0..PAUSES_MAX {
        match channels.channel_id(store, name)? {
            Err(SlackError::RateLimited(pause)) => std::thread::sleep(pause),
            found => return Ok(found?),
        }
    }
    Ok(channels.channel_id(store, name)??)
}

pub(crate) fn equip(name: &FlowName, flow: Flow, home: &Path, settings: &Settings) -> Result<Served, ListenError> {
    for secret in own_secrets(&flow).chain(secrets_passed_on(&flow)).chain(SERVICE_SECRETS) {
        settings.environment.try_secret(secret)?;
    }
    Served::new(name, flow, home, settings)
}

/// Finds what would keep these flows from being served, without storing anything.
pub fn check(home: &Path, settings: &Settings) -> Vec<ListenError> {
    let manifest = match settings.read_manifest() {
        Ok(manifest) => manifest,
        Err(rejected) => return vec![rejected.into()],
    };
    let serve = |(name, path): &(FlowName, PathBuf)| {
        equip(name, conduit_flow::load_under(path, settings.vendors, manifest.as_ref())?, home, settings)
    };
    let nothing = settings.flows.is_empty().then_some(ListenError::NoFlows);
    settings.flows.iter().map(serve).filter_map(Result::err).chain(nothing).collect()
}

impl Catalog {
    pub fn start(
        store: &mut Store,
        home: &Home,
        settings: &Settings,
        channels: &Channels,
    ) -> Result<Self, ListenError> {
        let (catalog, manifest) = (Self::default(), settings.read_manifest());
        let has_served = !store.read(|tx| tx.flows_ever_served())?.is_empty();
        for (name, path) in &settings.flows {
            let serve = |store: &mut Store, flow| {
                catalog.serve(store, home, equip(name, flow, home.path(), settings)?, settings, channels)
            };
            let manifest = manifest.as_ref().map_err(Clone::clone);
            let loaded = manifest.and_then(|it| conduit_flow::load_under(path, settings.vendors, it.as_ref()));
            let Err(error) = loaded.map_err(Into::into).and_then(|flow| serve(store, flow)) else { continue };
            if !settings.tolerate_broken_flows || matches!(error, ListenError::Store(_)) {
                return Err(error);
            }
            match store.read(|tx| tx.source_served(name))? {
                Some(last_good) => {
                    match conduit_flow::restore(last_good).map_err(Into::into).and_then(|it| serve(store, it)) {
                        Ok(()) => {
                            tracing::error!("flow {name} does not load, so its last good version is served:\n{error}")
                        }
                        Err(fatal) if fatal.is_about_a_secret() || matches!(fatal, ListenError::Store(_)) => {
                            return Err(fatal);
                        }
                        Err(_) => tracing::error!("flow {name} does not load, so it is not served:\n{error}"),
                    }
                }
                // Whoever starts a service for the first time is there to be told of a missing secret.
                None if has_served || matches!(error, ListenError::Flow(_)) => {
                    tracing::error!("flow {name} does not load, so it is not served:\n{error}");
                }
                None => return Err(error),
            }
        }
        if catalog.flows().is_empty() { Err(ListenError::NoFlows) } else { Ok(catalog) }
    }

    pub fn flows(&self) -> Arc<Flows> {
        Arc::clone(&self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// Stores the flow first, so that a kernel can find it as soon as an event has been accepted for it.
    pub fn serve(
        &self,
        store: &mut Store,
        home: &Home,
        mut served: Served,
        settings: &Settings,
        channels: &Channels,
    ) -> Result<(), ListenError> {
        for name in served.flow.ingress.iter().map(|binding| binding.chat()?.channel.as_ref()) {
            served.channel_ids.push(name.map(|name| resolve(channels, store, name)).transpose()?);
        }
        for place in settings.environment.holding(SERVICE_SECRETS).secret_places(&served.flow) {
            Private::Secret.add(home.path(), &place)?;
        }
        store.write(|tx| tx.flow_serve(&served.name, &served.flow, settings.alert_channel.as_ref(), now()))?;
        served.flow.warnings.iter().for_each(|warning| tracing::warn!(flow = %served.name, "{warning}"));
        let mut flows = self.0.write().unwrap_or_else(PoisonError::into_inner);
        Arc::make_mut(&mut flows).insert(served.name.clone(), Arc::new(served));
        Ok(())
    }

    pub fn withdraw(&self, name: &FlowName) {
        Arc::make_mut(&mut self.0.write().unwrap_or_else(PoisonError::into_inner)).remove(name);
    }
}
