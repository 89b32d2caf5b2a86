use std::env;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::{Error, ErrorKind, Result};

/// A setting and its effective value.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// Its environment variable.
    pub name: &'static str,
    /// Its value, or its default. The value of a secret is replaced by `hidden`.
    pub value: String,
    /// Whether neither the builder nor the environment has set it.
    pub is_default: bool,
}

/// The settings that have been read so far.
#[derive(Default)]
pub(super) struct Variables(Vec<Setting>);

impl Variables {
    /// Returns `explicit`, or else the value of the variable `name`. An empty variable counts as
    /// unset.
    pub(super) fn read<T: FromStr<Err: Display> + Display>(
        &mut self,
        explicit: Option<T>,
        name: &'static str,
        default: impl Display,
    ) -> Result<Option<T>> {
        let text = env::var_os(name).unwrap_or_default();
        let text = text.to_string_lossy();
        let value = match text.trim() {
            trimmed if trimmed.is_empty() || explicit.is_some() => explicit,
            trimmed => Some(trimmed.parse().map_err(|cause| {
                Error::new(ErrorKind::InvalidInput, format_args!("{name} is {text:?}: {cause}"))
            })?),
        };
        let displayed_value = match &value {
            Some(_) if name.ends_with("SECRET") => "hidden".into(),
            Some(value) => value.to_string(),
            None => default.to_string(),
        };
        self.0.push(Setting { name, value: displayed_value, is_default: value.is_none() });
        Ok(value)
    }

    /// As `read`, for a number that must be in `range`.
    pub(super) fn read_in_range(
        &mut self,
        explicit: Option<u8>,
        name: &'static str,
        default: impl Display,
        range: RangeInclusive<u8>,
    ) -> Result<Option<u8>> {
        let Some(value) = self.read(explicit.map(i64::from), name, default)? else {
            return Ok(None);
        };
        match u8::try_from(value) {
            Ok(byte) if range.contains(&byte) => Ok(Some(byte)),
            _ => Err(Error::invalid_input(format!(
                "{name} must be from {} to {}, not {value}",
                range.start(),
                range.end()
            ))),
        }
    }

    /// Fails on an unknown `FARSIDE_*` variable, since a misspelled one would be silently ignored.
    pub(super) fn reject_unknown_variables(self) -> Result<Vec<Setting>> {
        let known: Vec<_> = self.0.iter().map(|setting| setting.name).collect();
        let mut names = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
        match names.find(|name| name.starts_with("FARSIDE_") && !known.contains(&name.as_str())) {
            Some(name) => Err(Error::new(
                ErrorKind::InvalidInput,
                format_args!(
                    "there is no setting {name}; the valid variables are {}",
                    known.join(", ")
                ),
            )),
            None => Ok(self.0),
        }
    }
}
