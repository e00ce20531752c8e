//! Follows one key of one Secret. Its value is kept only in memory, and no error quotes it.

use std::collections::BTreeMap;

use hyper::StatusCode;
use k8s_openapi::ByteString;
use serde::Deserialize;
use tokio::sync::mpsc;

use crate::{Change, Client, Error, client::Resource, watch::Watch};

const QUEUED_EVENTS: usize = 4;

#[derive(Deserialize)]
struct Secret {
    data: Option<BTreeMap<String, ByteString>>,
}

enum Event {
    Changed(Change<Secret>),
    /// The error of the list or the watch, or `None` once the watch is open.
    State(Option<Error>),
}

#[derive(Clone, PartialEq)]
pub enum SecretUpdate {
    Value(Vec<u8>),
    /// The Secret, its key or the permission to read it is missing, so an earlier value must not be used.
    Missing(String),
    /// The API server cannot be asked, so an earlier value may still be right.
    Unknown(String),
}

/// A watch that selects one Secret by name, so that a Role can limit it with `resourceNames`. Dropping it ends the watch.
pub struct SecretWatch {
    events: mpsc::Receiver<Event>,
    namespace: String,
    name: String,
    key: String,
    is_in_own_namespace: bool,
    /// What the server last said about the Secret.
    latest: SecretUpdate,
    is_open: bool,
}

impl SecretWatch {
    pub fn start(client: &Client, namespace: &str, name: &str, key: &str) -> Self {
        let (sender, events) = mpsc::channel(QUEUED_EVENTS);
        // It is not listed from the watch cache, as a stale list could bring a deleted Secret back.
        Watch::with_states(client, Resource::SECRETS, Some(namespace), &sender, |_, error| {
            Event::State(error)
        })
        .fields(&format!("metadata.name={name}"))
        .spawn(Event::Changed);
        let latest = SecretUpdate::Missing(Error::Decode.to_string());
        let is_in_own_namespace = namespace == client.namespace();
        let [namespace, name, key] = [namespace, name, key].map(str::to_owned);
        Self { events, namespace, name, key, is_in_own_namespace, latest, is_open: false }
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Option<SecretUpdate> {
        loop {
            match self.events.recv().await? {
                Event::Changed(Change::Listed(mut all)) => self.latest = self.key_of(all.pop()),
                Event::Changed(Change::Applied(secret)) => self.latest = self.key_of(Some(secret)),
                Event::Changed(Change::Deleted(_)) => self.latest = self.key_of(None),
                Event::State(None) => self.is_open = true,
                Event::State(Some(error)) => {
                    self.is_open = false;
                    return Some(self.failure(&error));
                }
            }
            // A value is not used without a watch, because its deletion would go unnoticed.
            if self.is_open || !matches!(self.latest, SecretUpdate::Value(_)) {
                return Some(self.latest.clone());
            }
        }
    }

    fn key_of(&self, secret: Option<Secret>) -> SecretUpdate {
        let Self { namespace, name, key, .. } = self;
        let Some(secret) = secret else {
            return SecretUpdate::Missing(format!("the Secret {namespace}/{name} does not exist"));
        };
        let mut data = secret.data.unwrap_or_default();
        data.remove(key).map(|value| SecretUpdate::Value(value.0)).unwrap_or_else(|| {
            let keys = Vec::from_iter(data.keys());
            SecretUpdate::Missing(format!(
                "the Secret {namespace}/{name} has no key {key:?}; its keys are {keys:?}"
            ))
        })
    }

    fn failure(&mut self, error: &Error) -> SecretUpdate {
        let Self { namespace, name, .. } = self;
        if !matches!(error, Error::Status { code: StatusCode::FORBIDDEN, .. }) {
            return SecretUpdate::Unknown(format!("cannot watch the Secret {namespace}/{name}: {error}"));
        }
        self.latest = SecretUpdate::Missing(if self.is_in_own_namespace {
            format!(
                "Paddock may not read the Secret {namespace}/{name}; add {name} to the chart's `credentialSecrets` value: {error}"
            )
        } else {
            format!(
                "Paddock's service account needs a Role in the namespace {namespace} that lets it list and watch the Secret {name}: {error}"
            )
        });
        self.latest.clone()
    }
}
