//! `paddock events`. It follows by reading on from the last id, so a slow reader misses nothing.

use std::{
    io::{self, BufWriter, Write},
    mem,
    path::Path,
    time::Duration,
};

use agent_api::{Category, Details, Disposition, Event, Printable, Synced, json_line};
use agent_journal::{self, Filter, Reader, report::Sentence};
use anyhow::Result;
use jiff::Timestamp;

use super::{
    daemon_client,
    stored::{self, Place, note},
};
use crate::control::{Client, ClientError, Reply, Request};

/// As long as the journal lets an event wait, so that following adds few commits.
const LOOK_EVERY: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Options {
    /// One JSON object a line
    #[arg(long)]
    json: bool,
    /// Go on printing events as they happen
    #[arg(long, short)]
    follow: bool,
    /// Also what was allowed, and each sandbox's start, policy and end
    #[arg(long, short)]
    all: bool,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    place: Place,
}

pub async fn run(mut options: Options) -> Result<()> {
    options.all |= options.filter.names_activity();
    options.filter.without_activity = !options.all;
    let wider = with_gaps(&options.filter);
    // Only `wider` chooses sandboxes, as the journal knows each by all the names that it has had.
    (options.filter.sandbox, options.filter.label) = Default::default();
    let mut viewer =
        Viewer { options: &options, wider, reader: None, began: None, reached: 0, last_numbered: None };
    match options.place.daemon().await? {
        Some(client) => viewer.with_daemon(client).await,
        None => viewer.without_daemon().await,
    }
}

/// A gap has a control, an action and a target of its own, and may hide events with any other.
fn with_gaps(filter: &Filter) -> Filter {
    let mut wider = Filter { target: None, ..filter.clone() };
    wider.control.extend((!filter.control.is_empty()).then_some(Category::Journal));
    wider.action.extend((!filter.action.is_empty()).then_some(Disposition::Noted));
    wider
}

struct Viewer<'a> {
    options: &'a Options,
    wider: Filter,
    reader: Option<Reader>,
    /// Tells the journal from one that replaces it.
    began: Option<Timestamp>,
    /// The journal has been read up to this id.
    reached: u64,
    /// The last event from the journal that the daemon may remember too.
    last_numbered: Option<(u64, Timestamp)>,
}

impl Viewer<'_> {
    async fn without_daemon(&mut self) -> Result<()> {
        let Options { place, follow, .. } = self.options;
        if place.state_dir.is_none() {
            note("the daemon is not running, so what happened since it stopped is not in the journal yet");
        }
        self.read_on(&place.without_daemon())?;
        if *follow {
            loop {
                tokio::time::sleep(LOOK_EVERY).await;
                match self.read_on(&place.without_daemon()) {
                    // A daemon begins a new one with its next event.
                    Err(error)
                        if matches!(
                            error.downcast_ref(),
                            Some(agent_journal::Error::Missing(_) | agent_journal::Error::Disturbed)
                        ) => {}
                    outcome => outcome?,
                }
            }
        }
        Ok(())
    }

    async fn with_daemon(&mut self, mut client: Client) -> Result<()> {
        let fault = loop {
            let Synced { state_dir, fault } = match stored::sync(&mut client).await {
                // One of a build without a journal still has its memory.
                Err(ClientError::Refused(cause)) if cause.starts_with("unknown variant") => {
                    break "the daemon offers no journal".to_owned();
                }
                outcome => outcome?,
            };
            match (self.read_on(&state_dir), fault) {
                (Err(error), _) if !error.is::<agent_journal::Error>() => return Err(error),
                (_, Some(fault)) => break fault,
                (Err(error), None) => break error.to_string(),
                (Ok(()), None) if self.options.follow => tokio::time::sleep(LOOK_EVERY).await,
                (Ok(()), None) => return Ok(()),
            }
        };
        self.go_on_from_memory(&fault).await
    }

    fn read_on(&mut self, state_dir: &Path) -> Result<()> {
        let reader = match self.reader.take().filter(|reader| !reader.is_stale()) {
            Some(reader) => reader,
            None => {
                let reader = Reader::open(state_dir)?;
                for folder in reader.predecessors() {
                    note(format_args!(
                        "earlier events are in a damaged journal, which is kept in {folder:?}"
                    ));
                }
                reader
            }
        };
        let began = Some(reader.extent()?.began);
        if mem::replace(&mut self.began, began) != began {
            self.reached = 0;
        }
        let selection = self.reader.insert(reader).select(&self.wider, self.reached)?;
        self.reached = selection.extent.last_id;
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

    async fn go_on_from_memory(&self, fault: &str) -> Result<()> {
        let Options { follow, all, json, .. } = self.options;
        let mut client = daemon_client().await?;
        let (activity, after) = (*all || !json, self.last_numbered);
        client.send(&Request::Events { follow: *follow, activity, after }).await?;
        note(format_args!(
            "{}; going on from the daemon's memory, which holds only its latest violations and requests",
            Printable(fault)
        ));
        loop {
            match client.receive().await? {
                Reply::Event(event) => {
                    let mut event = Event::clone(&event);
                    // A daemon of release 0.1.0 sends them whole.
                    agent_api::redact(&mut event);
                    if self.wider.wants(&event) {
                        self.options.show(&event, &mut io::stdout())?;
                    }
                }
                Reply::Missed(count) => note(format_args!("{count} events came too fast to be shown")),
                _ => return Ok(()),
            }
        }
    }
}

impl Options {
    fn show(&self, event: &Event, out: &mut impl Write) -> io::Result<()> {
        let is_asked_for = self.all || !event.is_activity();
        let is_remarkable = match event.details {
            Some(Details::Gap { .. }) => !event.is_gap_in_activity(),
            Some(Details::Response { .. }) => true,
            _ => false,
        };
        let line = || {
            let sandbox =
                if event.sandbox.is_nobody() { "(any sandbox)".into() } else { event.sandbox.title() };
            format!("{:.3} {} {}", event.time, Printable(&sandbox), Sentence(event))
        };
        if !self.filter.wants(event) {
            if event.is_gap() && (self.all || is_remarkable) {
                note(line());
            }
            return Ok(());
        }
        match self.json {
            true if is_asked_for => writeln!(out, "{}", json_line(event))?,
            // Programs expect only violations and requests, and a person must still learn what is missing.
            true if is_remarkable && event.is_gap() => note(line()),
            false if is_asked_for || is_remarkable => writeln!(out, "{}", line())?,
            _ => {}
        }
        Ok(())
    }
}
