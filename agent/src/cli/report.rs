//! `paddock report`.

use std::{
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

use agent_api::Printable;
use agent_journal::{
    Filter, Reader, Sandbox,
    report::{self, History, Lines},
};
use agent_sys::{FileError, OnFile};
use anyhow::{Result, bail, ensure};
use tempfile::NamedTempFile;

use super::{
    output,
    stored::{Place, note},
};

const CANDIDATES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Options {
    /// Its id, its name, the end of its name, its container's name or id, or ID@BOOT
    sandbox: String,
    /// The page to write. The JSON lines go beside it, ending in .jsonl [default: paddock-report-ID.html]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace files that are there
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    place: Place,
}

pub async fn run(options: Options) -> Result<()> {
    let reader = Reader::open(&options.place.find().await?)?;
    let sandbox = choose(&reader, &options.sandbox)?;
    let page_file = options.output.unwrap_or_else(|| usual_name(&sandbox));
    let lines_file = page_file.with_extension("jsonl");
    let is_folder = page_file.is_dir() || page_file.as_os_str().as_encoded_bytes().ends_with(b"/");
    ensure!(!is_folder, "{page_file:?} is a folder. Remedy: name the page, as in --output report.html");
    ensure!(
        page_file != lines_file,
        "--output names the page, and the JSON lines go beside it: end it in .html"
    );
    for file in [&page_file, &lines_file] {
        let is_free = options.force || file.symlink_metadata().is_err();
        ensure!(is_free, "{file:?} is there already. Remedy: choose another --output, or give --force");
    }

    let (mut page_draft, mut lines_draft) = (draft_of(&page_file)?, draft_of(&lines_file)?);
    let filter = Filter { key: Some(sandbox.key), ..Filter::default() };
    let selection = reader.select(&filter, 0)?;
    let mut history = History::new(sandbox, selection.extent.head.clone());
    let mut lines = Lines::begin(BufWriter::new(&mut lines_draft), &history).on_file("write", &lines_file)?;
    for entry in selection {
        let entry = entry?;
        if history.concerns(&entry) {
            lines.event(&entry).on_file("write", &lines_file)?;
            history.add(entry);
        }
    }
    let checksum = lines.finish(&history).on_file("write", &lines_file)?;
    page_draft.write_all(report::page(&history, &checksum).as_bytes()).on_file("write", &page_file)?;

    for (draft, file) in [(lines_draft, &lines_file), (page_draft, &page_file)] {
        draft.as_file().sync_all().on_file("write", file)?;
        if options.force { draft.persist(file) } else { draft.persist_noclobber(file) }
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

/// Only its owner may read it.
fn draft_of(file: &Path) -> Result<NamedTempFile, FileError> {
    let folder = file.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    NamedTempFile::with_prefix_in(".paddock-report-", folder).on_file("write", file)
}

fn usual_name(sandbox: &Sandbox) -> PathBuf {
    let id: String = sandbox
        .handle()
        .chars()
        .take_while(|&c| c != '@')
        .filter(char::is_ascii_alphanumeric)
        .take(20)
        .collect();
    format!("paddock-report-{id}.html").into()
}

fn choose(reader: &Reader, wanted: &str) -> Result<Sandbox> {
    let all = reader.sandboxes(&Filter::default())?;
    // First, so that no sandbox can take a name that keeps another from being chosen.
    if let Some(sandbox) = all.iter().find(|sandbox| sandbox.handle() == wanted) {
        return Ok(sandbox.clone());
    }
    let called = reader.sandboxes(&Filter { sandbox: Some(wanted.to_owned()), ..Filter::default() })?;
    let name = Printable(wanted);
    if called.is_empty() && reader.has_met_damage() {
        note("the journal is damaged, so it may have lost a sandbox or its name; the id may still find it");
    }
    match &called[..] {
        [sandbox] => Ok(sandbox.clone()),
        [] if all.is_empty() => bail!("the journal holds no sandbox"),
        [] => {
            let is_alike = |sandbox: &&Sandbox| {
                [&*sandbox.sandbox.title(), &sandbox.sandbox.name].iter().any(|name| name.contains(wanted))
            };
            let alike: Vec<_> = all.iter().filter(is_alike).cloned().collect();
            let candidates = if alike.is_empty() { &all } else { &alike };
            bail!("the journal holds no sandbox called {name}. It has these:{}", list(candidates))
        }
        _ => bail!(
            "{} sandboxes were called {name}. Choose one by its first word:{}",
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
