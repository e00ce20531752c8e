//! `paddock why`, which runs inside a sandbox.

use std::io::{self, Write};

use agent_api::{json_line, why::Question};
use anyhow::{Context, Result};

use super::output;
use crate::why::{self, hook, text};

#[derive(clap::Args)]
pub struct Options {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Act as a hook of Claude Code, Codex or Gemini CLI: read a tool call from standard input, report it, and print the
    /// refusals that it caused. The profiles install this
    #[arg(long, conflicts_with = "json")]
    hook: bool,
}

pub async fn run(options: &Options) -> Result<()> {
    if options.hook {
        return run_hook().await;
    }
    let answer = why::ask(&Question::Recent).await?;
    let text = if options.json { json_line(&answer) + "\n" } else { text::for_terminal(&answer) };
    Ok(output::stdout().write_all(text.as_bytes())?)
}

async fn run_hook() -> Result<()> {
    let input: hook::Input =
        serde_json::from_reader(io::stdin().lock()).context("this is not a hook's input")?;
    let Some(question) = input.question() else { return Ok(()) };
    match why::ask(&question).await {
        Ok(answer) => {
            input.output(&answer).iter().try_for_each(|it| writeln!(output::stdout(), "{}", json_line(it)))?
        }
        // The agent must go on working while the daemon is away, and some treat a hook's failure as a veto.
        Err(error) => tracing::info!("{error:#}"),
    }
    Ok(())
}
