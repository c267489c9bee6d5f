//! Recursive descent. From the loosest: `||`, `&&`, one comparison, `!`.

use regex::RegexBuilder;
use serde_json::{Number, Value};

use super::{Expr, Holds, Operator};

const TEXT_BYTES_MAX: usize = 4096;
const DEPTH_MAX: u32 = 32;
const COMPILED_PATTERN_BYTES_MAX: usize = 1 << 20;
const OPERATORS: [(&str, Operator); 6] = [
    ("==", Operator::Equal),
    ("!=", Operator::Unequal),
    ("<=", Operator::AtMost),
    (">=", Operator::AtLeast),
    ("<", Operator::Less),
    (">", Operator::Greater),
];

struct Parser<'a> {
    rest: &'a str,
    depth: u32,
    check: &'a dyn Fn(&[String]) -> Result<Holds, String>,
}

type Parsed = Result<Expr, String>;

pub(super) fn parse(text: &str, check: &dyn Fn(&[String]) -> Result<Holds, String>) -> Parsed {
    if text.len() > TEXT_BYTES_MAX {
        return Err(format!("it is longer than {TEXT_BYTES_MAX} bytes"));
    }
    let mut parser = Parser { rest: text, depth: 0, check };
    let root = parser.any()?;
    if parser.rest.trim().is_empty() {
        Ok(root)
    } else {
        Err(parser.unexpected("`&&`, `||`, `==` or another operator"))
    }
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '-' | '.')
}

impl<'a> Parser<'a> {
    fn unexpected(&self, wanted: &str) -> String {
        match self.rest.trim() {
            "" => format!("it ends where {wanted} should follow"),
            rest => format!("there should be {wanted} at `{}`", &rest[..rest.floor_char_boundary(20)]),
        }
    }

    fn eat(&mut self, symbol: &str) -> bool {
        self.rest.trim_start().strip_prefix(symbol).map(|rest| self.rest = rest).is_some()
    }

    fn next_word(&self) -> &'a str {
        let rest = self.rest.trim_start();
        &rest[..rest.find(|c| !is_in_word(c)).unwrap_or(rest.len())]
    }

    fn eat_word(&mut self, word: &str) -> bool {
        self.next_word() == word && self.eat(word)
    }

    fn series(&mut self, joint: &str, part: fn(&mut Self) -> Parsed, whole: fn(Vec<Expr>) -> Expr) -> Parsed {
        let mut parts = vec![part(self)?];
        while self.eat(joint) {
            parts.push(part(self)?);
        }
        Ok(if parts.len() == 1 { parts.remove(0) } else { whole(parts) })
    }

    fn any(&mut self) -> Parsed {
        self.series("||", |parser| parser.series("&&", Self::comparison, Expr::All), Expr::Any)
    }

    fn comparison(&mut self) -> Parsed {
        let left = self.operand()?;
        if self.eat_word("matches") {
            let Expr::Literal(Value::String(pattern)) = self.operand()? else {
                return Err("`matches` takes a pattern in quotes".to_owned());
            };
            let mut builder = RegexBuilder::new(&pattern);
            let built = builder.case_insensitive(left.holds_names()).size_limit(COMPILED_PATTERN_BYTES_MAX).build();
            let pattern = built.map_err(|error| format!("its regular expression is not valid: {error}"))?;
            return Ok(Expr::Matches(Box::new(left), pattern));
        }
        let symbol = OPERATORS.into_iter().find(|(symbol, _)| self.eat(symbol)).map(|(_, operator)| operator);
        let Some(operator) = symbol.or_else(|| self.eat_word("in").then_some(Operator::In)) else { return Ok(left) };
        // As JavaScript has it.
        if matches!(operator, Operator::Equal | Operator::Unequal) {
            self.rest = self.rest.strip_prefix('=').unwrap_or(self.rest);
        }
        let right = self.operand()?;
        check_choice(&left, &right).and(check_choice(&right, &left))?;
        Ok(Expr::Compare(Box::new(left), operator, Box::new(right)))
    }

    fn operand(&mut self) -> Parsed {
        self.depth += 1;
        if self.depth > DEPTH_MAX {
            return Err(format!("it is nested more than {DEPTH_MAX} deep"));
        }
        let operand = if self.eat("!") {
            Expr::Not(Box::new(self.operand()?))
        } else if self.eat("(") {
            let inner = self.any()?;
            self.eat(")").then_some(inner).ok_or_else(|| self.unexpected("`)`"))?
        } else if self.eat("[") {
            self.list()?
        } else if let Some(quote) = ["'", "\""].into_iter().find(|quote| self.eat(quote)) {
            self.text(quote)?
        } else {
            self.word()?
        };
        self.depth -= 1;
        Ok(operand)
    }

    fn list(&mut self) -> Parsed {
        let mut items = Vec::new();
        while !self.eat("]") {
            items.push(self.operand()?);
            if !self.eat(",") && !self.rest.trim_start().starts_with(']') {
                return Err(self.unexpected("`,` or `]`"));
            }
        }
        Ok(Expr::List(items))
    }

    /// A backslash escapes only the quote and itself, so that `\d` reaches a pattern as it is.
    fn text(&mut self, quote: &str) -> Parsed {
        let mut text = String::new();
        loop {
            if let Some(rest) = self.rest.strip_prefix(quote) {
                self.rest = rest;
                return Ok(Expr::Literal(text.into()));
            }
            let escaped = self.rest.strip_prefix('\\').filter(|rest| rest.starts_with(quote) || rest.starts_with('\\'));
            let mut chars = escaped.unwrap_or(self.rest).chars();
            text.push(chars.next().ok_or("a quote is not closed")?);
            self.rest = chars.as_str();
        }
    }

    fn word(&mut self) -> Parsed {
        let word = self.next_word();
        let steps: Vec<String> = word.split('.').map(str::to_owned).collect();
        let found = match word {
            "true" | "false" => Expr::Literal((word == "true").into()),
            "null" => Expr::Literal(Value::Null),
            _ if let Ok(number) = word.parse::<Number>() => Expr::Literal(number.into()),
            _ if steps.iter().any(String::is_empty) => return Err(self.unexpected("a value or a path")),
            _ => (self.check)(&steps).map(|holds| Expr::Path(steps, holds))?,
        };
        self.eat(word);
        Ok(found)
    }
}

fn check_choice(path: &Expr, other: &Expr) -> Result<(), String> {
    match (path, other) {
        (Expr::Path(steps, Holds::OneOf(values)), Expr::Literal(Value::String(text))) if !values.contains(text) => {
            Err(format!("`{}` is never {text:?}; it is one of {}", steps.join("."), values.join(", ")))
        }
        (_, Expr::List(items)) => items.iter().try_for_each(|item| check_choice(path, item)),
        _ => Ok(()),
    }
}
