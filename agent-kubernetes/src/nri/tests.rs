//! What containerd never does in the scenarios: an inventory in parts, and the calls of newer runtimes.

use tokio::net::UnixListener;

use super::{messages::LinuxPod, *};

fn pod(uid: &str) -> Pod {
    let linux = Some(LinuxPod { cgroup: format!("/kubepods/pod{uid}") });
    let labels =
        [("a", "b"), ("io.kubernetes.pod.name", "p")].map(|(key, value)| (key.to_owned(), value.to_owned()));
    Pod { id: "sandbox".to_owned(), uid: uid.to_owned(), labels: labels.into(), linux, ..Pod::default() }
}

async fn call(wire: &mut Wire, method: &str, payload: &impl Message) -> Response {
    let request =
        Request { method: method.to_owned(), payload: payload.encode_to_vec(), ..Request::default() };
    wire.send(PLUGIN, 3, REQUEST, &request).await.unwrap();
    Response::decode(&*wire.receive().await.unwrap().body).unwrap()
}

#[tokio::test]
async fn an_inventory_in_parts_is_taken_whole_and_a_refusal_reaches_the_runtime() {
    const UID: &str = "0b9c1f52-7d1e-4c3a-9e55-2f6a8d4b7c10";
    let folder = tempfile::tempdir().unwrap();
    let (socket, (events, mut receiver)) = (folder.path().join("nri"), mpsc::channel(8));
    let listener = UnixListener::bind(&socket).unwrap();
    tokio::spawn(serve(socket, events));
    let daemon = tokio::spawn(async move {
        let mut heard = Vec::new();
        while heard.len() < 2 {
            if let Some(WatchEvent::Nri(pods, answer)) = receiver.recv().await {
                answer.send(if heard.is_empty() { Ok(()) } else { Err("not now".to_owned()) }).unwrap();
                heard.push(pods);
            }
        }
        heard
    });
    let mut wire = Wire::new(listener.accept().await.unwrap().0);
    assert_eq!(Request::decode(&*wire.receive().await.unwrap().body).unwrap().method, "RegisterPlugin");

    let first = Inventory { pods: vec![pod(UID), pod("static")], containers: Vec::new(), has_more: true };
    assert!(InventoryTaken::decode(&*call(&mut wire, "Synchronize", &first).await.payload).unwrap().has_more);
    let container = Container { name: "main".to_owned(), pod: "sandbox".to_owned(), ..Container::default() };
    let last = Inventory { containers: vec![container], ..Inventory::default() };
    assert!(call(&mut wire, "Synchronize", &last).await.status.is_none());
    let refusal = call(&mut wire, "RunPodSandbox", &Beginning { pod: Some(pod(UID)), container: None }).await;
    assert_eq!(refusal.status.unwrap().message, "Paddock: not now");

    let heard = daemon.await.unwrap();
    let ([listed], [starting]) = (&heard[0][..], &heard[1][..]) else { panic!("a static pod was passed on") };
    assert_eq!((listed.update.containers[0].name.as_str(), listed.update.pod.labels.len()), ("main", 1));
    assert_eq!(
        (starting.update.source, starting.starts_in.clone()),
        (PodSource::Start, Some(format!("/kubepods/pod{UID}")))
    );
}
