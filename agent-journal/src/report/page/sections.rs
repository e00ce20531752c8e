//! The page's tables.

use agent_api::{Details, Event};

use super::{
    html::{Html, html},
    parts::{self, badge, date_and_time, format_count, left_out, table, time},
};
use crate::{
    Entry,
    report::{
        History,
        describe::{command_line, detail},
        tally::{Line, Outcome, Tally, is_critical},
        tree::{Process, Program, Row},
    },
};

const PROCESSES: usize = 1000;
/// The most targets shown for each outcome.
const TARGETS: usize = 300;
const DEEPEST_INDENT: usize = 16;

pub fn gaps(history: &History) -> Html {
    let rows = history.gaps.iter().map(|gap| {
        let scope = if gap.sandbox.is_unspecified() { "any sandbox" } else { "this sandbox" };
        let missing = detail(gap).unwrap_or_default();
        html!(
            "<tr><td>{}</td><td>{}</td><td class=\"wide\">{}</td></tr>\n",
            date_and_time(gap.time),
            scope,
            missing
        )
    });
    let table =
        table(&["Until", "Concerns", "What is missing"], rows.collect(), "No loss of events is recorded.");
    html!("{}{}", table, left_out(history.gaps.left_out(), "gaps"))
}

pub fn responses(history: &History) -> Html {
    let rows = history.responses.iter().map(|event| {
        html!(
            "<tr><td>{}</td><td><b class=\"badge response\">{}</b></td><td class=\"wide\"><bdi>{}</bdi></td></tr>\n",
            date_and_time(event.time),
            event.operation.name(),
            detail(event).unwrap_or_default(),
        )
    });
    let table = table(&["Time", "Response", "By whom, and why"], rows.collect(), "No response is recorded.");
    html!("{}{}", table, left_out(history.responses.left_out(), "responses"))
}

pub fn processes(history: &History) -> Html {
    let rows = history.tree.rows(PROCESSES);
    let headings = ["First seen", "Pid", "Uid", "Command", "Violations", "End"];
    let table = table(&headings, rows.iter().map(process).collect(), "No process is recorded.");
    let rest = history.tree.seen() - rows.len() as u64;
    html!(
        "{}{}",
        table,
        left_out(rest, "processes; those with violations, and their ancestors, were chosen first")
    )
}

fn process(&Row { depth, process }: &Row) -> Html {
    let Process { key, uid, name, first, programs, programs_left_out, exit, acts, .. } = process;
    let mut commands: Vec<_> = programs.iter().map(program).collect();
    if *programs_left_out > 0 {
        commands.insert(
            commands.len() - 1,
            html!("<small>and {} more</small>", format_count(*programs_left_out)),
        );
    }
    if commands.is_empty() {
        commands.push(html!("<code class=\"forked\">{}</code>", name));
    }
    let violations = [Outcome::Observed, Outcome::Stopped].map(|outcome| {
        html!("<div>{}{}</div>", badge(outcome), parts::times(acts.of(outcome))).only_if(acts.of(outcome) > 0)
    });
    html!(
        "<tr><td>{}</td><td>{}</td><td>{}</td><td class=\"wide branch\"><div>{}{}<div>{}</div></div></td><td>{}</td><td>{}</td></tr>\n",
        time(*first),
        key.pid,
        uid,
        (0..depth.min(DEEPEST_INDENT)).map(|_| html!("<i></i>")).collect::<Html>(),
        html!("<small>depth {}</small>", depth).only_if(depth > DEEPEST_INDENT),
        Html::from_iter(commands),
        Html::from_iter(violations),
        exit.map(|exit| exit.to_string()).unwrap_or_default(),
    )
}

/// Renders one exec. A process can set `argv[0]` to anything, so the path is always shown too.
fn program(Program { path, args, truncated }: &Program) -> Html {
    match args.first() {
        None => html!("<div><code>{}</code></div>", path),
        Some(first) => html!(
            "<div><code>{}</code>{}</div>",
            command_line(args, *truncated),
            html!(" <code class=\"host\">{}</code>", path).only_if(first != path),
        ),
    }
}

pub fn targets(tally: &Tally, what: &str) -> Html {
    let lines = Outcome::ALL.map(|outcome| tally.lines(outcome));
    let rows = lines.iter().flat_map(|lines| lines.iter().take(TARGETS)).map(|line| target(line));
    let headings = ["Outcome", "Operations", "Target", "Count", "First", "Last"];
    let table = table(&headings, rows.collect(), &format!("No {what} are recorded."));
    let rest = Outcome::ALL.iter().zip(&lines).map(|(&outcome, lines)| {
        let operations = lines
            .iter()
            .skip(TARGETS)
            .fold(tally.overflow.of(outcome), |sum, it| sum.saturating_add(it.count));
        left_out(operations, &format!("{} operations on further {what}", parts::class(outcome)))
    });
    html!("{}{}", table, rest.collect::<Html>())
}

fn target(line: &Line) -> Html {
    html!(
        "<tr class=\"{}\"><td>{}</td><td>{}</td><td class=\"wide\">{}{}{}</td><td>{}</td><td>{}</td><td>{}</td></tr>\n",
        parts::class(line.outcome),
        badge(line.outcome),
        parts::operations(line),
        parts::target(&line.target, line.host.as_ref()),
        parts::critical(line.critical),
        annotation("rule: ", &line.rule),
        format_count(line.count),
        time(line.first),
        time(line.last),
    )
}

fn annotation(label: &str, text: &str) -> Html {
    html!("<small>{}<bdi>{}</bdi></small>", label, text).only_if(!text.is_empty())
}

pub fn timeline(history: &History) -> Html {
    let (mut rows, mut day) = (Vec::new(), String::new());
    for row in history.timeline.rows() {
        let separator = |text: &str| html!("<tr class=\"interlude\"><td colspan=\"5\">{}</td></tr>\n", text);
        if row.left_out_before > 0 {
            rows.push(separator(&(parts::counted(row.left_out_before, "event", "events") + " left out")));
        }
        let today = row.entry.event.time.strftime("%Y-%m-%d").to_string();
        if today != day {
            day = today;
            rows.push(separator(&day));
        }
        rows.push(event(row.entry));
    }
    html!(
        "<p class=\"none\">Forks, and exits with code 0, are in the tree of processes.</p>{}{}",
        left_out(history.timeline.left_out(), "events; the first and the last of each kind are shown"),
        table(
            &["Time", "Outcome", "Operation", "Target", "Process"],
            Html::from_iter(rows),
            "No event is recorded."
        ),
    )
}

fn event(Entry { event, .. }: &Entry) -> Html {
    let outcome = Outcome::of(event);
    let mark = match (outcome, &event.details) {
        (Some(outcome), _) => badge(outcome),
        (_, Some(Details::Gap { .. })) => html!("<b class=\"badge gap\">gap</b>"),
        (_, Some(Details::Response { .. })) => html!("<b class=\"badge response\">response</b>"),
        (_, Some(Details::Grant { .. })) => html!("<b class=\"badge response\">grant</b>"),
        _ => Html::default(),
    };
    let actor = event.process.as_ref().map(|it| html!("<code>{}</code> {}", it.comm, it.pid));
    html!(
        "<tr class=\"{}\"><td>{}</td><td>{}</td><td>{}</td><td class=\"wide\">{}{}{}{}</td><td>{}</td></tr>\n",
        outcome.map_or("", parts::class),
        time(event.time),
        mark,
        event.operation.name(),
        parts::target(&event.target.text(), event.host.as_ref()),
        parts::times(event.count).only_if(outcome.is_some()),
        parts::critical(is_critical(event)),
        annotations(event),
        actor.unwrap_or_default(),
    )
}

fn annotations(event: &Event) -> Html {
    let mut annotations = vec![
        annotation("", &detail(event).unwrap_or_default()),
        annotation("rule: ", &event.rule.to_string()),
        annotation(
            "claimed tool call: ",
            &event.tool_call.as_ref().map(ToString::to_string).unwrap_or_default(),
        ),
    ];
    if let Some(proxied) = &event.proxy {
        annotations.extend([
            annotation("status: ", &proxied.status.map(|status| status.to_string()).unwrap_or_default()),
            annotation("credentials added: ", &proxied.credentials.join(", ")),
            annotation("failed: ", proxied.failure.as_deref().unwrap_or_default()),
        ]);
    }
    Html::from_iter(annotations)
}
