// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The types that describe a key of `--set`: its values, and the field of [`Config`] that it sets.
//!
//! A *model* is a kind of NIC: the EFA or the RoCE device.

use super::Config;
use std::ops::RangeInclusive;

/// What is wrong with a `KEY=VALUE` setting.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum SettingError {
    #[error("'{0}' is not of the form KEY=VALUE")]
    Form(String),
    #[error("there is no setting '{0}'; --set help lists them")]
    Key(String),
    #[error("{key} takes {expected}, not '{value}'")]
    Value {
        key: &'static str,
        value: String,
        expected: String,
    },
    #[error("{0} must not exceed {1}")]
    Order(&'static str, &'static str),
}

/// A key of `--set`.
pub(super) struct Setting {
    pub(super) key: &'static str,
    pub(super) help: &'static str,
    pub(super) field: Field,
    /// `None` if an EFA does not have the key.
    pub(super) efa: Option<Domain>,
    /// `None` if the RoCE device does not have the key.
    pub(super) roce: Option<Domain>,
}

/// The default of a key on one model, and the values that the key takes there.
pub(super) struct Domain {
    pub(super) default: u32,
    pub(super) values: Values,
}

/// The values that a key takes. Each value, even a name, is stored as a number.
pub(super) enum Values {
    Number(RangeInclusive<u32>),
    PowerOfTwo(RangeInclusive<u32>),
    /// Names that stand for consecutive numbers, from `first`.
    Names {
        first: u32,
        names: &'static [&'static str],
    },
}

impl Values {
    /// Returns the number that `text` stands for, if the key takes that number.
    pub(super) fn parse(&self, text: &str) -> Option<u32> {
        match self {
            Self::Number(range) => text.parse().ok().filter(|value| range.contains(value)),
            Self::PowerOfTwo(range) => {
                let value: u32 = text.parse().ok()?;
                (range.contains(&value) && value.is_power_of_two()).then_some(value)
            }
            Self::Names { first, names } => {
                let index = names.iter().position(|&name| name == text)?;
                Some(first + index as u32)
            }
        }
    }

    /// Returns `value` as a user would type it.
    pub(super) fn format(&self, value: u32) -> String {
        match self {
            Self::Names { first, names } => names[(value - first) as usize].into(),
            _ => value.to_string(),
        }
    }

    /// Describes the values, for help and error messages.
    pub(super) fn describe(&self) -> String {
        match self {
            Self::Number(range) => format!("{} to {}", range.start(), range.end()),
            Self::PowerOfTwo(range) => {
                format!("a power of two, {} to {}", range.start(), range.end())
            }
            Self::Names { names, .. } => names.join("|"),
        }
    }
}

/// An accessor for one field of [`Config`]. A flag is read and written as 0 or 1.
pub(super) enum Field {
    Number(fn(&mut Config) -> &mut u32),
    Flag(fn(&mut Config) -> &mut bool),
}

impl Field {
    pub(super) fn get(&self, config: &mut Config) -> u32 {
        match self {
            Self::Number(field) => *field(config),
            Self::Flag(field) => u32::from(*field(config)),
        }
    }

    pub(super) fn set(&self, config: &mut Config, value: u32) {
        match self {
            Self::Number(field) => *field(config) = value,
            Self::Flag(field) => *field(config) = value != 0,
        }
    }
}
