//! A choice of nodes by their labels and their GPUs' models, written as for Slurm's `--constraint`.

use std::fmt;

use minicbor::{Decode, Encode};

use crate::model::hardware::node::names_model;
use crate::model::{Invalid, Name, Node, limits};

/// A node must have all the features of one of these alternatives.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(transparent)]
pub struct Constraint(#[n(0)] Vec<Vec<Name>>);

type Alternatives = Vec<Vec<Name>>;

const MALFORMED: &str = "is malformed; write it like a100, \"a100|h100\" or \"(a100|h100)&rack=r1\"";
const TOO_LARGE: &str = "has too many features";

/// Reads up to a closing parenthesis or the end. As in Slurm, `&` and `|` apply from left to right.
fn expression(rest: &mut &str) -> Result<Alternatives, &'static str> {
    let mut left = operand(rest)?;
    while let Some(after) = rest.strip_prefix(['&', ',', '|']) {
        let is_or = rest.starts_with('|');
        *rest = after;
        let right = operand(rest)?;
        left = match is_or {
            true => [left, right].concat(),
            false => left.iter().flat_map(|a| right.iter().map(move |b| [&a[..], b].concat())).collect(),
        };
        if left.iter().map(Vec::len).sum::<usize>() > limits::CONSTRAINT_FEATURES {
            return Err(TOO_LARGE);
        }
    }
    Ok(left)
}

fn operand(rest: &mut &str) -> Result<Alternatives, &'static str> {
    if let Some(inner) = rest.trim_start().strip_prefix('(') {
        *rest = inner;
        let alternatives = expression(rest)?;
        *rest = rest.strip_prefix(')').ok_or(MALFORMED)?.trim_start();
        return Ok(alternatives);
    }
    let (feature, after) = rest.split_at(rest.find(['&', ',', '|', '(', ')']).unwrap_or(rest.len()));
    *rest = after;
    Ok(vec![vec![Name::parse("", feature.trim()).map_err(|_| MALFORMED)?]])
}

impl Constraint {
    pub fn parse(field: &str, text: &str) -> Result<Constraint, Invalid> {
        let mut rest = text;
        let read = match text {
            _ if text.len() > limits::CONSTRAINT_BYTES => Err(TOO_LARGE),
            _ if text.contains(['[', ']', '*']) => Err(
                "has brackets or counts, which are not supported; every node must meet the same constraint",
            ),
            _ => expression(&mut rest).and_then(|all| if rest.is_empty() { Ok(all) } else { Err(MALFORMED) }),
        };
        read.map(Constraint).map_err(|problem| Invalid::value(field, text, problem))
    }

    pub fn is_met_by(&self, node: &Node) -> bool {
        let labels = node.labels.iter().map(|(key, value)| (&**key, &**value));
        self.is_met(labels, node.gpus.iter().map(|gpu| &*gpu.kind.model))
    }

    /// A feature is a label's key, its value, `key=value`, a word of a GPU's model, or `gpu` for any GPU.
    pub fn is_met<'a>(
        &self,
        labels: impl Iterator<Item = (&'a str, &'a str)> + Clone,
        models: impl Iterator<Item = &'a str> + Clone,
    ) -> bool {
        let has = |feature: &Name| {
            let is_label = |(key, value): (&str, &str)| match feature.split_once('=') {
                Some(pair) => pair == (key, value),
                None => feature.eq_ignore_ascii_case(key) || feature.eq_ignore_ascii_case(value),
            };
            labels.clone().any(is_label)
                || models.clone().any(|model| &**feature == "gpu" || names_model(feature, model))
        };
        self.0.iter().any(|features| features.iter().all(has))
    }
}

/// In a form that [`Constraint::parse`] reads back.
impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let alternatives = self.0.iter().map(|features| match features.len() > 1 && self.0.len() > 1 {
            true => format!("({})", features.join("&")),
            false => features.join("&"),
        });
        f.write_str(&alternatives.collect::<Vec<_>>().join("|"))
    }
}
