//! Where workloads and policies come from. Each source changes the reconciler's state, and knows no other source.

pub mod docker;
pub mod expected_policies;
pub mod kubernetes;
pub mod oci_hook;
mod path_watch;
pub mod policies;
pub mod policy_files;
