//! Records what an open connection was allowed to do, so that a policy change can close it.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use agent_api::HostPort;
use agent_common::programs::ProgramTags;
use hyper::Method;

use super::{
    Caller, CallerSource, Credential, Inspection, Proxy, Report, dial::Route, lock, problem::Problem,
};

pub struct Allowance {
    pub endpoint: HostPort,
    pub inspection: Inspection,
    /// The methods that the request needs and its path, unless it is a tunnel.
    pub request: Option<(Vec<Method>, String)>,
    pub credentials: Vec<Credential>,
    /// Set once it is connected.
    pub address: OnceLock<Route>,
    /// The report as it was when the allowance was created.
    pub report: Report,
}

/// A connection's allowance, for as long as its request or tunnel holds it.
#[derive(Clone, Default)]
pub struct CurrentAllowance(Arc<Mutex<Weak<Allowance>>>);

impl CurrentAllowance {
    pub fn hold(&self, allowance: Allowance) -> Arc<Allowance> {
        let allowance = Arc::new(allowance);
        *lock(&self.0) = Arc::downgrade(&allowance);
        allowance
    }

    /// Resolves when a policy refuses what the connection is doing, or the sandbox may no longer use the proxy.
    pub async fn revoked<K: CallerSource>(
        &self,
        proxy: &Proxy<K>,
        sandbox: u64,
        programs: ProgramTags,
    ) -> Option<Report> {
        let mut changes = proxy.changes.subscribe();
        loop {
            changes.changed().await.ok()?;
            let Some(allowance) = lock(&self.0).upgrade() else { continue };
            let caller = proxy.callers.caller(sandbox, programs).await?;
            let mut report = Report { sandbox: caller.sandbox.clone(), ..allowance.report.clone() };
            if let Err(problem) = allowance.check(&caller, &mut report) {
                report.fail(&problem);
                return Some(Report { status: None, ..report });
            }
        }
    }
}

impl Allowance {
    fn check(&self, caller: &Caller, report: &mut Report) -> Result<(), Problem> {
        let (rules, HostPort { host, port }) = (&*caller.rules, &self.endpoint);
        let decision = rules.inspection(host, *port);
        let inspection = decision.as_ref().map_or(self.inspection, |(inspection, _)| *inspection);
        report.apply_verdict(decision.map(|(_, rule)| rule), rules.is_audited())?;
        match &self.request {
            Some((methods, path)) => {
                for method in methods {
                    report.apply_verdict(
                        rules.request(host, *port, method.as_str(), path),
                        rules.is_audited(),
                    )?;
                }
            }
            None if inspection > self.inspection && !rules.is_audited() => {
                return Err(Problem::forbidden(
                    "the policy now looks more closely at this host than the tunnel lets it",
                ));
            }
            None => {}
        }
        let granted = rules.credentials(host, *port);
        if self.credentials.iter().any(|credential| !granted.contains(credential)) {
            return Err(Problem::forbidden("its credential was withdrawn"));
        }
        self.address.get().map_or(Ok(()), |route| route.check(&self.endpoint, rules, report))
    }
}
