//! `paddock report`.

use std::{
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

use agent_api::{Printable, SandboxChoice};
use agent_journal::{
    Filter, Reader, Sandbox,
    report::{self, History, Lines},
};
use agent_sys::{FileError, OnFile};
use anyhow::{Result, bail, ensure};
use tempfile::NamedTempFile;

use super::{
    journal_location::{JournalLocation, notice},
    labels::Labels,
    output,
};

const CANDIDATES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Options {
    /// The sandbox: its id, its name or the end of its name, its container's name or id, or ID@BOOT for an id from a
    /// given boot
    #[arg(required_unless_present = "label")]
    sandbox: Option<String>,
    #[command(flatten)]
    labels: Labels,
    /// The HTML file to write. The JSON lines are written next to it, with the extension .jsonl [default:
    /// paddock-report-ID.html]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Overwrite existing files
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    location: JournalLocation,
}

pub async fn run(options: Options) -> Result<()> {
    let reader = Reader::open(&options.location.find().await?)?;
    let sandbox = choose(&reader, &options.labels.with_name(options.sandbox.as_deref()))?;
    let page_file = options.output.unwrap_or_else(|| default_file_name(&sandbox));
    let lines_file = page_file.with_extension("jsonl");
    let is_directory = page_file.is_dir() || page_file.as_os_str().as_encoded_bytes().ends_with(b"/");
    ensure!(
        !is_directory,
        "{page_file:?} is a directory. Remedy: give a file name, as in --output report.html"
    );
    ensure!(
        page_file != lines_file,
        "--output names the HTML page, and the .jsonl file is written next to it. Remedy: end the name in .html"
    );
    for file in [&page_file, &lines_file] {
        let is_free = options.force || file.symlink_metadata().is_err();
        ensure!(is_free, "{file:?} already exists. Remedy: choose another --output, or give --force");
    }

    let (mut page_temp, mut lines_temp) = (temp_file_for(&page_file)?, temp_file_for(&lines_file)?);
    let filter = Filter { key: Some(sandbox.key), ..Filter::default() };
    let selection = reader.select(&filter, 0)?;
    let mut history = History::new(sandbox, selection.extent.head.clone());
    let mut lines = Lines::begin(BufWriter::new(&mut lines_temp), &history).on_file("write", &lines_file)?;
    for entry in selection {
        let entry = entry?;
        if history.concerns(&entry) {
            lines.event(&entry).on_file("write", &lines_file)?;
            history.add(entry);
        }
    }
    let checksum = lines.finish(&history).on_file("write", &lines_file)?;
    page_temp.write_all(report::page(&history, &checksum).as_bytes()).on_file("write", &page_file)?;

    for (temp, file) in [(lines_temp, &lines_file), (page_temp, &page_file)] {
        temp.as_file().sync_all().on_file("write", file)?;
        if options.force { temp.persist(file) } else { temp.persist_noclobber(file) }
            .on_file("write", file)?;
    }
    let (totals, shown) = (&history.totals, |file: &Path| Printable(&file.to_string_lossy()).to_string());
    writeln!(
        output::stdout(),
        "{}: {} stopped, {} only observed, {} allowed; gaps: {}\nwrote {} and {}\nchecksum: {checksum}",
        Printable(&history.title()),
        totals.stopped,
        totals.observed,
        totals.allowed,
        history.gaps.seen(),
        shown(&page_file),
        shown(&lines_file),
    )?;
    Ok(())
}

/// Creates a temporary file next to `file`, readable only by its owner.
fn temp_file_for(file: &Path) -> Result<NamedTempFile, FileError> {
    let directory = file.parent().filter(|directory| *directory != Path::new("")).unwrap_or(Path::new("."));
    NamedTempFile::with_prefix_in(".paddock-report-", directory).on_file("write", file)
}

fn default_file_name(sandbox: &Sandbox) -> PathBuf {
    let id: String = sandbox
        .handle()
        .chars()
        .take_while(|&c| c != '@')
        .filter(char::is_ascii_alphanumeric)
        .take(20)
        .collect();
    format!("paddock-report-{id}.html").into()
}

fn choose(reader: &Reader, choice: &SandboxChoice) -> Result<Sandbox> {
    let wanted = choice.name.as_deref().unwrap_or_default();
    let all = reader.sandboxes(&Filter::default())?;
    // An exact `ID@BOOT` comes first, so that no sandbox can hide another by taking that as its name.
    if let Some(sandbox) = all.iter().find(|sandbox| sandbox.handle() == wanted) {
        return Ok(sandbox.clone());
    }
    let filter = Filter { sandbox: choice.name.clone(), label: choice.labels.clone(), ..Filter::default() };
    let called = reader.sandboxes(&filter)?;
    let name =
        if choice.labels.is_empty() { format!("called {}", Printable(wanted)) } else { choice.to_string() };
    if called.is_empty() && reader.has_found_damage() {
        notice("the journal is damaged, so it may have lost a sandbox or its name; the id may still find it");
    }
    match &called[..] {
        [sandbox] => Ok(sandbox.clone()),
        [] if all.is_empty() => bail!("the journal holds no sandbox"),
        [] => {
            let is_similar = |sandbox: &&Sandbox| {
                [&*sandbox.sandbox.title(), &sandbox.sandbox.name].iter().any(|name| name.contains(wanted))
            };
            let similar: Vec<_> = all.iter().filter(is_similar).cloned().collect();
            let candidates = if similar.is_empty() { &all } else { &similar };
            bail!("the journal holds no sandbox {name}. It has these sandboxes:{}", list(candidates))
        }
        _ => bail!(
            "{} sandboxes were {name}. Choose one by the ID@BOOT in the first column:{}",
            called.len(),
            list(&called)
        ),
    }
}

fn list(sandboxes: &[Sandbox]) -> String {
    let earlier = sandboxes.len().saturating_sub(CANDIDATES_SHOWN);
    let lines = sandboxes[earlier..].iter().map(|found| {
        let Sandbox { sandbox, first, last, .. } = found;
        format!(
            "{}  {first:.0} to {last:.0}  {} (policy {})",
            found.handle(),
            sandbox.title(),
            sandbox.policy
        )
    });
    let rest = (earlier > 0)
        .then(|| format!("({earlier} earlier ones; `paddock events --control sandbox` shows all)"));
    rest.into_iter().chain(lines).map(|line| format!("\n  {}", Printable(&line))).collect()
}
