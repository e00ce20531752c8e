//! The values of an event's `control` and `action`. Each extends the kernel's set with values for events that are not
//! violations.

use std::fmt;

use agent_common::{
    Named, named,
    violation::{Action, Control},
};

/// An event's `control`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Category {
    /// A violation always has this category.
    Control(Control),
    Process,
    Sandbox,
    Response,
    Grant,
    Journal,
}

impl Named for Category {
    fn all() -> impl Iterator<Item = Self> {
        Control::all().map(Self::Control).chain([
            Self::Process,
            Self::Sandbox,
            Self::Response,
            Self::Grant,
            Self::Journal,
        ])
    }

    fn name(self) -> &'static str {
        self.name()
    }
}

impl Category {
    pub fn name(self) -> &'static str {
        match self {
            Self::Control(control) => control.name(),
            Self::Process => "process",
            Self::Sandbox => "sandbox",
            Self::Response => "response",
            Self::Grant => "grant",
            Self::Journal => "journal",
        }
    }
}

impl fmt::Display for Category {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl From<Control> for Category {
    fn from(control: Control) -> Self {
        Self::Control(control)
    }
}

named! {
    /// An event's `action`.
    Disposition {
        Denied => "denied",
        Audited => "audited",
        Allowed => "allowed",
        /// The action of a lifecycle event, which the sandbox did not perform itself.
        Noted => "noted",
    }
}

impl Disposition {
    /// The kernel's action, or `None` if the event is not a violation.
    pub fn violation(self) -> Option<Action> {
        match self {
            Self::Denied => Some(Action::Denied),
            Self::Audited => Some(Action::Audited),
            Self::Allowed | Self::Noted => None,
        }
    }
}

impl From<Action> for Disposition {
    fn from(action: Action) -> Self {
        match action {
            Action::Denied => Self::Denied,
            Action::Audited => Self::Audited,
        }
    }
}
