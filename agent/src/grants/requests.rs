//! The requests that sandboxes have made with `paddock ask`. A sandbox chooses their text and their number, so both are
//! bounded.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use agent_api::{
    AccessRequest, RequestState, SandboxId, SandboxRef, Scope, ScopeKind, json_line, redact_text,
    why::{Receipt, Refusal},
};
use agent_policy::{Destination, Policy};
use anyhow::{Context, Result, anyhow, ensure};

const REASON_BYTES: usize = 500;
const PATH_BYTES: usize = 1024;
/// The longest grant that a sandbox may ask for. An operator can approve a longer one.
const LONGEST: Duration = Duration::from_hours(1);
/// How long a request waits for an operator, and how long the answer waits for the sandbox.
const KEPT: Duration = Duration::from_hours(1);
const PENDING_PER_SANDBOX: usize = 4;
const PENDING: usize = 256;
const ATTEMPTS: usize = 10;
const ATTEMPTS_WITHIN: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct Requests {
    /// The oldest comes first.
    entries: Vec<Entry>,
    /// When each sandbox has recently asked.
    attempts: BTreeMap<SandboxId, Vec<Instant>>,
}

struct Entry {
    request: AccessRequest,
    state: RequestState,
    /// An operator's answer is being carried out.
    is_claimed: bool,
    changed: Instant,
}

impl Entry {
    fn is_pending(&self) -> bool {
        self.state == RequestState::Pending
    }

    fn receipt(&self) -> Receipt {
        Receipt { id: self.request.id.clone(), scope: self.request.scope.clone(), state: self.state.clone() }
    }
}

/// What to request for the latest refusal that a program did not just shrug off.
pub fn latest_scope(refusals: &[Refusal]) -> Result<Scope> {
    const NAME_IT: &str = "name what you need with --allow HOST:PORT, --read PATH or --write PATH";
    let latest = refusals.iter().rfind(|it| !it.is_noise).or(refusals.last());
    let latest = latest.with_context(|| format!("nothing was refused recently; {NAME_IT}"))?;
    // A resolver goes on to try the name with each search suffix.
    let is_its_name = |it: &&Refusal| {
        it.operation == "lookup"
            && latest.target.strip_prefix(&it.target).is_some_and(|rest| rest.starts_with('.'))
    };
    let meant = refusals.iter().filter(is_its_name).min_by_key(|it| it.target.len()).unwrap_or(latest);
    let scope = meant.scope.clone();
    scope.with_context(|| {
        format!(
            "no grant fits the latest refusal, {} {}; {NAME_IT}",
            meant.operation,
            json_line(&meant.target)
        )
    })
}

/// Validates a request, and redacts its reason.
pub fn checked(mut request: AccessRequest, policy: &Policy) -> Result<AccessRequest> {
    let kind = request.scope.kind();
    ensure!(
        policy.ask.contains(&kind),
        "the policy's `ask` does not list {}, so nobody can be asked for this",
        json_line(&kind)
    );
    ensure!(!request.reason.trim().is_empty(), "a request needs a reason");
    ensure!(request.reason.len() <= REASON_BYTES, "a reason has at most {REASON_BYTES} bytes");
    ensure!(request.scope.target().len() <= PATH_BYTES, "a request names at most {PATH_BYTES} bytes");
    ensure!((1..=LONGEST.as_secs()).contains(&request.seconds), "a sandbox may ask for 1s to 1h");
    if kind == ScopeKind::Network {
        // An operator who is in a hurry could overlook a wildcard or a prefix.
        let is_exact = match request.scope.target().parse().map_err(|cause: String| anyhow!(cause))? {
            Destination::Address(rule) => {
                rule.prefix.prefix_len() == rule.prefix.max_prefix_len() && is_one_port(&rule.ports)
            }
            Destination::Host(rule) => !rule.host.is_wildcard() && is_one_port(&rule.ports),
        };
        ensure!(is_exact, "a request is for one host or address and one port, as in api.example.org:443");
    }
    redact_text(&mut request.reason);
    Ok(request)
}

fn is_one_port(ports: &[agent_policy::PortRange]) -> bool {
    matches!(ports, [only] if only.first == only.last)
}

impl Requests {
    fn expire(&mut self, now: Instant) {
        self.entries.retain(|entry| now < entry.changed + KEPT);
        self.attempts.values_mut().for_each(|times| times.retain(|&time| now < time + ATTEMPTS_WITHIN));
        self.attempts.retain(|_, times| !times.is_empty());
    }

    pub fn retain_sandboxes(&mut self, is_live: impl Fn(&SandboxRef) -> bool) {
        self.entries.retain(|entry| is_live(&entry.request.sandbox));
    }

    pub fn pending(&mut self, now: Instant) -> Vec<AccessRequest> {
        self.expire(now);
        self.entries.iter().filter(|entry| entry.is_pending()).map(|entry| entry.request.clone()).collect()
    }

    fn pending_of(&self, sandbox: SandboxId) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |entry| entry.is_pending() && entry.request.sandbox.id == sandbox)
    }

    /// Counts an attempt towards the rate limit. If the same is pending already, it returns that request instead.
    pub fn admit(&mut self, request: &AccessRequest, now: Instant) -> Result<Option<Receipt>> {
        self.expire(now);
        if let Some(same) =
            self.pending_of(request.sandbox.id).find(|entry| entry.request.scope == request.scope)
        {
            return Ok(Some(same.receipt()));
        }
        let times = self.attempts.entry(request.sandbox.id).or_default();
        ensure!(times.len() < ATTEMPTS, "a sandbox may ask {ATTEMPTS} times in 10 minutes; try again later");
        times.push(now);
        Ok(None)
    }

    pub fn add(&mut self, request: AccessRequest, now: Instant) -> Result<Receipt> {
        let own = self.pending_of(request.sandbox.id).count();
        ensure!(
            own < PENDING_PER_SANDBOX,
            "this sandbox has {PENDING_PER_SANDBOX} requests that wait for an answer already"
        );
        ensure!(
            self.entries.iter().filter(|entry| entry.is_pending()).count() < PENDING,
            "too many requests wait on this node"
        );
        let entry = Entry { request, state: RequestState::Pending, is_claimed: false, changed: now };
        let receipt = entry.receipt();
        self.entries.push(entry);
        Ok(receipt)
    }

    /// What a sandbox may know of its own request.
    pub fn receipt(&mut self, sandbox: SandboxId, id: &str, now: Instant) -> Result<Receipt> {
        self.expire(now);
        let found =
            self.entries.iter().find(|entry| entry.request.id == id && entry.request.sandbox.id == sandbox);
        found
            .map(Entry::receipt)
            .context("the request is gone: it waited for an hour, or the daemon has restarted")
    }

    /// Takes a pending request for one operator's answer, until `settle`.
    pub fn claim(&mut self, id: &str, now: Instant) -> Result<AccessRequest> {
        self.expire(now);
        let found = self.entries.iter_mut().find(|entry| entry.request.id == id);
        let entry =
            found.with_context(|| format!("no request has the id {id:?}; `paddock requests` lists them"))?;
        ensure!(entry.is_pending() && !entry.is_claimed, "the request {id} has been answered already");
        entry.is_claimed = true;
        Ok(entry.request.clone())
    }

    pub fn settle(&mut self, id: &str, state: RequestState, now: Instant) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.request.id == id) {
            (entry.state, entry.is_claimed, entry.changed) = (state, false, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    fn request(sandbox: u64, id: usize) -> AccessRequest {
        AccessRequest {
            id: format!("{sandbox}-{id}"),
            sandbox: SandboxRef { id: sandbox.into(), ..SandboxRef::default() },
            scope: Scope::Allow(format!("h{id}.test:443")),
            seconds: 600,
            reason: "to fetch".to_owned(),
            time: Timestamp::UNIX_EPOCH,
        }
    }

    fn ask(requests: &mut Requests, request: AccessRequest, now: Instant) -> Result<String, String> {
        let receipt = match requests.admit(&request, now) {
            Ok(None) => requests.add(request, now),
            other => other.map(Option::unwrap),
        };
        receipt.map(|receipt| receipt.id).map_err(|error| error.to_string())
    }

    #[test]
    fn a_request_is_checked_at_each_limit() {
        let policy = Policy { ask: vec![ScopeKind::Network, ScopeKind::Read], ..Policy::named("p", "") };
        let check = |request| checked(request, &policy).map(drop).map_err(|error| error.to_string());
        let with_scope = |scope| AccessRequest { scope, ..request(1, 0) };
        let allow = |to: &str| with_scope(Scope::Allow(to.to_owned()));
        let read = |bytes| with_scope(Scope::Read("/".repeat(bytes)));
        let reason = |text: String| AccessRequest { reason: text, ..request(1, 0) };
        let lasting = |seconds| AccessRequest { seconds, ..request(1, 0) };
        for valid in [reason("x".repeat(500)), lasting(1), lasting(3600), read(1024), allow("[fd00::1]:22")] {
            assert_eq!(check(valid), Ok(()));
        }
        for (invalid, cause) in [
            (reason("x".repeat(501)), "at most 500 bytes"),
            (reason(" \n".to_owned()), "needs a reason"),
            (lasting(0), "1s to 1h"),
            (lasting(3601), "1s to 1h"),
            (read(1025), "at most 1024 bytes"),
            (with_scope(Scope::Write("/a".to_owned())), "does not list \"write\""),
            (allow("*.test:443"), "one host"),
            (allow("a.test"), "one host"),
            (allow("a.test:1-2"), "one host"),
            (allow("10.0.0.0/31:80"), "one host"),
        ] {
            assert!(check(invalid.clone()).unwrap_err().contains(cause), "{invalid:?}");
        }
    }

    #[test]
    fn a_sandbox_is_limited_in_pending_requests_and_in_rate() {
        let (requests, start) = (&mut Requests::default(), Instant::now());
        (0..4).for_each(|id| _ = ask(requests, request(1, id), start).unwrap());
        let repeated = AccessRequest { id: "other".to_owned(), ..request(1, 2) };
        assert_eq!(ask(requests, repeated, start).unwrap(), "1-2");
        for id in 4..10 {
            assert!(ask(requests, request(1, id), start).unwrap_err().contains("has 4 requests"));
        }
        requests.settle("1-0", RequestState::Rejected { note: None }, start);
        let almost = start + ATTEMPTS_WITHIN - Duration::from_secs(1);
        assert!(ask(requests, request(1, 10), almost).unwrap_err().contains("10 times in 10 minutes"));
        assert_eq!(ask(requests, request(2, 0), almost).unwrap(), "2-0");
        assert_eq!(ask(requests, request(1, 10), start + ATTEMPTS_WITHIN).unwrap(), "1-10");
        assert_eq!(requests.pending(start + KEPT).len(), 2);
    }

    #[test]
    fn a_node_holds_a_limited_number_of_requests() {
        let (requests, now) = (&mut Requests::default(), Instant::now());
        (1..=256).for_each(|sandbox| _ = ask(requests, request(sandbox, 0), now).unwrap());
        assert!(ask(requests, request(257, 0), now).unwrap_err().contains("too many"));
    }

    #[test]
    fn a_request_is_answered_once_and_only_its_sandbox_learns_of_it() {
        let (requests, now) = (&mut Requests::default(), Instant::now());
        ask(requests, request(1, 0), now).unwrap();
        assert!(requests.receipt(2.into(), "1-0", now).is_err());
        requests.claim("1-0", now).unwrap();
        assert!(requests.claim("1-0", now).unwrap_err().to_string().contains("answered already"));
        requests.settle("1-0", RequestState::Pending, now);
        requests.claim("1-0", now).unwrap();
        let rejected = RequestState::Rejected { note: Some("no".to_owned()) };
        requests.settle("1-0", rejected.clone(), now);
        assert_eq!(requests.receipt(1.into(), "1-0", now).unwrap().state, rejected);
        assert!(requests.claim("1-0", now).is_err() && requests.pending(now).is_empty());
    }
}
