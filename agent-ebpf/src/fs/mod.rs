//! The hooks on files and mounts, and the verdict on a path.

mod activity;
mod attribute_hooks;
mod exec_hooks;
mod executables;
mod file_hooks;
mod homes;
mod layer;
mod mount_hooks;
mod mount_points;
mod mount_search;
mod origin;
pub mod path_trie;
mod terminals;
pub mod verdicts;
