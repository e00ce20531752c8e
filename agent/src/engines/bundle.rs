//! A container's OCI bundle, which is the directory that its engine hands to the runtime.

use std::{
    fs,
    path::{Path, PathBuf},
};

use agent_api::{BindMount, ContainerRef, Injection, json_line};
use agent_sys::{AtomicFile, OnFile, unless_missing};
use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::records;
use crate::workloads::is_container_id;

/// An engine builds an exec's process from its own record, so each exec needs the injection again. This file keeps it,
/// so that an exec needs no daemon.
const INJECTION_FILE: &str = "paddock-injection.json";
const DOCKER_DATA_ROOT: &str = "/var/lib/docker";

/// A bundle's `config.json`. It is untyped, so that it keeps every field when it is written back.
#[derive(Default)]
pub struct Spec(pub Value);

impl Spec {
    /// The cgroup that the runtime will create. `None` if that depends on the runtime.
    pub fn cgroup(&self) -> Option<String> {
        let path = self.0["linux"]["cgroupsPath"].as_str()?;
        let [slice, prefix, name] = Vec::from_iter(path.split(':'))[..] else {
            return path.starts_with('/').then(|| path.to_owned());
        };
        let slices = if slice == "-.slice" { String::new() } else { crate::workloads::slice_path(slice) };
        slice.ends_with(".slice").then(|| format!("{slices}/{prefix}-{name}.scope"))
    }

    pub fn inject(&mut self, injection: &Injection) -> Result<()> {
        let spec = self.0.as_object_mut().context("its OCI spec is not an object")?;
        set_variables(spec.get_mut("process").context("its OCI spec has no process")?, injection)?;
        let mut mounts = spec.get("mounts").and_then(Value::as_array).cloned().unwrap_or_default();
        let taken =
            Vec::from_iter(mounts.iter().filter_map(|mount| mount["destination"].as_str().map(Path::new)));
        // They come last, so that a mount on /run does not cover them.
        for BindMount { source, destination } in injection.mounts_for(&taken) {
            mounts.retain(|mount| mount["destination"] != json!(destination));
            mounts.push(json!({ "destination": destination, "type": "bind", "source": source, "options": BindMount::OPTIONS }));
        }
        spec.insert("mounts".to_owned(), mounts.into());
        Ok(())
    }
}

fn set_variables(process: &mut Value, injection: &Injection) -> Result<()> {
    let environment =
        process.as_object_mut().context("its process is not an object")?.entry("env").or_insert(Value::Null);
    let mut variables = Option::<Vec<String>>::deserialize(&*environment)?.unwrap_or_default();
    injection.apply(&mut variables);
    *environment = variables.into();
    Ok(())
}

fn read_json(file: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(file).on_file("read", file)?).on_file("understand", file)?)
}

/// Writes in place, which keeps the file's owner and mode. Nothing reads it before the runtime does.
fn write_json(file: &Path, content: &Value) -> Result<()> {
    Ok(fs::write(file, content.to_string()).on_file("write", file)?)
}

pub struct Bundle {
    pub directory: PathBuf,
    pub id: String,
}

impl Bundle {
    /// The bundle that holds an exec's PID file, as both containerd's and Podman's do.
    pub fn around(pid_file: &Path, id: &str) -> Option<Self> {
        let is_bundle = |path: &&Path| path.ends_with(id) || path.ends_with(Path::new(id).join("userdata"));
        let directory = pid_file.ancestors().find(is_bundle).filter(|_| is_container_id(id))?;
        Some(Self { directory: directory.to_owned(), id: id.to_owned() })
    }

    /// Podman's bundles are at `STORAGE/DRIVER-containers/ID/userdata`.
    fn podman_storage(&self) -> Option<&Path> {
        let is_podmans =
            is_container_id(&self.id) && self.directory.ends_with(Path::new(&self.id).join("userdata"));
        self.directory.ancestors().nth(3).filter(|_| is_podmans)
    }

    /// Annotations do not tell, because an image can set them. CRI-O's bundles have paths of the same form, but in the
    /// storage's run directory, which has no list of containers. Podman's are there only with a transient store.
    pub fn is_podmans(&self) -> bool {
        self.podman_storage().is_some_and(|storage| {
            self.directory.ancestors().nth(2).is_some_and(|all| all.join("containers.json").exists())
                || records::of_podman(storage, &self.id).is_some()
        })
    }

    /// Whether it is in one of Docker's namespaces in containerd, which are `moby` and `moby-UID.GID`.
    pub fn is_dockers(&self) -> bool {
        let namespace = self.directory.parent().and_then(Path::file_name).and_then(|name| name.to_str());
        namespace.is_some_and(|name| name.split('-').next() == Some("moby"))
    }

    pub fn spec(&self) -> Result<Spec> {
        read_json(&self.directory.join("config.json")).map(Spec)
    }

    pub fn write_spec(&self, spec: &Spec) -> Result<()> {
        write_json(&self.directory.join("config.json"), &spec.0)
    }

    /// The container as its engine has recorded it, if that is Docker or Podman and the record can be read.
    pub fn describe(&self, spec: &Spec) -> Option<ContainerRef> {
        if let Some(storage) = self.podman_storage() {
            return records::of_podman(storage, &self.id);
        }
        // Docker mounts the root file system below its data root. That of any other container may be anywhere, such
        // as below a directory that a sandbox can write.
        let root = spec.0["root"]["path"]
            .as_str()
            .map(Path::new)
            .filter(|root| root.is_absolute() && self.is_dockers());
        let data_roots = root.into_iter().flat_map(|root| root.ancestors().skip(1));
        let mut data_roots =
            data_roots.chain([Path::new(DOCKER_DATA_ROOT)]).filter(|_| is_container_id(&self.id));
        data_roots.find_map(|data_root| records::of_docker(data_root, &self.id))
    }

    /// Keeps the injection for the container's execs. Podman reuses a bundle, so `None` removes an earlier one.
    pub fn keep(&self, injection: Option<&Injection>) -> Result<()> {
        let file = self.directory.join(INJECTION_FILE);
        match injection {
            Some(injection) => Ok(AtomicFile::UNSYNCED.replace(&file, json_line(injection).as_bytes())?),
            None => Ok(unless_missing(fs::remove_file(&file)).on_file("remove", &file)?),
        }
    }

    /// Gives an exec's process the variables that the container got, if it got any.
    pub fn inject_into_exec(&self, process_file: &Path) -> Result<()> {
        let file = self.directory.join(INJECTION_FILE);
        if !file.exists() {
            return Ok(());
        }
        let mut process = read_json(process_file)?;
        set_variables(&mut process, &serde_json::from_value(read_json(&file)?)?)?;
        write_json(process_file, &process)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn injection() -> Injection {
        Injection {
            variables: vec![("KEY".into(), "placeholder".into())],
            trust_directory: "/run/trust".into(),
            files: Vec::new(),
        }
    }

    #[test]
    fn the_cgroup_is_predicted_for_both_drivers() {
        for (path, expected) in [
            ("/docker/c", Some("/docker/c")),
            ("system.slice:docker:c", Some("/system.slice/docker-c.scope")),
            ("a-b.slice:libpod:c", Some("/a.slice/a-b.slice/libpod-c.scope")),
            ("-.slice:docker:c", Some("/docker-c.scope")),
            ("relative/c", None),
            ("", None),
        ] {
            assert_eq!(
                Spec(json!({ "linux": { "cgroupsPath": path } })).cgroup().as_deref(),
                expected,
                "{path}"
            );
        }
    }

    #[test]
    fn injecting_twice_adds_one_mount_and_keeps_every_other_field() {
        let mounts = json!([{ "destination": "/run/trust", "source": "/other" }, { "destination": "/run" }]);
        let mut spec =
            Spec(json!({ "process": { "env": ["KEY=real", "A=b"], "limit": u64::MAX }, "mounts": mounts }));
        (0..2).for_each(|_| spec.inject(&injection()).unwrap());
        assert_eq!(spec.0["process"], json!({ "env": ["A=b", "KEY=placeholder"], "limit": u64::MAX }));
        let sources =
            Vec::from_iter(spec.0["mounts"].as_array().unwrap().iter().map(|it| it["source"].as_str()));
        assert_eq!(sources, [None, Some("/run/trust")]);
        assert!(
            [json!([]), json!({}), json!({ "process": 1 })]
                .into_iter()
                .all(|it| Spec(it).inject(&injection()).is_err())
        );
    }

    #[test]
    fn dockers_record_is_found_above_the_root_file_system_and_never_inside_it() {
        let (root, id) = (tempfile::tempdir().unwrap(), "ab".repeat(32));
        let merged = root.path().join("overlay2/layer/merged");
        for (data_root, name) in [(root.path(), "/real"), (&merged, "/forged")] {
            let directory = data_root.join("containers").join(&id);
            fs::create_dir_all(&directory).unwrap();
            let record = json!({ "Name": name, "Config": { "Image": "i", "Labels": null } });
            write_json(&directory.join("config.v2.json"), &record).unwrap();
        }
        let name_in = |namespace: &str| {
            let bundle = Bundle { directory: Path::new("/run").join(namespace).join(&id), id: id.clone() };
            bundle.describe(&Spec(json!({ "root": { "path": merged } }))).map(|container| container.name)
        };
        assert_eq!(
            ["moby", "moby-1.1", "k8s.io"].map(name_in),
            [Some("real".into()), Some("real".into()), None]
        );
    }

    #[test]
    fn podmans_bundle_is_told_from_those_of_cri_o_and_buildah() {
        let (root, id) = (tempfile::tempdir().unwrap(), "ab".repeat(32));
        fs::create_dir_all(root.path().join("lib/overlay-containers")).unwrap();
        fs::write(root.path().join("lib/overlay-containers/containers.json"), "[]").unwrap();
        let in_storage = |storage: &str| format!("{storage}/overlay-containers/{id}/userdata");
        let is_podmans =
            |path: String| Bundle { directory: root.path().join(path), id: id.clone() }.is_podmans();
        assert_eq!(
            [in_storage("lib"), in_storage("run"), "tmp/buildah1".into()].map(is_podmans),
            [true, false, false]
        );
    }

    #[test]
    fn an_exec_gets_the_variables_until_a_start_without_them() {
        let (root, id) = (tempfile::tempdir().unwrap(), "ab".repeat(32));
        let directory = root.path().join("overlay-containers").join(&id).join("userdata");
        fs::create_dir_all(&directory).unwrap();
        let (bundle, process) =
            (Bundle { directory: directory.clone(), id: id.clone() }, root.path().join("process"));
        for (kept, expected) in
            [(Some(injection()), json!({ "env": ["KEY=placeholder"] })), (None, json!({}))]
        {
            bundle.keep(kept.as_ref()).unwrap();
            fs::write(&process, "{}").unwrap();
            Bundle::around(&directory.join("session/exec_pid"), &id)
                .unwrap()
                .inject_into_exec(&process)
                .unwrap();
            assert_eq!(read_json(&process).unwrap(), expected);
        }
    }
}
