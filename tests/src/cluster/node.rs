//! Sets the guest up as a Kubernetes node: containerd, the kubelet, a bridge for pods, and a peer with the cluster's
//! DNS server.

use std::{fs, path::Path};

use serde_json::{Value, json};

use super::{API_SERVICE, TOOLS, control_plane::kubeconfig};
use crate::{Background, GUEST_IP, HOST, HowTo, Internet, NODE, RESOLVER, wait_for};

const CONFIG_DIR: &str = "/etc/kubernetes";
const PODS: &str = "10.244.0.0/24";
/// Go's spinning threads and its garbage collector are expensive under emulation.
const GO_TUNING: &str = "export GOMAXPROCS=1 GOGC=300;";

pub struct Node {
    _internet: Internet,
    containerd: Option<Background>,
    _kubelet: Background,
}

fn write(path: &str, text: impl ToString) {
    fs::create_dir_all(Path::new(path).parent().expect("a directory"))
        .and_then(|()| fs::write(path, text.to_string()))
        .expect("a file");
}

impl Node {
    /// Starts the node, or restarts it after a reboot. In a guest with systemd it uses the systemd cgroup driver, no
    /// start-up taint, and no NRI until it has rebooted.
    pub fn start(request: &Value) -> Self {
        let (internet, has_systemd) = (Internet::start(), Path::new("/run/systemd/system").exists());
        HOST.sh(&format!(
            "mount --make-rshared /; sysctl -q net.ipv4.ip_forward=1; ip -netns peer route add {PODS} via {NODE}
            nft 'table ip node {{ chain out {{ type nat hook postrouting priority 100; oif eth0 masquerade; }}; }}'
            mkdir -p /opt/cni/bin; cd /usr/local/bin; for plugin in cni-*; do ln -sf $PWD/$plugin /opt/cni/bin/${{plugin#cni-}}; done"
        ));
        // The runtime uses the first file in name order, and Podman has installed one there too.
        let ipam = json!({ "type": "host-local", "subnet": PODS, "dataDir": "/run/cni-addresses" });
        let bridge = json!({ "type": "bridge", "isDefaultGateway": true, "ipam": ipam });
        write(
            "/etc/cni/net.d/00-pods.conflist",
            json!({ "cniVersion": "0.4.0", "name": "pods", "plugins": [bridge] }),
        );
        let containerd = start_containerd(has_systemd);

        for (name, text) in request["files"].as_object().expect("the certificates") {
            write(&format!("{CONFIG_DIR}/{name}"), text.as_str().expect("text"));
        }
        write(&format!("{CONFIG_DIR}/kubeconfig"), kubeconfig(&format!("https://{API_SERVICE}"), CONFIG_DIR));
        let taints = (!has_systemd)
            .then(|| json!([{ "key": "paddock.internal/not-enforcing", "effect": "NoSchedule" }]));
        let settings = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "port": request["port"],
            "authentication": { "webhook": { "enabled": false }, "x509": { "clientCAFile": format!("{CONFIG_DIR}/ca.pem") } },
            "authorization": { "mode": "AlwaysAllow" },
            "cgroupDriver": if has_systemd { "systemd" } else { "cgroupfs" },
            "clusterDNS": [RESOLVER],
            "clusterDomain": "cluster.local",
            "registerWithTaints": taints,
            "evictionHard": { "memory.available": "1Mi" },
            "imageGCHighThresholdPercent": 100,
            // Under emulation, several containers that start at once can take longer than the default of two minutes.
            "runtimeRequestTimeout": "6m",
            "localStorageCapacityIsolation": false,
            "makeIPTablesUtilChains": false,
            "featureGates": { "KubeletCrashLoopBackOffMax": true },
            "crashLoopBackOff": { "maxContainerRestartPeriod": "10s" },
        });
        write(&format!("{CONFIG_DIR}/kubelet.json"), settings);
        // The API server reaches it by this name, on the host's loopback.
        let kubelet = HOST.spawn(&format!(
            "{GO_TUNING} exec kubelet --config {CONFIG_DIR}/kubelet.json --kubeconfig {CONFIG_DIR}/kubeconfig --hostname-override localhost \
                --node-ip {GUEST_IP} --housekeeping-interval 5m 2>/run/kubelet.log"
        ));
        Self { _internet: internet, containerd: Some(containerd), _kubelet: kubelet }
    }

    pub fn restart_runtime(&mut self) {
        self.containerd = None;
        self.containerd = Some(spawn_containerd());
    }
}

fn spawn_containerd() -> Background {
    HOST.spawn(&format!("{GO_TUNING} exec containerd 2>>/run/containerd.log"))
}

/// Starts containerd, configured with the manual's runtime that waits for the OCI hook.
fn start_containerd(has_systemd: bool) -> Background {
    let how_to = HowTo::fail_closed("Kubernetes");
    let hooked_runtime =
        how_to.block("toml").replace("SystemdCgroup = true", &format!("SystemdCgroup = {has_systemd}"));
    let lacks_nri = has_systemd && !Path::new("/root/imported").exists();
    // The default timeout of two seconds is too short under emulation.
    write(
        "/etc/containerd/config.toml",
        format!(
            r#"version = 2
            [plugins."io.containerd.nri.v1.nri"]
            disable = {lacks_nri}
            plugin_registration_timeout = "2m"
            plugin_request_timeout = "15s"
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{TOOLS}"
            cni = {{ bin_dir = "/opt/cni/bin" }}
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            options = {{ SystemdCgroup = {has_systemd} }}
            {hooked_runtime}"#
        ),
    );
    HOST.sh(&how_to.block("sh"));
    let containerd = spawn_containerd();
    wait_for("containerd", || Path::new("/run/containerd/containerd.sock").exists().then_some(()));
    HOST.sh("test -e /root/imported && exit
        for image in paddock tools; do ctr -n k8s.io images import /usr/local/bin/$image.tar; done; touch /root/imported");
    containerd
}
