//! The package's set-up of Docker and Podman, for a guest that has only the binary.

use std::fs;

use crate::HOST;

const DIRECTORY: &str = "/usr/local/lib/paddock";

/// Docker runs the wrapper, and Podman the hook, until this is dropped. The engines may be running already.
pub struct DefaultSetup(());

impl DefaultSetup {
    /// As a guest may be slow, containers wait for the daemon far longer than the package's do.
    pub fn install() -> Self {
        let setup = Self(());
        HOST.sh(&format!("mkdir -p {DIRECTORY}"));
        setup.set_wait("5m");
        HOST.sh(&format!("chmod +x {DIRECTORY}/runtime; paddock link-engines"));
        setup
    }

    /// Sets how long a matched container waits for a daemon that is not running.
    pub fn set_wait(&self, wait: &str) {
        let wrapper =
            include_str!("../../deploy/engines/runtime").replace("--only", &format!("--wait {wait} --only"));
        let hook = include_str!("../../deploy/engines/hook.json")
            .replace("--only", &format!(r#"--wait={wait}", "--only"#));
        for (name, text) in [("runtime", wrapper), ("hook.json", hook)] {
            fs::write(format!("{DIRECTORY}/{name}"), text).expect("a file");
        }
    }
}

impl Drop for DefaultSetup {
    fn drop(&mut self) {
        HOST.run(&format!("paddock link-engines --remove; rm -r {DIRECTORY}"));
    }
}
