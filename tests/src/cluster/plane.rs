//! A real control plane on the host's loopback. Under emulation it alone would keep a core busy.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::{Child, Command},
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;
use tempfile::TempDir;

use super::API_SERVICE;
use crate::{Run, site, wait_for};

const AUDIT: &str = r#"{ "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["ResponseStarted", "ResponseComplete"],
    "rules": [{ "level": "Metadata", "users": ["system:serviceaccount:paddock:paddock"] }] }"#;

pub struct Plane {
    folder: TempDir,
    programs: PathBuf,
    port: u16,
    etcd: String,
    running: BTreeMap<&'static str, Child>,
}

pub fn kubeconfig(server: &str, folder: &str) -> String {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "test", "cluster": { "server": server, "certificate-authority": format!("{folder}/ca.pem") } }],
        "users": [{ "name": "test", "user": { "client-certificate": format!("{folder}/admin.pem"), "client-key": format!("{folder}/admin.key") } }],
        "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
        "current-context": "test",
    })
    .to_string()
}

/// One certificate serves the API server and all its clients but Paddock.
fn certificates() -> Result<[(&'static str, String); 3], rcgen::Error> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let (mut admin, key) =
        (CertificateParams::new(["127.0.0.1", API_SERVICE].map(str::to_owned))?, KeyPair::generate()?);
    admin.distinguished_name.push(DnType::CommonName, "admin");
    admin.distinguished_name.push(DnType::OrganizationName, "system:masters");
    Ok([
        ("ca.pem", authority.pem()),
        ("admin.pem", admin.signed_by(&key, &authority)?.pem()),
        ("admin.key", key.serialize_pem()),
    ])
}

impl Plane {
    pub fn start(port: u16) -> Self {
        let free = [(); 2].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a free port"));
        let [etcd, peers] = free.map(|held| format!("http://{}", held.local_addr().expect("an address")));
        let programs = env::var_os("PADDOCK_KUBERNETES").expect("run it with `cargo xtask test`").into();
        let mut plane = Self {
            folder: tempfile::tempdir().expect("a folder"),
            programs,
            port,
            etcd,
            running: BTreeMap::new(),
        };
        let settings = kubeconfig(&format!("https://127.0.0.1:{port}"), ".");
        for (name, text) in certificates()
            .expect("certificates")
            .into_iter()
            .chain([("kubeconfig", settings), ("audit.json", AUDIT.to_owned())])
        {
            fs::write(plane.folder.path().join(name), text).expect("a file");
        }
        let etcd = &plane.etcd;
        let flags = format!(
            "--data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peers} \
             --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
        );
        plane.spawn("etcd", &flags);
        plane.start_api_server();
        let alone = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0";
        plane.spawn("kube-scheduler", alone);
        plane.spawn(
            "kube-controller-manager",
            &format!("{alone} --root-ca-file=ca.pem --node-monitor-grace-period=30m"),
        );
        plane
    }

    /// It claims an address that is public, and one of the guest's mock sites.
    pub fn start_api_server(&mut self) {
        let flags = format!(
            "--bind-address=127.0.0.1 --secure-port={} --advertise-address={} --etcd-servers={} \
             --service-cluster-ip-range=10.0.2.96/28 --authorization-mode=RBAC --client-ca-file=ca.pem \
             --tls-cert-file=admin.pem --tls-private-key-file=admin.key --service-account-issuer=https://cluster.test \
             --service-account-key-file=admin.pem --service-account-signing-key-file=admin.key \
             --kubelet-client-certificate=admin.pem --kubelet-client-key=admin.key --kubelet-preferred-address-types=Hostname \
             --audit-policy-file=audit.json --audit-log-path=audit.log",
            self.port,
            site(200),
            self.etcd
        );
        self.spawn("kube-apiserver", &flags);
        wait_for("the API server", || {
            (self.run("sleep 1; kubectl get --raw /readyz").code == Some(0)).then_some(())
        });
    }

    pub fn kill_api_server(&mut self) {
        self.running.remove("kube-apiserver").into_iter().for_each(end);
    }

    fn spawn(&mut self, program: &'static str, flags: &str) {
        let log = File::create(self.folder.path().join(format!("{program}.log"))).expect("a log");
        let mut command = Command::new(self.programs.join(program));
        command
            .args(flags.split(' '))
            .current_dir(&self.folder)
            .stdout(log.try_clone().expect("a copy"))
            .stderr(log);
        self.running.insert(program, command.spawn().expect("it starts"));
    }

    pub fn file(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).expect("a file")
    }

    /// In the repository's root, with kubectl and Helm on this cluster and none of the user's settings.
    pub fn run(&self, script: &str) -> Run {
        let mut command = Command::new("sh");
        command
            .args(["-ec", script])
            .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))
            .env_clear();
        command.env("PATH", format!("{}:/usr/bin:/bin", self.programs.display()));
        command.env("HOME", self.folder.path()).env("KUBECONFIG", self.folder.path().join("kubeconfig"));
        Run::of(command)
    }
}

fn end(mut child: Child) {
    let _ = child.kill();
    let _ = child.wait();
}

impl Drop for Plane {
    fn drop(&mut self) {
        std::mem::take(&mut self.running).into_values().for_each(end);
    }
}
