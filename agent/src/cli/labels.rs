//! The `--label` flag of the commands that take a sandbox.

use agent_api::{SandboxChoice, SandboxStatus};
use anyhow::{Result, ensure};

use super::daemon_client;

#[derive(clap::Args)]
pub struct Labels {
    /// Choose the sandbox by this label, set on its container or pod or by `run`. If repeated, all must match
    #[arg(long, value_name = "K=V", value_parser = SandboxChoice::parse_label)]
    pub label: Vec<(String, String)>,
}

impl Labels {
    pub fn with_name(&self, name: Option<&str>) -> SandboxChoice {
        SandboxChoice { name: name.map(str::to_owned), labels: self.label.clone() }
    }

    /// The live sandboxes that have the labels, and the name if one is given. There is at least one.
    pub async fn find(&self, name: Option<&str>) -> Result<Vec<SandboxStatus>> {
        let (choice, mut found) = (self.with_name(name), daemon_client().await?.status().await?.sandboxes);
        found.retain(|entry| choice.includes(&entry.sandbox));
        ensure!(!found.is_empty(), "no sandbox is {choice}; `paddock status` lists them");
        Ok(found)
    }

    /// How to name each chosen sandbox to the daemon. Without labels that is `name`, which the daemon looks up.
    pub async fn names(&self, name: Option<String>) -> Result<Vec<Option<String>>> {
        if self.label.is_empty() {
            return Ok(vec![name]);
        }
        Ok(self.find(name.as_deref()).await?.into_iter().map(|entry| Some(entry.sandbox.name)).collect())
    }
}
