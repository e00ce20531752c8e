//! `paddock events`. With `--follow` it polls the journal from the last id that it read, so a slow reader misses
//! nothing.

use std::{
    io::{self, BufWriter, Write},
    mem,
    path::Path,
    time::Duration,
};

use agent_api::{Category, Details, Disposition, Event, Printable, Synced, json_line};
use agent_journal::{self, Filter, Reader, report::EventLine};
use anyhow::Result;
use jiff::Timestamp;

use super::{
    daemon_client,
    journal_location::{self, JournalLocation, notice},
};
use crate::control::{Client, Reply, Request};

/// Equals the longest time that the journal delays a commit, so that following causes few extra commits.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Options {
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
    /// Keep printing new events as they happen
    #[arg(long, short)]
    follow: bool,
    /// Also show allowed activity and lifecycle events: each sandbox's start, policy and end
    #[arg(long, short)]
    all: bool,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    location: JournalLocation,
}

pub async fn run(mut options: Options) -> Result<()> {
    options.all |= options.filter.selects_non_violations();
    options.filter.without_activity = !options.all;
    let journal_filter = with_gaps(&options.filter);
    // Only `journal_filter` selects sandboxes, because the journal knows every name that each has had.
    (options.filter.sandbox, options.filter.label) = Default::default();
    let mut viewer = Viewer {
        options: &options,
        journal_filter,
        reader: None,
        began: None,
        last_read_id: 0,
        last_numbered: None,
    };
    match options.location.daemon().await? {
        Some(client) => viewer.with_daemon(client).await,
        None => viewer.without_daemon().await,
    }
}

/// Widens `filter` to include gaps. A gap has its own control, action and target, but the events that it stands for may
/// have had any.
fn with_gaps(filter: &Filter) -> Filter {
    let mut journal_filter = Filter { target: None, tool_call: None, ..filter.clone() };
    journal_filter.control.extend((!filter.control.is_empty()).then_some(Category::Journal));
    journal_filter.action.extend((!filter.action.is_empty()).then_some(Disposition::Noted));
    journal_filter
}

struct Viewer<'a> {
    options: &'a Options,
    journal_filter: Filter,
    reader: Option<Reader>,
    /// When the journal was created. A change means that it has been replaced.
    began: Option<Timestamp>,
    /// The journal has been read up to this id.
    last_read_id: u64,
    /// The `seq` and time of the last journal event that the daemon may also hold in memory.
    last_numbered: Option<(u64, Timestamp)>,
}

impl Viewer<'_> {
    async fn without_daemon(&mut self) -> Result<()> {
        let Options { location, follow, .. } = self.options;
        if location.state_dir.is_none() {
            notice("the daemon is not running, so events since it stopped are not in the journal yet");
        }
        self.print_new_events(&location.without_daemon())?;
        if *follow {
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                match self.print_new_events(&location.without_daemon()) {
                    // A daemon creates a new journal when it stores its next event.
                    Err(error)
                        if matches!(
                            error.downcast_ref(),
                            Some(agent_journal::Error::Missing(_) | agent_journal::Error::FilesChanged)
                        ) => {}
                    outcome => outcome?,
                }
            }
        }
        Ok(())
    }

    async fn with_daemon(&mut self, mut client: Client) -> Result<()> {
        let fault = loop {
            let Synced { state_dir, fault } = journal_location::sync(&mut client).await?;
            match (self.print_new_events(&state_dir), fault) {
                (Err(error), _) if !error.is::<agent_journal::Error>() => return Err(error),
                (_, Some(fault)) => break fault,
                (Err(error), None) => break error.to_string(),
                (Ok(()), None) if self.options.follow => tokio::time::sleep(POLL_INTERVAL).await,
                (Ok(()), None) => return Ok(()),
            }
        };
        self.continue_from_memory(&fault).await
    }

    fn print_new_events(&mut self, state_dir: &Path) -> Result<()> {
        let reader = match self.reader.take().filter(|reader| !reader.is_stale()) {
            Some(reader) => reader,
            None => {
                let reader = Reader::open(state_dir)?;
                for directory in reader.damaged_journals() {
                    notice(format_args!(
                        "earlier events are in a damaged journal, which is kept in {directory:?}"
                    ));
                }
                reader
            }
        };
        let began = Some(reader.extent()?.began);
        if mem::replace(&mut self.began, began) != began {
            self.last_read_id = 0;
        }
        let selection = self.reader.insert(reader).select(&self.journal_filter, self.last_read_id)?;
        self.last_read_id = selection.extent.last_id;
        let mut out = BufWriter::new(io::stdout().lock());
        for entry in selection {
            let event = entry?.event;
            if !event.is_activity() {
                self.last_numbered = Some((event.seq, event.time));
            }
            self.options.show(&event, &mut out)?;
        }
        Ok(out.flush()?)
    }

    async fn continue_from_memory(&self, fault: &str) -> Result<()> {
        let Options { follow, all, json, .. } = self.options;
        let mut client = daemon_client().await?;
        let (activity, after) = (*all || !json, self.last_numbered);
        client.send(&Request::Events { follow: *follow, activity, after }).await?;
        notice(format_args!(
            "{}; continuing from the daemon's memory, which holds only its latest violations and requests",
            Printable(fault)
        ));
        loop {
            match client.receive().await? {
                Reply::Event(event) => {
                    let mut event = Event::clone(&event);
                    // A daemon of release 0.1.0 sends events unredacted.
                    agent_api::redact(&mut event);
                    if self.journal_filter.wants(&event) {
                        self.options.show(&event, &mut io::stdout())?;
                    }
                }
                Reply::Missed(count) => notice(format_args!("{count} events came too fast to be shown")),
                _ => return Ok(()),
            }
        }
    }
}

impl Options {
    fn show(&self, event: &Event, out: &mut impl Write) -> io::Result<()> {
        let is_requested = self.all || !event.is_activity();
        let is_always_shown = match event.details {
            Some(Details::Gap { .. }) => !event.is_gap_in_activity(),
            Some(Details::Response { .. } | Details::Grant { .. }) => true,
            _ => false,
        };
        let line = || {
            let sandbox =
                if event.sandbox.is_unspecified() { "(any sandbox)".into() } else { event.sandbox.title() };
            format!("{:.3} {} {}", event.time, Printable(&sandbox), EventLine(event))
        };
        if !self.filter.wants(event) {
            if event.is_gap() && (self.all || is_always_shown) {
                notice(line());
            }
            return Ok(());
        }
        match self.json {
            true if is_requested => writeln!(out, "{}", json_line(event))?,
            // Consumers of the JSON expect only violations and requests, so gaps go to standard error.
            true if is_always_shown && event.is_gap() => notice(line()),
            false if is_requested || is_always_shown => writeln!(out, "{}", line())?,
            _ => {}
        }
        Ok(())
    }
}
