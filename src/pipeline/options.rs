//! The options of a `WITH (...)` clause. One that nothing asks for is an error, never ignored.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use datafusion::sql::sqlparser::ast::{Expr, SqlOption};

use super::{Refusal, nearest};

pub struct Options {
    given: BTreeMap<String, String>,
    known: Vec<&'static str>,
}

impl Options {
    pub fn new(options: &[SqlOption]) -> Result<Self, Refusal> {
        let mut given = BTreeMap::new();
        for option in options {
            let SqlOption::KeyValue { key, value } = option else {
                return Err(Refusal::new("with", "write each option as name = 'value'"));
            };
            let text = match value {
                Expr::Value(value) => value.value.clone().into_string().unwrap_or_else(|| value.to_string()),
                Expr::Identifier(name) => name.value.clone(),
                Expr::Interval(_) => value.to_string().trim_start_matches("INTERVAL ").replace('\'', ""),
                _ => return Err(Refusal::new(&key.value, format!("put the value of {key} in single quotes"))),
            };
            if given.insert(key.value.to_lowercase(), text).is_some() {
                return Err(Refusal::new(&key.value, format!("{key} is set twice; keep one")));
            }
        }
        Ok(Self { given, known: Vec::new() })
    }

    pub fn read<T, E: Display>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Refusal> {
        self.known.push(name);
        self.given
            .remove(name)
            .map(|text| read(&text).map_err(|cause| Refusal::new(name, format!("{name}: {cause}"))))
            .transpose()
    }

    pub fn parsed<T: FromStr<Err: Display>>(&mut self, name: &'static str) -> Result<Option<T>, Refusal> {
        self.read(name, str::parse)
    }

    pub fn finish(self) -> Result<(), Refusal> {
        let Some(name) = self.given.keys().next() else { return Ok(()) };
        let guess = nearest(name, self.known.iter().copied()).unwrap_or_default();
        Err(Refusal::new(
            name,
            format!("unknown option {name}; did you mean {guess}? The options are: {}", self.known.join(", ")),
        ))
    }
}
