//! `paddock daemon`: claims the host, starts the parts, and answers signals.

mod lock;
mod options;
mod parts;
mod privileges;
mod readiness;
#[cfg(test)]
mod tests;

use std::{io, sync::Arc};

use agent_dataplane::{Kernel, Owner, Requirement};
use agent_kubernetes::Client;
use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use self::parts::{Checked, Platform};
pub use self::{lock::Lock, options::Options};
use crate::server::control;

pub async fn run(options: Options) -> Result<()> {
    // Huge pages would fill in again what the heap gives back. A kernel without them has nothing to turn off.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    privileges::reduce(options.listens_on_low_port()).context("cannot give up capabilities")?;

    let mut checked = Checked::new(options)?;
    Requirement::Root.check()?;
    let cgroups = Requirement::cgroups()?;
    Requirement::HostNamespaces.check()?;
    let _lock = Lock::take()?.context("another daemon is running")?;
    checked.join_cluster(Client::in_cluster).await?;
    let mut hangup = signal(SignalKind::hangup())?;

    let (kernel, self_test) = Kernel::open(Owner::Daemon)?;
    let (delivery, own_cgroup) = (kernel.delivery, agent_dataplane::cgroup_of("self")?);
    let platform = Platform { dataplane: Arc::new(kernel), self_test, delivery, cgroups, own_cgroup };
    let parts = checked.start(platform, io::stdout()).await?;
    let services = &parts.services;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::spawn(control::serve(control::bind()?, Arc::clone(services)));
    agent_sys::return_free_memory();
    match (services.reconciler.readiness(), services.page()) {
        (Err(cause), _) => info!("started, but not ready: {cause}"),
        (Ok(()), Ok(page)) => info!(
            "ready: every control is proven; metrics are at http://{}/metrics, and `paddock ui` prints a link to the live page",
            page.address
        ),
        (Ok(()), Err(_)) => info!("ready: every control is proven"),
    }
    readiness::announce();

    loop {
        tokio::select! {
            _ = hangup.recv() => drop(services.policies.reload()),
            () = services.stop.notified() => break,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    parts.stop().await;
    info!("stopped; enforcement stays on until `paddock unload`");
    Ok(())
}
