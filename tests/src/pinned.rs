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

/// Fills the map of enrolled cgroups with entries for cgroups that do not exist.
pub fn fill_enrolled() {
    let map = HOST.sh("echo /sys/fs/bpf/paddock/*/ENROLLED");
    let described: Value =
        serde_json::from_str(&HOST.sh(&format!("bpftool -j map show pinned {map}"))).expect("JSON");
    let room = described["max_entries"].as_u64().expect("a number") - entries("ENROLLED") as u64;
    let line = |index: u64| {
        let key = (1 << 62 | index).to_le_bytes().map(|byte| byte.to_string()).join(" ");
        format!("map update id {} key {key} value {}\n", described["id"], "0 ".repeat(24))
    };
    std::fs::write("/run/entries", String::from_iter((0..room).map(line))).expect("a file");
    HOST.sh("bpftool batch file /run/entries && rm /run/entries");
}
