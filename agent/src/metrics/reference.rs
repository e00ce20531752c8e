//! Makes the table in `docs/metrics.md` from the registry.

use std::{env, fs};

use serde_json::json;

use super::*;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/metrics.md");
const HEAD: &str = "| name | type | labels | meaning |\n| --- | --- | --- | --- |\n";

fn table() -> String {
    let status = json!({
        "version": "", "node": "", "ready": true, "proven_at": Timestamp::UNIX_EPOCH, "fork_counter": "",
        "controls": [], "policies": [], "sandboxes": [], "events_lost": {},
        "journal": Health::default(), "otlp": OtlpStatus::default(), "alerts": AlertStatus::default(),
        "kubernetes": ClusterStatus::default(),
    });
    let registered = families(&serde_json::from_value(status).unwrap()).unwrap().registered.take();
    let mut rows = Vec::from_iter(registered.iter().map(|family| {
        let (about, kind) = (family.desc()[0], format!("{:?}", family.collect()[0].get_field_type()));
        let labels =
            Vec::from_iter(about.variable_labels.iter().map(|label| format!("`{label}`"))).join(", ");
        format!("| `{}` | {} | {labels} | {} |\n", about.fq_name, kind.to_lowercase(), about.help)
    }));
    rows.sort();
    rows.concat()
}

#[test]
fn the_page_of_metrics_is_what_the_registry_holds() {
    let page = fs::read_to_string(PAGE).unwrap();
    let (before, rest) = page.split_once(HEAD).unwrap();
    let after = String::from_iter(rest.split_inclusive('\n').skip_while(|line| line.starts_with('|')));
    let current = [before, HEAD, &table(), &after].concat();
    if env::var_os("PADDOCK_REWRITE").is_some() {
        fs::write(PAGE, current).unwrap();
    } else {
        assert!(page == current, "run `PADDOCK_REWRITE=1 cargo test --lib metrics::reference`");
    }
}
