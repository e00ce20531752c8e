//! Acts on news of pods: confines them, tells the runtime whether they may start, and forgets those that are gone.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use agent_kubernetes::{Change, NriPod, PodUpdate, WatchEvent};
use agent_policy::Compiled;
use jiff::Timestamp;
use tracing::{error, warn};

use super::Cluster;
use crate::{
    daemon::{Daemon, Options},
    discovery::Pod,
    enforcer::{Enforcer, Error, Notice},
};

/// Long enough for a removed pod's last events.
const KEPT_AFTER_REMOVAL: Duration = Duration::from_secs(60);

impl Cluster {
    /// As `Enforcer::take_over`, with the cluster's policies and pods.
    pub fn take_over(
        &mut self,
        enforcer: &mut Enforcer,
        files: &[Arc<Compiled>],
        options: &Options,
    ) -> anyhow::Result<()> {
        let recorded: Vec<Pod> = self.pod_store.read().unwrap_or_default();
        enforcer.recall_pods(self.api.namespace(), recorded, &self.listed);
        if self.is_first_start {
            // What ended before Paddock was installed is no gap.
            enforcer.pods.known.values_mut().for_each(|pod| pod.reviewed_until = Some(Timestamp::now()));
        }
        self.note_namespaces(enforcer);
        let proposal = self.with_fallback(|cluster| {
            let proposal = cluster.propose(files, options)?;
            enforcer.take_over(proposal.policies.clone())?;
            Ok(proposal)
        })?;

        let listed = std::mem::take(&mut self.listed);
        if self.is_current() {
            self.note_listing(&listed, enforcer);
        }
        enforcer.learn_pods(&listed)?;
        self.accept(proposal, enforcer);
        Ok(())
    }

    /// Returns whether a policy needs a new one. Old ones go only then, as each change compiles the policies again.
    fn note_namespaces(&mut self, enforcer: &Enforcer) -> bool {
        let present = BTreeSet::from_iter(enforcer.pods.known.values().map(|pod| pod.now.namespace.clone()));
        let added = Vec::from_iter(present.difference(&self.namespaces));
        let is_needed = enforcer.policies().iter().map(|compiled| &compiled.policy).any(|policy| {
            policy.needs_suffixes()
                && policy
                    .pods
                    .iter()
                    .any(|wanted| added.iter().any(|namespace| wanted.value.reaches(namespace)))
        });
        if !added.is_empty() {
            self.namespaces = present;
        }
        is_needed
    }

    fn note_listing(&mut self, listed: &[PodUpdate], enforcer: &Enforcer) {
        let listed = HashSet::<_>::from_iter(listed.iter().map(|news| &news.pod.uid));
        self.removed.retain(|uid, _| !listed.contains(uid));
        for uid in enforcer.pods.known.keys().filter(|uid| !listed.contains(uid)) {
            self.removed.entry(uid.clone()).or_insert_with(Instant::now);
        }
    }

    /// Stores the confined pods, and tells their owners what has become of them.
    pub(super) fn record(&mut self, enforcer: &mut Enforcer) {
        let is_placed = |pod: &&Pod| pod.placed_by.is_some() || pod.kept_under.is_some();
        self.pod_store.write(&Vec::from_iter(enforcer.pods.known.values().filter(is_placed)));
        for Notice { pod, reason, message } in std::mem::take(&mut enforcer.pods.notices) {
            self.notices.post(&pod, reason, || message);
        }
    }

    pub fn tidy(&mut self, enforcer: &mut Enforcer) {
        let mut due = Vec::new();
        for (uid, at) in self.removed.iter_mut().filter(|(_, at)| at.elapsed() > KEPT_AFTER_REMOVAL) {
            *at = Instant::now();
            due.push(uid.clone());
        }
        if !due.is_empty() {
            for uid in enforcer.forget_tenants(due).inspect_err(|error| warn!("{error}")).unwrap_or_default()
            {
                self.removed.remove(&uid);
            }
            self.record(enforcer);
        }
        self.write_states();
        self.lift_taint(enforcer);
    }
}

impl Daemon {
    pub(in crate::daemon) fn hear_of_cluster(&mut self, news: WatchEvent) {
        let (Some(cluster), enforcer) = (&mut self.cluster, &self.supervisor.enforcer) else { return };
        let pods = match news {
            WatchEvent::Pods(Change::Listed(all)) => {
                cluster.note_listing(&all, enforcer);
                all
            }
            WatchEvent::Pods(Change::Applied(one)) => {
                cluster.removed.remove(&one.pod.uid);
                vec![one]
            }
            WatchEvent::Pods(Change::Deleted(one)) => {
                cluster.removed.insert(one.pod.uid.clone(), Instant::now());
                vec![one]
            }
            WatchEvent::Nri(arrivals, answer) => {
                // Until the API server tells of it. One that runs is not forgotten.
                let unknown = arrivals
                    .iter()
                    .map(|it| &it.update.pod.uid)
                    .filter(|&uid| !enforcer.pods.known.contains_key(uid));
                cluster.removed.extend(unknown.map(|uid| (uid.clone(), Instant::now())));
                // A runtime that has given up needs no answer.
                return drop(answer.send(self.admit(&arrivals)));
            }
            news => {
                if cluster.take(news) {
                    self.apply_cluster();
                }
                return;
            }
        };
        drop(self.learn_pods(&pods));
    }

    /// Makes the policies anew from the last good files and from the cluster.
    pub(in crate::daemon) fn apply_cluster(&mut self) {
        let outcome = self.apply(self.sources.good.clone()).and_then(|()| self.announce_policies());
        if let (Err(error), Some(cluster)) = (outcome, &mut self.cluster) {
            let cause = format!("{error:#}");
            if cluster.failure.as_ref() != Some(&cause) {
                error!("the cluster's policies are not applied: {cause}");
            }
            cluster.stored.resources.reject_pending(&cause);
            cluster.failure = Some(cause);
        }
    }

    fn learn_pods(&mut self, pods: &[PodUpdate]) -> Result<(), Error> {
        // Records that are waiting name rules of the policy that a pod may be about to leave.
        self.outlets.publish(self.supervisor.catch_up());
        let enforcer = &mut self.supervisor.enforcer;
        let outcome = enforcer.learn_pods(pods).inspect_err(|error| error!("pods are NOT confined: {error}"));
        let Some(cluster) = &mut self.cluster else { return Ok(()) };
        cluster.record(enforcer);
        if cluster.note_namespaces(enforcer) {
            self.apply_cluster();
        } else if matches!(outcome, Ok(true)) {
            self.outlets.publish(self.supervisor.review());
        }
        outcome.map(drop)
    }

    /// In doubt a matched pod does not start. No other is ever held up.
    fn admit(&mut self, arrivals: &[NriPod]) -> Result<(), String> {
        let learnt = self.learn_pods(&Vec::from_iter(arrivals.iter().map(|arrival| arrival.update.clone())));
        let enforcer = &self.supervisor.enforcer;
        for NriPod { update: news, starts_in } in arrivals {
            let Some((policy, cgroup)) = enforcer.policy_for(&news.pod.uid).zip(starts_in.as_ref()) else {
                continue;
            };
            let cause = if !enforcer.proof().is_complete() {
                format!("the daemon is not enforcing: {}", enforcer.proof().complaint())
            } else if let Err(error) = &learnt {
                error.to_string()
            } else if !enforcer.expects_pod_at(&news.pod.uid, cgroup) {
                format!("its cgroup {cgroup:?} is not its own")
            } else {
                continue;
            };
            return Err(format!("policy {policy} matches this pod, but {cause}"));
        }
        Ok(())
    }
}
