//! The condition on an edge. It is checked when the flow loads, and after that it cannot fail: what is absent is null,
//! and a comparison that makes no sense is false.

mod parse;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;

use regex::Regex;
use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Predicate {
    pub text: String,
    root: Expr,
}

/// What a path is known to hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Holds {
    #[default]
    Anything,
    /// A tracker's state or labels, which are compared without regard to case.
    Names,
    /// One of these, so that to compare it with anything else is a mistake.
    OneOf(Vec<String>),
}

#[derive(Clone, Debug)]
enum Expr {
    Literal(Value),
    Path(Vec<String>, Holds),
    List(Vec<Expr>),
    Not(Box<Expr>),
    All(Vec<Expr>),
    Any(Vec<Expr>),
    Compare(Box<Expr>, Operator, Box<Expr>),
    Matches(Box<Expr>, Regex),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operator {
    Equal,
    Unequal,
    Less,
    AtMost,
    Greater,
    AtLeast,
    In,
}

impl Predicate {
    /// `check` says what a path holds, or why there is none such.
    pub fn parse(text: &str, check: &dyn Fn(&[String]) -> Result<Holds, String>) -> Result<Self, String> {
        Ok(Self { root: parse::parse(text, check)?, text: text.to_owned() })
    }

    pub fn holds(&self, roots: &Value) -> bool {
        self.root.is_true(roots)
    }
}

impl Expr {
    fn is_true(&self, roots: &Value) -> bool {
        match self.value(roots) {
            Value::Null => false,
            Value::Bool(flag) => flag,
            Value::Number(number) => number.as_f64() != Some(0.0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(_) => true,
        }
    }

    fn value(&self, roots: &Value) -> Value {
        match self {
            Expr::Literal(value) => value.clone(),
            Expr::Path(steps, _) => at_path(roots, steps).unwrap_or_default(),
            Expr::List(items) => items.iter().map(|item| item.value(roots)).collect(),
            Expr::Not(inner) => (!inner.is_true(roots)).into(),
            Expr::All(parts) => parts.iter().all(|part| part.is_true(roots)).into(),
            Expr::Any(parts) => parts.iter().any(|part| part.is_true(roots)).into(),
            Expr::Matches(subject, pattern) => {
                subject.value(roots).as_str().is_some_and(|it| pattern.is_match(it)).into()
            }
            Expr::Compare(left, operator, right) => {
                let folds = left.holds_names() || right.holds_names();
                let [left, right] =
                    [left, right].map(|it| it.value(roots)).map(|it| if folds { folded(it) } else { it });
                operator.apply(&left, &right).into()
            }
        }
    }

    fn holds_names(&self) -> bool {
        matches!(self, Expr::Path(_, Holds::Names))
    }
}

/// A list and a text also have a `length`.
fn at_path(value: &Value, steps: &[String]) -> Option<Value> {
    let Some((step, rest)) = steps.split_first() else { return Some(value.clone()) };
    match (value, step.as_str()) {
        (Value::Array(items), "length") if rest.is_empty() => Some(items.len().into()),
        (Value::String(text), "length") if rest.is_empty() => Some(text.chars().count().into()),
        (Value::Array(items), index) => at_path(items.get(index.parse::<usize>().ok()?)?, rest),
        (_, name) => at_path(value.get(name)?, rest),
    }
}

fn folded(value: Value) -> Value {
    match value {
        Value::String(text) => crate::ticket::fold(&text).into(),
        Value::Array(items) => items.into_iter().map(folded).collect(),
        other => other,
    }
}

/// 1 and 1.0 are one number.
fn are_equal(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Number(_), Value::Number(_)) => order(left, right) == Some(Ordering::Equal),
        (Value::Array(left), Value::Array(right)) => {
            left.len() == right.len() && left.iter().zip(right).all(|(left, right)| are_equal(left, right))
        }
        _ => left == right,
    }
}

fn order(left: &Value, right: &Value) -> Option<Ordering> {
    match (left, right) {
        (Value::Number(left), Value::Number(right)) => match left.as_i128().zip(right.as_i128()) {
            Some((left, right)) => Some(left.cmp(&right)),
            None => left.as_f64().partial_cmp(&right.as_f64()),
        },
        (Value::String(left), Value::String(right)) => Some(left.cmp(right)),
        _ => None,
    }
}

impl Operator {
    fn apply(self, left: &Value, right: &Value) -> bool {
        match (self, right) {
            (Operator::Equal, _) => are_equal(left, right),
            (Operator::Unequal, _) => !are_equal(left, right),
            (Operator::Less, _) => order(left, right).is_some_and(Ordering::is_lt),
            (Operator::AtMost, _) => order(left, right).is_some_and(Ordering::is_le),
            (Operator::Greater, _) => order(left, right).is_some_and(Ordering::is_gt),
            (Operator::AtLeast, _) => order(left, right).is_some_and(Ordering::is_ge),
            (Operator::In, Value::Array(items)) => items.iter().any(|item| are_equal(left, item)),
            (Operator::In, Value::String(text)) => left.as_str().is_some_and(|part| text.contains(part)),
            (Operator::In, _) => false,
        }
    }
}
