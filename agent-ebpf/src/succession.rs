//! This set's part while another is attached too.

use agent_common::succession::Role;

use crate::maps::sole;

#[inline(always)]
pub fn role() -> Role {
    Role::of(sole!(STANDING).view().generation, sole!(LEADER).get())
}
