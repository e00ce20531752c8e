//! The daemon's end of the control socket. Each connection is a task.

#[cfg(test)]
mod tests;

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use agent_api::{Event, SandboxId};
use agent_dataplane::Cgroup;
use agent_sys::{FileError, OnFile};
use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::broadcast::error::{RecvError, TryRecvError},
};

use super::Services;
use crate::{
    control::{Connection, ONLY_FROM_OUTSIDE, Reply, Request, socket_path},
    events::Subscription,
    proxy::Variables,
};

/// Binds the control socket, replacing any old one. The caller must hold the daemon's lock.
pub fn bind() -> Result<UnixListener, FileError> {
    let path = socket_path();
    agent_sys::unless_missing(fs::remove_file(&path)).on_file("remove", &path)?;
    let listener = UnixListener::bind(&path).on_file("listen at", &path)?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).on_file("protect", path)?;
    Ok(listener)
}

pub async fn serve(listener: UnixListener, services: Arc<Services>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(handle_connection(stream, Arc::clone(&services)))),
            Err(error) => {
                tracing::warn!("cannot accept a command: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Caller {
    /// Root outside every sandbox.
    Operator,
    /// The OCI hook or the runtime wrapper, run by a monitor that is in a sandbox. It may only ask for admission.
    Helper,
}

/// Refuses any other caller. Root inside a sandbox can reach the socket, and must not be able to free itself.
async fn check_caller(stream: &UnixStream, services: &Arc<Services>) -> Result<Caller> {
    let pid = stream.peer_cred().ok().filter(|peer| peer.uid() == 0).and_then(|peer| peer.pid());
    let check = move |services: &Services| {
        let pid = pid.context(ONLY_FROM_OUTSIDE)?.cast_unsigned();
        let cgroup = agent_dataplane::cgroup_of(pid).ok().context(ONLY_FROM_OUTSIDE)?;
        if !services.reconciler.is_sandboxed(&cgroup) {
            return Ok(Caller::Operator);
        }
        ensure!(services.reconciler.is_monitors_helper(pid, &cgroup), ONLY_FROM_OUTSIDE);
        Ok(Caller::Helper)
    };
    services.blocking(check).await
}

async fn handle_connection(stream: UnixStream, services: Arc<Services>) {
    let caller = check_caller(&stream, &services).await;
    let mut connection = Connection::new(stream);
    let outcome = async { handle_request(caller?, &mut connection, &services).await }.await;
    let final_reply = outcome.unwrap_or_else(|failure| Reply::Failed(format!("{failure:#}")));
    // A status may be megabytes long.
    let line = match final_reply {
        Reply::Status(_) => services.blocking(move |_| Ok(Connection::encode(&final_reply)?)).await,
        _ => Connection::encode(&final_reply).map_err(Into::into),
    };
    // A client that has disconnected needs no reply.
    if let Ok(line) = line {
        let _ = connection.send_line(&line).await;
    }
}

async fn handle_request(
    caller: Caller,
    connection: &mut Connection,
    services: &Arc<Services>,
) -> Result<Reply> {
    let request = connection.receive().await?;
    ensure!(caller == Caller::Operator || matches!(request, Request::Admit(_)), ONLY_FROM_OUTSIDE);
    Ok(match request {
        Request::Status => Reply::Status(Box::new(services.status().await?)),
        Request::Page => Reply::Page(services.page()?),
        Request::PolicyOf(id) => Reply::Policy(services.policy_of(id).await?),
        Request::ProcessesOf(id) => Reply::Processes(services.processes_of(id).await?),
        Request::FilesOfRuns => Reply::FilesOfRuns(services.files_of_runs()),
        Request::Inspect { sandbox, max_age } => Reply::Inspected(services.inspect(sandbox, max_age).await?),
        Request::Variables(request) => {
            Reply::Variables(services.blocking(move |it| it.variables_of(&request)).await?)
        }
        Request::Respond(order) => Reply::Responded(Box::new(services.respond(order).await?)),
        Request::Grants(order, operator) => {
            let (changes, fault) = services.carry_out(order, operator).await?;
            Reply::Granted { changes, fault }
        }
        Request::Reload => services.policies.reload().await.map(|()| Reply::Done)?,
        Request::Admit(admission) => services.admit(*admission).await?.map_or(Reply::Done, Reply::Injection),
        Request::Stop => {
            connection.send(&Reply::Done).await?;
            services.stop.notify_one();
            Reply::Done
        }
        Request::Sync => loop {
            connection.send(&Reply::Synced(services.events.sync().await?)).await?;
            if !matches!(connection.receive().await?, Request::Sync) {
                break Reply::Done;
            }
        },
        Request::Events { follow, activity, after } => {
            let mut subscription = services.events.subscribe().await?;
            send_recent(connection, &subscription, after, |_| true).await?;
            if follow {
                forward(connection, &mut subscription, activity, |_| true).await?;
            }
            Reply::Done
        }
        Request::Run(policy) => {
            let subscription = services.events.subscribe().await?;
            let (cgroup, variables) = services.start_run(*policy).await?;
            stream_run(connection, services, &cgroup, variables, subscription, None).await?
        }
        Request::Resume { cgroup, after } => {
            let subscription = services.events.subscribe().await?;
            let found = services
                .reconciler
                .dataplane
                .cgroups()
                .get(&cgroup)?
                .filter(|_| services.set_abandoned(&cgroup, false));
            stream_run(
                connection,
                services,
                &found.context("that run has ended")?,
                Variables::new(),
                subscription,
                after,
            )
            .await?
        }
        Request::Finish => bail!("no run was started"),
    })
}

/// Sends the recent events that follow `after`, the last one that the client has.
async fn send_recent(
    connection: &mut Connection,
    Subscription { recent, .. }: &Subscription,
    after: Option<(u64, Timestamp)>,
    is_wanted: impl Fn(&Event) -> bool,
) -> Result<()> {
    let known = recent.iter().position(|event| Some((event.seq, event.time)) == after);
    for event in recent.iter().skip(known.map_or(0, |index| index + 1)).filter(|event| is_wanted(event)) {
        connection.send(&Reply::Event(Arc::clone(event))).await?;
    }
    Ok(())
}

/// Streams a run's events until its launcher reports that it is over. If the launcher disconnects, the run stays
/// confined.
async fn stream_run(
    connection: &mut Connection,
    services: &Services,
    cgroup: &Cgroup,
    variables: Variables,
    mut subscription: Subscription,
    after: Option<(u64, Timestamp)>,
) -> Result<Reply> {
    let is_own = |event: &Event| event.sandbox.id == SandboxId::from(cgroup.id);
    let follow = async {
        connection.send(&Reply::Started { cgroup: cgroup.path.clone(), variables }).await?;
        send_recent(connection, &subscription, after, is_own).await?;
        forward(connection, &mut subscription, false, is_own).await?;
        services.finish_run(cgroup).await
    };
    let violations = follow.await.inspect_err(|_| _ = services.set_abandoned(&cgroup.path, true))?;
    for _ in 0..subscription.live.len() {
        match subscription.live.try_recv() {
            Ok(event) if is_own(&event) => connection.send(&Reply::Event(event)).await?,
            Ok(_) | Err(TryRecvError::Lagged(_)) => {}
            Err(_) => break,
        }
    }
    Ok(Reply::Finished { violations })
}

/// Streams events until the client sends anything or disconnects.
async fn forward(
    connection: &mut Connection,
    Subscription { live, activity, missed, .. }: &mut Subscription,
    wants_activity: bool,
    is_wanted: impl Fn(&Event) -> bool,
) -> Result<()> {
    if !wants_activity {
        // Activity is expanded only while someone has a receiver.
        *activity = tokio::sync::broadcast::channel(1).1;
    }
    loop {
        let (received, is_activity) = tokio::select! {
            biased;
            request = connection.receive::<Request>() => return Ok(request.map(drop)?),
            received = live.recv() => (received, false),
            received = activity.recv(), if wants_activity => (received, true),
        };
        match received {
            Ok(event) if is_wanted(&event) => connection.send(&Reply::Event(event)).await?,
            Ok(_) => {}
            Err(RecvError::Lagged(count)) => {
                missed.fetch_add(if is_activity { 0 } else { count }, Ordering::Relaxed);
                connection.send(&Reply::Missed(count)).await?;
            }
            Err(RecvError::Closed) => bail!("the daemon is stopping"),
        }
    }
}
