//! The web UI, in a real browser.

mod access;
mod browser;
mod http;

use paddock_tests::E2eFixture;

use self::browser::{Browser, ENTER, ESCAPE, TAB};

const POLICIES: &str = "version: 1\nname: strict\nmatch: [{ cgroup: /sandboxes/* }]\nfiles: { write: [/ws] }
ask: [write]
---\nversion: 1\nname: trial\nmode: audit\nmatch: [{ cgroup: /trials/* }]\n";
const SANDBOX: &str = "/sandboxes/<u>a";
const COMMAND: &str = "<svg onload=a>";
const FILE: &str = "/outside/<img src=x onerror=alert(1)>";
const TARGETS: &str = "#feed .open code";

#[test]
fn the_page_shows_what_sandboxes_do_as_text_and_says_when_it_is_stale() {
    let (guest, browser) = (E2eFixture::start(POLICIES, ""), Browser::start());
    let home = format!("http://{}/", guest.page);
    browser.open(&guest.link());
    browser.sees(".verdict", "Self-test passed");
    assert_eq!(browser.value("location.hash + document.cookie + localStorage.getItem('token')"), "null");
    browser.sees("#feed", "No violations yet");
    browser.sees("#sandboxes", "/sandboxes/* under strict");

    violations_arrive(&guest, &browser);
    the_feed_filters_and_pauses(&guest, &browser);
    let link = an_event_opens(&browser);
    a_request_becomes_a_grant(&guest, &browser);
    a_sandbox_opens(&guest, &browser);
    the_page_goes_stale_and_recovers(&guest, &browser);

    // By now the event is in the journal of an earlier daemon.
    browser.open(&link);
    browser.sees(".ancestry", COMMAND);
    assert_eq!(browser.value("document.querySelectorAll('u, [onerror], [onload]').length"), 0);
    assert_eq!(browser.console_errors(), Vec::<serde_json::Value>::new());
    let requests = browser.requests();
    assert!(!requests.is_empty() && requests.iter().all(|url| url.starts_with(&home)), "{requests:#?}");

    // The Content Security Policy is in force, so the check above would have seen a violation of it.
    browser.value("document.body.setAttribute('style', 'color: red')");
    assert!(browser.console_errors()[0]["message"].as_str().unwrap().contains("Content Security Policy"));
}

fn violations_arrive(guest: &E2eFixture, browser: &Browser) {
    let script =
        format!("cp /usr/local/bin/act '/ws/{COMMAND}'; sh -c \"'/ws/{COMMAND}' file create '{FILE}'; :\"");
    assert_eq!(guest.sh(SANDBOX, &script), "13");
    assert_eq!(guest.sh("/trials/b", "act file mkdir '/outside/a\u{202e}b'"), "0");
    browser.sees_exactly(TARGETS, &[r"/outside/a\u{202e}b", FILE]);
    assert_eq!(browser.texts("#feed .comm"), ["act", COMMAND]);
    assert_eq!(browser.texts("#feed .outcome"), ["Only observed", "Stopped"]);
    browser.sees_exactly("#sandboxes .name", &["<u>a", "baudit"]);
    browser.sees_exactly("#sandboxes .outcome", &["1 stopped", "1 observed"]);
    browser.sees("#top-targets", FILE);
    browser.sees("#top-sandboxes", "<u>a");

    browser.open(browser.value("location.href").as_str().unwrap());
    browser.sees_exactly(".stopped .count, .observed .count", &["1", "1"]);
    assert_eq!(browser.texts("#legend a"), ["file 2"]);
    assert!(browser.texts(".forks .count")[0].parse::<u32>().unwrap() > 0);
}

fn the_feed_filters_and_pauses(guest: &E2eFixture, browser: &Browser) {
    browser.press("/onerror");
    browser.sees_exactly(TARGETS, &[FILE]);
    browser.press(&format!("{TAB}Only"));
    browser.click("#feed a", "Clear the filters");
    browser.sees("#feed-note", "2 events");

    browser.press("p");
    let token = format!("ghp_{}", "a1".repeat(18));
    guest.sh(SANDBOX, &format!("act file create /outside/{token}"));
    browser.sees("#feed-note", "Paused · 1 new");
    assert_eq!(browser.texts(TARGETS).len(), 2);
    browser.click("#pause", "Resume");
    browser.sees(TARGETS, "***");
    browser.sees("#top-targets", "***");
    assert!(!browser.value("document.body.outerHTML").to_string().contains(&token));
}

/// Returns the event's link.
fn an_event_opens(browser: &Browser) -> String {
    browser.press(&format!("jj{ENTER}"));
    browser.sees(".meaning", "Paddock did not stop this");
    browser.press(&ESCAPE.to_string());
    browser.sees_exactly("#drawer", &[]);
    let theme = || browser.value("getComputedStyle(document.body).backgroundColor");
    let before = theme();
    browser.press("pt");
    assert_ne!(theme(), before);

    browser.click("#feed .open", FILE);
    browser.sees(".meaning", "Paddock refused this");
    assert_eq!(browser.texts(".rule"), ["files.write: no root covers it"]);
    assert_eq!(browser.texts(".remedy"), [format!("files: {{ write: [\"{FILE}\"] }}")]);
    assert_eq!(browser.texts(".ancestry b"), ["sh", COMMAND]);
    browser.value("location.href").as_str().unwrap().to_owned()
}

fn a_request_becomes_a_grant(guest: &E2eFixture, browser: &Browser) {
    guest.sh(SANDBOX, &format!("paddock ask --reason '{COMMAND}' --write '{FILE}'"));
    browser.sees("#access .request .claim", COMMAND);
    browser.sees("#access .request .scope", FILE);
    guest.sh("", "paddock approve $(paddock requests | cut -d: -f1)");
    browser.sees("#access .grant .scope", FILE);
    guest.sh("", &format!("paddock revoke '{SANDBOX}'"));
    browser.sees_exactly("#access .request, #access .grant", &[]);
}

fn a_sandbox_opens(guest: &E2eFixture, browser: &Browser) {
    guest.sh(SANDBOX, "sleep 600 >/dev/null 2>&1 &");
    guest.sh("", &format!("paddock freeze '{SANDBOX}'; paddock isolate '{SANDBOX}'"));
    browser.sees("#sandboxes .name", "<u>afrozenisolated");
    browser.click("#details a", SANDBOX);
    browser.sees(".timeline .denied", FILE);
    browser.sees(".timeline .noted", "freeze");
    assert!(browser.texts(".controls").concat().contains("fileenforcing"));
    for (tab, selector, text) in [
        ("Processes", ".tree", COMMAND),
        ("Policy", ".tab", "files.write/ws"),
        ("Findings", ".finding", "Remedy: "),
    ] {
        browser.click("#details .tabs a", tab);
        browser.sees(selector, text);
    }
    browser.click("#close", "Close");
}

fn the_page_goes_stale_and_recovers(guest: &E2eFixture, browser: &Browser) {
    guest.sh("", "echo 'colour: red' >>/etc/paddock/policy.yaml; ! paddock reload");
    browser.sees("#notices", "A policy was rejected");
    guest.kill_daemon();
    browser.sees("#stale", "Stale since");
    assert_eq!(browser.texts("#pulse, .verdict"), ["Stale", "Status unknown"]);

    guest.start_daemon(POLICIES, "");
    browser.sees_exactly("#pulse, #stale", &["Live"]);
    guest.sh("/sandboxes/c", "act file create /outside/later");
    browser.sees(TARGETS, "/outside/later");
    browser.sees_exactly("#feed .comm", &["act", "act", "act", COMMAND]);
}
