//! Talks to the API server and to the node's runtime. Each source is a task that sends its news to the daemon.

mod api;
mod notices;
mod nri;
mod objects;
mod taint;
#[cfg(test)]
mod tests;
mod watch;

use std::{net::IpAddr, path::PathBuf, sync::Arc};

use ipnet::IpNet;
use tokio::sync::{mpsc, oneshot};

pub use self::{
    api::Api,
    notices::Notices,
    objects::{Condition, LastGood, PolicyObject, PolicyState},
    taint::remove_taint,
    watch::Change,
};
use self::{
    api::Resource,
    objects::{EndpointSlice, PodObject},
};
use crate::discovery::PodNews;

const QUEUED_NEWS: usize = 256;
pub const NRI: &str = "nri";

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Run as the pod of a DaemonSet on this node: match its pods, and take SandboxPolicy resources
    #[arg(long, value_name = "NAME")]
    pub kubernetes_node: Option<String>,
    /// The runtime's NRI socket, through which a pod is confined before it starts
    #[arg(long, value_name = "PATH", requires = "kubernetes_node")]
    pub nri_socket: Option<PathBuf>,
    /// The key of a taint to take off the node once it is enforcing
    #[arg(long, value_name = "KEY", requires = "kubernetes_node")]
    pub startup_taint: Option<String>,
    /// A range of pods, services or nodes that must count as private though it is public; repeatable
    #[arg(long, value_name = "CIDR", value_parser = agent_policy::parse_prefix, requires = "kubernetes_node")]
    pub cluster_network: Vec<IpNet>,
}

pub enum News {
    Pods(Change<PodNews>),
    Policies(Change<PolicyObject>),
    ApiServers(Change<Vec<IpAddr>>),
    /// The runtime goes on once it has the answer.
    Runtime(Vec<Arrival>, oneshot::Sender<Result<(), String>>),
    /// With what is wrong, if anything.
    State(&'static str, Option<String>),
}

pub struct Arrival {
    pub news: PodNews,
    /// The pod's cgroup, if one of its containers is about to start there.
    pub starts_in: Option<String>,
}

pub struct Sources(mpsc::Sender<News>);

impl Sources {
    pub const WATCHED: [&str; 3] = [Resource::PODS.name, Resource::POLICIES.name, Resource::API_SERVERS.name];

    pub fn watch(api: &Arc<Api>, node: &str) -> (Self, mpsc::Receiver<News>) {
        let (news, next_news) = mpsc::channel(QUEUED_NEWS);
        let follower = |resource, selector| watch::Follower {
            api: Arc::clone(api),
            resource,
            selector,
            news: news.clone(),
        };
        let pods = follower(Resource::PODS, format!("spec.nodeName={node}"));
        tokio::spawn(pods.follow(|change: Change<PodObject>| News::Pods(change.map(PodObject::news))));
        tokio::spawn(follower(Resource::POLICIES, String::new()).follow(News::Policies));
        let servers = follower(Resource::API_SERVERS, "metadata.name=kubernetes".to_owned());
        tokio::spawn(
            servers.follow(|change: Change<EndpointSlice>| {
                News::ApiServers(change.map(EndpointSlice::addresses))
            }),
        );
        (Self(news), next_news)
    }

    /// Call it only once the daemon can answer, as the runtime waits for each answer.
    pub fn plug_in(&self, socket: PathBuf) {
        tokio::spawn(nri::serve(socket, self.0.clone()));
    }
}
