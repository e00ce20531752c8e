//! Cases that containerd never produces in the scenarios: a `Synchronize` in parts, the requests of newer runtimes,
//! and other plugins' adjustments.

use agent_api::PodRef;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
};

use super::{
    messages::{LinuxPod, Mount, RegisterPluginRequest, Response},
    multiplexer::{MAX_MESSAGE_BYTES, Multiplexer, PLUGIN, REQUEST, RESPONSE},
    *,
};

fn pod(uid: &str) -> Pod {
    let linux = Some(LinuxPod { cgroup: format!("/kubepods/pod{uid}") });
    let labels =
        [("a", "b"), ("io.kubernetes.pod.name", "p")].map(|(key, value)| (key.to_owned(), value.to_owned()));
    Pod { id: "sandbox".to_owned(), uid: uid.to_owned(), labels: labels.into(), linux, ..Pod::default() }
}

async fn call(multiplexer: &mut Multiplexer, method: &str, payload: &impl Message) -> Response {
    let request =
        Request { method: method.to_owned(), payload: payload.encode_to_vec(), ..Request::default() };
    multiplexer.send(PLUGIN, 3, REQUEST, &request).await.unwrap();
    Response::decode(&*multiplexer.receive().await.unwrap().body).unwrap()
}

#[tokio::test]
async fn a_split_synchronize_is_reassembled_and_a_refusal_reaches_the_runtime() {
    const UID: &str = "0b9c1f52-7d1e-4c3a-9e55-2f6a8d4b7c10";
    let directory = tempfile::tempdir().unwrap();
    let (socket, (events, mut receiver)) = (directory.path().join("nri"), mpsc::channel(8));
    let listener = UnixListener::bind(&socket).unwrap();
    tokio::spawn(serve(socket, events));
    let daemon = tokio::spawn(async move {
        let mut received = Vec::new();
        while received.len() < 2 {
            if let Some(WatchEvent::Nri(pods, reply)) = receiver.recv().await {
                reply.send(if received.is_empty() { Ok(None) } else { Err("not now".to_owned()) }).unwrap();
                received.push(pods);
            }
        }
        received
    });
    let mut multiplexer = Multiplexer::new(listener.accept().await.unwrap().0);
    assert_eq!(
        Request::decode(&*multiplexer.receive().await.unwrap().body).unwrap().method,
        "RegisterPlugin"
    );

    let first =
        SynchronizeRequest { pods: vec![pod(UID), pod("static")], containers: Vec::new(), has_more: true };
    assert!(
        SynchronizeResponse::decode(&*call(&mut multiplexer, "Synchronize", &first).await.payload)
            .unwrap()
            .has_more
    );
    let container = Container { name: "main".to_owned(), pod: "sandbox".to_owned(), ..Container::default() };
    let last = SynchronizeRequest { containers: vec![container], ..SynchronizeRequest::default() };
    assert!(call(&mut multiplexer, "Synchronize", &last).await.status.is_none());
    let refusal =
        call(&mut multiplexer, "RunPodSandbox", &StartRequest { pod: Some(pod(UID)), container: None }).await;
    assert_eq!(refusal.status.unwrap().message, "Paddock: not now");

    let received = daemon.await.unwrap();
    let ([listed], [starting]) = (&received[0][..], &received[1][..]) else {
        panic!("a static pod was passed on")
    };
    assert_eq!((listed.update.containers[0].name.as_str(), listed.update.pod.labels.len()), ("main", 1));
    assert_eq!(
        (starting.update.source, starting.starts_in.clone()),
        (PodSource::Start, Some(format!("/kubepods/pod{UID}")))
    );
}

#[test]
fn a_variable_or_mount_that_is_already_there_is_removed_first() {
    let variables = ["KEY", "CA"].map(|name| (name.to_owned(), "new".to_owned())).into();
    let injection = Injection { variables, trust_directory: "/trust".into(), files: Vec::new() };
    let changes = |container: &Container| {
        let adjustment = adjustment::of_admitted(container, Some(&injection));
        let variables = adjustment.env.iter().map(|entry| format!("{}={}", entry.key, entry.value));
        Vec::from_iter(variables.chain(adjustment.mounts.into_iter().map(|mount| mount.destination)))
            .join(" ")
    };
    assert_eq!(changes(&Container::default()), "KEY=new CA=new /trust");
    let mounts = vec![Mount { destination: "/trust".to_owned(), ..Mount::default() }];
    let env = ["KEYS=kept", "CA=old"].map(str::to_owned).into();
    assert_eq!(
        changes(&Container { env, mounts, ..Container::default() }),
        "KEY=new -CA= CA=new -/trust /trust"
    );
}

#[tokio::test]
async fn a_long_response_is_sent_in_chunks_that_fit_the_runtimes_buffer() {
    let (near, mut far) = UnixStream::pair().unwrap();
    let response = Response { status: None, payload: vec![7; 9000] };
    Multiplexer::new(near).send(PLUGIN, 3, RESPONSE, &response).await.unwrap();
    let (mut lengths, mut message) = (Vec::new(), Vec::new());
    while far.read_u32().await.is_ok() {
        let mut chunk = vec![0; far.read_u32().await.unwrap() as usize];
        lengths.push(far.read_exact(&mut chunk).await.unwrap());
        message.extend(chunk);
    }
    assert_eq!(lengths, [4096, 4096, 821]);
    assert_eq!(Response::decode(&message[10..]).unwrap().payload, response.payload);
}

/// Refuses every container, and logs the other calls.
#[derive(Default)]
struct Strict(Vec<String>);

impl Gatekeeper for Strict {
    fn synchronized(&mut self) {
        self.0.push("synchronized".to_owned());
    }

    fn admitted(&mut self) {
        self.0.push("admitted".to_owned());
    }

    fn pod_added(&mut self, _: &str, pod: &PodRef) {
        self.0.push(format!("+{}", pod.uid));
    }

    fn pod_removed(&mut self, id: &str) {
        self.0.push(format!("-{id}"));
    }

    fn check(&mut self, _: &PodRef, cgroup: &str) -> Result<(), String> {
        Err(cgroup.to_owned())
    }
}

#[tokio::test]
async fn the_gate_follows_the_pods_and_checks_each_container_that_the_daemon_did_not_admit() {
    let ((near, far), mut keeper) = (UnixStream::pair().unwrap(), Strict::default());
    let runtime = async {
        let runtime = &mut Multiplexer::new(far);
        let registration = Request::decode(&*runtime.receive().await.unwrap().body).unwrap().payload;
        let RegisterPluginRequest { name, index } = Message::decode(&*registration).unwrap();
        assert!(*index > *Admission::INDEX && format!("{index}-{name}") == GATE_FILE_NAME);
        let configured = call(runtime, "Configure", &()).await.payload;
        assert_eq!(ConfigureResponse::decode(&*configured).unwrap().events, 0b1101);
        let part = SynchronizeRequest { pods: vec![pod("1")], containers: Vec::new(), has_more: true };
        assert!(
            SynchronizeResponse::decode(&*call(runtime, "Synchronize", &part).await.payload)
                .unwrap()
                .has_more
        );
        call(runtime, "Synchronize", &()).await;
        for (method, event) in [("RunPodSandbox", 1), ("RemovePodSandbox", 3)] {
            call(runtime, method, &StartRequest { pod: Some(pod("2")), container: None }).await;
            call(runtime, "StateChange", &StateChange { event, pod: Some(pod("3")) }).await;
        }

        let container = |id: &str| Container { id: id.to_owned(), ..Container::default() };
        let annotations = adjustment::of_admitted(&container("a"), None).annotations;
        for (id, refusal) in [("a", None), ("b", Some("Paddock: /kubepods/pod4"))] {
            let container = Some(Container { annotations: annotations.clone(), ..container(id) });
            let response =
                call(runtime, "CreateContainer", &StartRequest { pod: Some(pod("4")), container }).await;
            assert_eq!(response.status.map(|status| status.message).as_deref(), refusal);
        }
    };
    let (cause, ()) = tokio::join!(serve_gate(near, &mut keeper), runtime);
    assert_eq!(cause, "the runtime closed the connection");
    assert_eq!(keeper.0, ["+1", "synchronized", "+2", "+3", "-sandbox", "-sandbox", "admitted"]);
}

#[tokio::test]
async fn an_oversized_container_is_refused_and_an_oversized_list_skipped_on_a_connection_that_lasts() {
    let ((near, far), mut keeper) = (UnixStream::pair().unwrap(), Strict::default());
    let runtime = async {
        let runtime = &mut Multiplexer::new(far);
        runtime.receive().await.unwrap();
        let container = |bytes| Container { env: vec!["x".repeat(bytes)], ..Container::default() };
        let containers = vec![container(2 * MAX_MESSAGE_BYTES)];
        let list = SynchronizeRequest { pods: vec![pod("1")], containers, has_more: false };
        assert!(call(runtime, "Synchronize", &list).await.status.is_none());
        for (bytes, refusal) in [(MAX_MESSAGE_BYTES, "limit of 4 MiB"), (MAX_MESSAGE_BYTES - 999, "/pod2")] {
            let request = StartRequest { pod: Some(pod("2")), container: Some(container(bytes)) };
            let message = call(runtime, "CreateContainer", &request).await.status.unwrap().message;
            assert!(message.ends_with(refusal), "{message}");
        }
    };
    tokio::join!(serve_gate(near, &mut keeper), runtime);
    assert_eq!(keeper.0, ["synchronized"]);
}

/// The header of a chunk, and that of the message with which it begins.
fn headers(chunk_bytes: usize, message_bytes: usize) -> Vec<u8> {
    let numbers = [PLUGIN, chunk_bytes as u32, message_bytes as u32, 3].map(u32::to_be_bytes);
    [numbers.as_flattened(), &[REQUEST, 0]].concat()
}

#[tokio::test]
async fn an_oversized_message_in_one_chunk_is_truncated_and_the_next_is_whole() {
    let ((near, mut far), length) = (UnixStream::pair().unwrap(), 3 * MAX_MESSAGE_BYTES);
    let sent = [headers(10 + length, length), vec![7; length], headers(12, 2), vec![8; 2]].concat();
    tokio::spawn(async move { far.write_all(&sent).await.unwrap() });
    let mut multiplexer = Multiplexer::new(near);
    for expected in [(true, vec![7; MAX_MESSAGE_BYTES]), (false, vec![8; 2])] {
        let frame = multiplexer.receive().await.unwrap();
        assert!((frame.is_truncated, frame.body) == expected);
    }
}

#[tokio::test]
async fn a_message_that_the_runtime_abandons_ends_the_connection() {
    let (near, mut far) = UnixStream::pair().unwrap();
    far.write_all(&headers(10, 20 << 20)).await.unwrap();
    let mut multiplexer = Multiplexer::new(near);
    multiplexer.stall_timeout = Duration::ZERO;
    let cause = multiplexer.receive().await.err().unwrap().to_string();
    assert_eq!(cause, "the runtime stopped in the middle of a message");
}

#[tokio::test]
async fn a_runtime_that_gives_up_on_its_list_is_reported() {
    let directory = tempfile::tempdir().unwrap();
    let (socket, (events, mut receiver)) = (directory.path().join("nri"), mpsc::channel(8));
    let listener = UnixListener::bind(&socket).unwrap();
    tokio::spawn(serve(socket, events));
    let mut runtime = Multiplexer::new(listener.accept().await.unwrap().0);
    runtime.receive().await.unwrap();
    call(&mut runtime, "Configure", &()).await;
    drop(runtime);
    let Some(WatchEvent::SourceState(NRI, Some(fault))) = receiver.recv().await else { panic!("no fault") };
    assert!(fault.contains("closed the connection before it had listed its containers"), "{fault}");
}
