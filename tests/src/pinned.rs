//! What the kernel holds, as bpftool shows it.

use serde_json::Value;

use crate::HOST;

/// How many entries a map of the daemon's has.
#[track_caller]
pub fn entries(map: &str) -> usize {
    let listing = HOST.sh(&format!("bpftool -j map dump pinned /sys/fs/bpf/paddock/*/{map}"));
    listing.matches(r#""formatted""#).count()
}

/// The daemon's maps that take no new entry once they are full.
pub fn maps_that_can_fill() -> Vec<String> {
    let maps: Value = serde_json::from_str(&HOST.sh("bpftool -j -f map show")).expect("JSON");
    let can_fill = |map: &&Value| map["type"] == "hash" || map["type"] == "lpm_trie";
    let name = |map: &Value| Some(map["pinned"][0].as_str()?.rsplit('/').next()?.to_owned());
    maps.as_array().expect("a list").iter().filter(can_fill).filter_map(name).collect()
}

/// The names of the sets of programs.
pub fn sets() -> Vec<String> {
    HOST.sh("ls /sys/fs/bpf/paddock").lines().map(str::to_owned).collect()
}
