//! The proxy's questions, on their way to the supervisor.

use std::os::fd::AsFd;

use agent_common::{
    hosts::CallKey,
    packet::{self, Bytes, Packet},
};
use agent_proxy::{Caller, Keeper, Report};
use tokio::{
    net::TcpStream,
    sync::{mpsc, oneshot},
};

pub enum Ask {
    Identify(CallKey, oneshot::Sender<Option<u64>>),
    Caller(u64, oneshot::Sender<Option<Caller>>),
    Report(Box<Report>),
}

pub struct Channel(pub mpsc::Sender<Ask>);

impl Channel {
    /// With the supervisor gone, nobody is known, and so all are refused.
    async fn ask<T>(&self, ask: impl FnOnce(oneshot::Sender<Option<T>>) -> Ask) -> Option<T> {
        let (answer, answered) = oneshot::channel();
        self.0.send(ask(answer)).await.ok()?;
        answered.await.ok()?
    }
}

impl Keeper for Channel {
    async fn identify(&self, connection: &TcpStream) -> Option<u64> {
        let call = call(&agent_sys::saved_syn(connection.as_fd()).ok()?)?;
        self.ask(|answer| Ask::Identify(call, answer)).await
    }

    async fn caller(&self, sandbox: u64) -> Option<Caller> {
        self.ask(|answer| Ask::Caller(sandbox, answer)).await
    }

    async fn report(&self, report: Report) {
        // It fails only while this process is ending.
        let _ = self.0.send(Ask::Report(Box::new(report))).await;
    }
}

/// The key under which the programs noted this SYN as it left its sandbox.
fn call(syn: &[u8]) -> Option<CallKey> {
    let from = packet::parse(&syn).filter(|packet| !packet.disguised)?.from;
    let [_ports, sequence] = syn.words(Packet::transport(&syn))?;
    Some(CallKey { from, sequence: u32::from_be(sequence) })
}
