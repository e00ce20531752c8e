//! Installs the Kubernetes programs, renders the chart's manifests, and collects what a guest needs to be a node.

use std::{os::unix::fs::symlink, path::PathBuf};

use anyhow::{Result, ensure};
use xshell::cmd;

use crate::{
    arch::Arch,
    artifacts::Artifacts,
    guest::Guest,
    host::{Host, progress},
    image, tools,
};

/// Debian has no API server, kubelet or Helm.
const PACKAGES: [&str; 5] = ["kubernetes-server=1.34", "kubernetes-client=1.34", HELM, "etcd", "cni-plugins"];
const HELM: &str = "kubernetes-helm=4";
const CHART: &str = "deploy/chart";
const MANIFESTS: &str = "deploy/kubernetes.yaml";
const PREAMBLE: &str = "\
# Made from deploy/chart by `cargo xtask generate`.
apiVersion: v1
kind: Namespace
metadata:
  name: paddock
  labels: { pod-security.kubernetes.io/enforce: privileged }
";

/// Installs the programs, and returns their directory.
pub fn programs(host: &Host) -> Result<PathBuf> {
    tools::from_conda_forge(host, "kubernetes", &PACKAGES)
}

pub fn helm(host: &Host) -> Result<PathBuf> {
    // On its own, because conda-forge does not build all the others for arm64.
    Ok(tools::from_conda_forge(host, "helm", &[HELM])?.join("bin/helm"))
}

fn manifests(host: &Host) -> Result<String> {
    let helm = helm(host)?;
    let output = cmd!(host.sh, "{helm} template paddock {CHART} --namespace paddock").quiet().output()?;
    let text = String::from_utf8(output.stdout)?;
    let lines = text.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("# Source:"));
    Ok(lines.fold(PREAMBLE.to_owned(), |all, line| all + line + "\n"))
}

pub fn generate(host: &Host) -> Result<()> {
    Ok(host.sh.write_file(MANIFESTS, manifests(host)?)?)
}

pub fn lint(host: &Host) -> Result<()> {
    progress("the chart");
    let helm = helm(host)?;
    cmd!(host.sh, "{helm} lint --strict --quiet {CHART}").run()?;
    ensure!(
        host.sh.read_file(MANIFESTS)? == manifests(host)?,
        "{MANIFESTS} is stale; run `cargo xtask generate`"
    );
    Ok(())
}

/// Adds the kubelet, the network plugins and two images.
pub fn for_node(host: &Host, guest: &Guest, binaries: &Artifacts) -> Result<Artifacts> {
    let (sh, programs, mut all) = (&host.sh, programs(host)?, binaries.clone());
    all.insert("kubelet".to_owned(), programs.join("bin/kubelet"));
    for plugin in ["bridge", "host-local", "loopback"] {
        all.insert(format!("cni-{plugin}"), programs.join("lib/cni").join(plugin));
    }
    let root = sh.create_temp_dir()?;
    for directory in ["run", "var", "outside", "tmp"] {
        sh.create_dir(root.path().join(directory))?;
    }
    let bin = sh.create_dir(root.path().join("usr/bin"))?;
    sh.copy_file(&guest.busybox, bin.join("busybox"))?;
    sh.copy_file(&binaries["act"], root.path().join("pause"))?;
    sh.copy_file(&binaries["act"], bin.join("act"))?;
    symlink("/run", root.path().join("var/run"))?;
    for tool in ["cat", "httpd", "seq", "setsid", "sh", "sleep", "touch", "wget"] {
        symlink("busybox", bin.join(tool))?;
    }
    // An ordinary TLS client, with its libraries.
    host.install(&["curl"])?;
    let (libraries, tree) = (cmd!(sh, "ldd /usr/bin/curl").read()?, root.path());
    let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
    cmd!(sh, "cp --parents /usr/bin/curl {libraries...} {tree}").quiet().run()?;
    let [paddock, tools] = ["paddock.tar", "tools.tar"]
        .map(|name| all.entry(name.to_owned()).or_insert(programs.join(name)).clone());
    image::of_paddock(host, &[(Arch::HOST, binaries["paddock"].clone())], &paddock)?;
    image::pack(host, root.path(), "registry.example.org/tools:1", &["/pause", "pause"], &tools)?;
    Ok(all)
}
