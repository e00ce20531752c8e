//! `paddock daemon`: takes the host-wide lock, starts the components, and handles signals.

mod components;
mod lock;
mod options;
mod privileges;
mod readiness;
#[cfg(test)]
mod tests;
mod unenforced;

use std::{io, pin::pin, sync::Arc};

use agent_dataplane::{Kernel, Owner, Pins, Requirement};
use agent_kubernetes::Client;
use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use self::components::{Platform, ValidatedConfig};
pub use self::{lock::Lock, options::Options};
use crate::{server::control, sources::expected_policies::Locations};

pub async fn run(options: Options) -> Result<()> {
    // Transparent huge pages would repopulate the memory that the allocator returns. An error means that the kernel
    // does not have them.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    // This needs a capability that is dropped next. An invalid option is reported first.
    let mounted = Pins::mount_on_nested_node();
    privileges::drop_unneeded(options.listens_on_low_port()).context("cannot drop capabilities")?;

    let is_in_cluster = options.kubernetes.kubernetes_node.is_some();
    let locations = Locations::new(&options.policy, &options.state_dir);
    let mut validated = ValidatedConfig::new(options)?;
    Requirement::Root.check()?;
    let _lock = Lock::take()?.context("another daemon is running")?;
    locations.publish();
    validated.join_cluster(Client::in_cluster).await?;
    let mut hangup = signal(SignalKind::hangup())?;

    let platform = match mounted.map_err(Into::into).and_then(|()| open_kernel()) {
        Err(error) if is_in_cluster => unenforced::platform(&error, Pins::hold_a_daemons_policies()),
        platform => platform?,
    };
    let cannot_enforce = platform.dataplane.cannot_enforce().is_some();
    let components = validated.start(platform, io::stdout()).await?;
    let services = &components.services;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::spawn(control::serve(control::bind()?, Arc::clone(services)));
    agent_sys::return_free_memory();
    match (services.reconciler.readiness(), services.page()) {
        (Err(cause), _) => info!("started, but not ready: {cause}"),
        (Ok(()), Ok(page)) => info!(
            "ready: every control passed the self-test; metrics are at http://{}/metrics, and `paddock ui` prints a link to the web UI",
            page.address
        ),
        (Ok(()), Err(_)) => info!("ready: every control passed the self-test"),
    }
    readiness::announce();

    let mut programs_load = pin!(unenforced::until_programs_load());
    loop {
        tokio::select! {
            () = &mut programs_load, if cannot_enforce => break,
            _ = hangup.recv() => drop(services.policies.reload()),
            () = services.stop.notified() => break,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    components.stop().await;
    if !cannot_enforce {
        info!("stopped; enforcement stays on until `paddock unload`");
    }
    Ok(())
}

fn open_kernel() -> Result<Platform> {
    let cgroups = Requirement::cgroups()?;
    let (kernel, self_test) = Kernel::open(Owner::Daemon)?;
    let (delivery, own_cgroup) = (kernel.delivery, agent_dataplane::cgroup_of("self")?);
    let dataplane = Arc::new(kernel);
    Ok(Platform {
        dataplane,
        self_test,
        delivery,
        cgroups,
        own_cgroup,
        shared_directory: agent_sys::TRUST_DIR.into(),
        has_earlier_programs: false,
    })
}
