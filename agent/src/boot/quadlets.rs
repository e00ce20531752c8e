//! Finds the services that Podman's generator makes of the system's Quadlet files.

use std::{fs, path::Path};

pub const DIRECTORIES: [&str; 3] =
    ["/run/containers/systemd", "/etc/containers/systemd", "/usr/share/containers/systemd"];

/// The services that start containers, for the files at any depth below `directory`.
pub fn services(directory: &str) -> Vec<String> {
    let files = glob::glob(&format!("{directory}/**/*")).into_iter().flatten().flatten();
    // Those are for the users' own service managers.
    let users = Path::new(directory).join("users");
    files
        .filter(|file| !file.starts_with(&users) && !file.is_dir())
        .filter_map(|file| service_of(&file))
        .collect()
}

fn service_of(file: &Path) -> Option<String> {
    let suffix = match file.extension()?.to_str()? {
        "container" | "kube" => "",
        "pod" => "-pod",
        _ => return None,
    };
    // Podman may be able to read it by the time that it generates the service, which most likely has the file's name.
    let text = agent_api::from_bytes(&fs::read(file).unwrap_or_default());
    let settings = text.lines().filter_map(|line| line.split_once('='));
    let name = match settings.rev().find(|(key, _)| key.trim() == "ServiceName") {
        Some((_, name)) => name.trim().trim_end_matches(".service").to_owned(),
        None => format!("{}{suffix}", file.file_stem()?.to_str()?),
    };
    Some(format!("{name}.service")).filter(|unit| !unit.contains('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_file_that_starts_a_container_gives_its_service() {
        let directory = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("a.container", "[Container]\nImage=a"),
            ("b.pod", ""),
            ("c.container", "[Container]\r\n#ServiceName=old\r\nServiceName = agent\r\n"),
            ("d.volume", ""),
            ("job@.container", ""),
            ("team/e.kube", ""),
            ("users/1001/f.container", ""),
        ] {
            let file = directory.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        let mut found = services(directory.path().to_str().unwrap());
        found.sort();
        assert_eq!(found.join(" "), "a.service agent.service b-pod.service e.service job@.service");
    }

    /// Root can read a file of any mode, so a symlink to a file system that is not mounted yet stands in.
    #[test]
    fn an_unreadable_file_gives_the_service_of_its_name() {
        let directory = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("missing/a.pod", directory.path().join("a.pod")).unwrap();
        fs::create_dir(directory.path().join("b.container")).unwrap();
        assert_eq!(services(directory.path().to_str().unwrap()), ["a-pod.service"]);
    }
}
