//! One sandbox's history. [`History`] sums its events up in bounded memory, and knows nothing of how it is
//! shown; `page` and `lines` write it out.

mod ends;
mod history;
mod lines;
mod page;
mod tally;
#[cfg(test)]
mod tests;
mod timeline;
mod tree;
mod words;

pub use self::{
    history::History,
    lines::{Checked, Lines, check},
    page::{page, policy_keys},
    tree::{Process, ProcessKey},
    words::{Sentence, command_line, detail},
};
