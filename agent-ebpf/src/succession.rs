//! This set's part while another is attached too.

use agent_common::succession::Role;

use crate::maps::{LEADER, STANDING, Shared};

#[inline(always)]
pub fn role() -> Role {
    match (Shared::in_array(&STANDING, 0), Shared::in_array(&LEADER, 0)) {
        (Some(standing), Some(leader)) => Role::of(standing.view().generation, leader.get()),
        _ => Role::Leader,
    }
}
