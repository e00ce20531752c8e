//! Builds the release artifacts: the archive, the Debian package, the image and the chart.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::cmd;

use crate::{
    arch::Arch,
    artifacts,
    host::{Host, progress},
    image, kubernetes, notices,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The binary to pack.
#[derive(Clone, Copy)]
struct Build<'a> {
    arch: Arch,
    binary: &'a Path,
    /// A build that runs on this machine, to generate the man pages and the completions.
    native: &'a Path,
}

/// Builds for one architecture, or else for all.
pub fn run(host: &Host, only: Option<Arch>) -> Result<()> {
    let chosen = Arch::ALL.into_iter().filter(|&arch| only.is_none_or(|only| only == arch));
    let binaries: Result<Vec<_>> =
        chosen.map(|arch| Ok((arch, artifacts::for_release(host, arch)?))).collect();
    assemble(host, &binaries?, &host.target.join("dist"))
}

/// Replaces `directory` with the artifacts of these binaries.
fn assemble(host: &Host, binaries: &[(Arch, PathBuf)], directory: &Path) -> Result<()> {
    let sh = &host.sh;
    let native = match binaries.iter().find(|(arch, _)| *arch == Arch::HOST) {
        Some((_, binary)) => binary.clone(),
        None => artifacts::programs(host, &[])?["paddock"].clone(),
    };
    sh.remove_path(directory)?;
    sh.create_dir(directory)?;
    for (arch, binary) in binaries {
        let build = Build { arch: *arch, binary, native: &native };
        archive(host, build, directory)?;
        package(host, build, VERSION, directory)?;
    }
    image::of_paddock(host, binaries, &directory.join(format!("paddock-{VERSION}-image.tar")))?;
    let helm = kubernetes::helm(host)?;
    cmd!(sh, "{helm} package deploy/chart --destination {directory}").quiet().output()?;

    let files = sh.read_dir(directory)?;
    let (names, _inside) = (files.iter().filter_map(|file| file.file_name()), sh.push_dir(directory));
    sh.write_file("SHA256SUMS", cmd!(sh, "sha256sum").args(names).quiet().output()?.stdout)?;
    files.iter().for_each(|file| progress(file.display()));
    Ok(())
}

/// Fills `tree` with what belongs in `prefix`.
fn lay_out(host: &Host, build: Build<'_>, prefix: &str, tree: &Path) -> Result<()> {
    let Build { arch, binary, native } = build;
    let (sh, subdirectory) = (&host.sh, |directory: &str| host.sh.create_dir(tree.join(directory)));
    sh.copy_file(binary, subdirectory("bin")?.join("paddock"))?;
    let unit = sh.read_file("deploy/paddock.service")?.replace("/usr/local", prefix);
    sh.write_file(tree.join("lib/systemd/system/paddock.service"), unit)?;
    for (source, path, mode) in [
        ("systemd/paddock-gate.service", "lib/systemd/system/paddock-gate.service", "644"),
        ("systemd/paddock-generator", "lib/systemd/system-generators/paddock-generator", "755"),
        ("systemd/containerd.conf", "lib/systemd/system/containerd.service.d/paddock.conf", "644"),
        ("systemd/gate", "lib/paddock/gate", "755"),
        ("engines/runtime", "lib/paddock/runtime", "755"),
        ("engines/hook.json", "lib/paddock/hook.json", "644"),
    ] {
        let (text, file) = (sh.read_file(format!("deploy/{source}"))?, tree.join(path));
        sh.write_file(&file, text.replace("/usr/local/", &format!("{prefix}/")))?;
        cmd!(sh, "chmod {mode} {file}").quiet().run()?;
    }
    let zsh = if prefix == "/usr" {
        "share/zsh/vendor-completions/_paddock"
    } else {
        "share/zsh/site-functions/_paddock"
    };
    for (shell, path) in [
        ("bash", "share/bash-completion/completions/paddock"),
        ("fish", "share/fish/vendor_completions.d/paddock.fish"),
        ("zsh", zsh),
    ] {
        sh.write_file(tree.join(path), cmd!(sh, "{native} completions {shell}").quiet().output()?.stdout)?;
    }
    let pages = subdirectory("share/man/man1")?;
    cmd!(sh, "{native} manual {pages}").quiet().run()?;
    cmd!(sh, "gzip -9nr {pages}").quiet().run()?;
    let documents = subdirectory("share/doc/paddock")?;
    cmd!(
        sh,
        "cp -r --parents README.md CHANGELOG.md docs examples dashboards/runbooks.md deploy/paddock.service {documents}"
    )
    .quiet()
    .run()?;
    notices::write(host, arch, &documents)
}

/// Builds the tar archive, for installation under `/usr/local`.
fn archive(host: &Host, build: Build<'_>, directory: &Path) -> Result<PathBuf> {
    let (tree, name) =
        (host.sh.create_temp_dir()?, format!("paddock-{VERSION}-{}-linux", build.arch.machine()));
    lay_out(host, build, "/usr/local", &tree.path().join(&name))?;
    let archive = directory.join(format!("{name}.tar.gz"));
    image::tar(host, tree.path(), &archive).map(|()| archive)
}

fn package(host: &Host, build: Build<'_>, version: &str, directory: &Path) -> Result<PathBuf> {
    let (sh, tree) = (&host.sh, host.sh.create_temp_dir()?);
    let (tree, control) = (tree.path(), tree.path().join("DEBIAN"));
    lay_out(host, build, "/usr", &tree.join("usr"))?;
    sh.write_file(tree.join("etc/paddock/policies/example.yaml"), sh.read_file("examples/starter.yaml")?)?;
    let size = cmd!(sh, "du -sk --apparent-size {tree}").quiet().read()?;
    cmd!(sh, "cp -r deploy/debian {control}").quiet().run()?;
    let fields = sh.read_file(control.join("control"))?.replace("@VERSION@", version);
    let fields = fields.replace("@ARCHITECTURE@", build.arch.name());
    sh.write_file(
        control.join("control"),
        fields.replace("@SIZE@", size.split('\t').next().unwrap_or_default()),
    )?;
    cmd!(sh, "chmod -R u+rwX,go=rX {tree}").quiet().run()?;
    let package = directory.join(format!("paddock_{version}_{}.deb", build.arch.name()));
    let build = cmd!(sh, "dpkg-deb --root-owner-group -Zgzip --build {tree} {package}");
    build.env("SOURCE_DATE_EPOCH", "0").quiet().output()?;
    Ok(package)
}

/// Adds the archive and the package, and the package of a later version.
pub fn for_guest(host: &Host, binaries: &artifacts::Artifacts) -> Result<artifacts::Artifacts> {
    let (binary, directory) = (&binaries["paddock"], host.sh.create_dir(host.target.join("packages"))?);
    let build = Build { arch: Arch::HOST, binary, native: binary };
    let mut all = binaries.clone();
    // The guest has only what it installs.
    all.remove("paddock");
    all.insert("paddock.tar.gz".to_owned(), archive(host, build, &directory)?);
    all.insert("paddock.deb".to_owned(), package(host, build, VERSION, &directory)?);
    all.insert("later.deb".to_owned(), package(host, build, &format!("{VERSION}+later"), &directory)?);
    Ok(all)
}
