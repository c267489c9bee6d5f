//! As much of GraphQL as the fake of Linear needs: one operation, with arguments that are numbers or variables.

use std::collections::VecDeque;

use serde_json::{Map, Value};

pub struct Field {
    /// Its alias, or else its name.
    pub key: String,
    pub name: String,
    pub arguments: Map<String, Value>,
    pub selection: Vec<Field>,
}

pub struct Operation {
    pub is_mutation: bool,
    pub selection: Vec<Field>,
}

struct Parser<'a> {
    tokens: VecDeque<String>,
    declared: Vec<String>,
    variables: &'a Value,
}

pub fn parse(query: &str, variables: &Value) -> Result<Operation, String> {
    let spaced = "{}():".chars().fold(query.replace(',', " "), |text, mark| text.replace(mark, &format!(" {mark} ")));
    let tokens = spaced.split_whitespace().map(str::to_owned).collect();
    let mut parser = Parser { tokens, declared: Vec::new(), variables };
    let is_mutation = parser.next()? == "mutation";
    parser.next()?;
    for (name, kind) in parser.pairs()? {
        if kind.ends_with('!') && variables[&name[1..]].is_null() {
            return Err(format!("Variable \"{name}\" of required type \"{kind}\" was not provided."));
        }
        parser.declared.push(name);
    }
    let selection = parser.selection()?;
    parser.tokens.is_empty().then_some(Operation { is_mutation, selection }).ok_or("Syntax Error".to_owned())
}

impl Parser<'_> {
    fn next(&mut self) -> Result<String, String> {
        self.tokens.pop_front().ok_or("Syntax Error: Unexpected <EOF>.".to_owned())
    }

    fn eat(&mut self, token: &str) -> bool {
        self.tokens.pop_front_if(|next| next == token).is_some()
    }

    /// `(name: word …)`, if it comes next.
    fn pairs(&mut self) -> Result<Vec<(String, String)>, String> {
        let (mut pairs, is_open) = (Vec::new(), self.eat("("));
        while is_open && !self.eat(")") {
            let name = self.next()?;
            self.eat(":").then_some(()).ok_or("Syntax Error: Expected \":\".")?;
            pairs.push((name, self.next()?));
        }
        Ok(pairs)
    }

    fn selection(&mut self) -> Result<Vec<Field>, String> {
        let (mut fields, is_open) = (Vec::new(), self.eat("{"));
        while is_open && !self.eat("}") {
            let key = self.next()?;
            let name = if self.eat(":") { self.next()? } else { key.clone() };
            let mut arguments = Map::new();
            for (name, word) in self.pairs()? {
                let variable = self.declared.contains(&word).then(|| self.variables[&word[1..]].clone());
                let number = word.parse::<u64>().ok().map(Value::from);
                arguments.insert(name, variable.or(number).ok_or(format!("{word} is no number and no variable"))?);
            }
            fields.push(Field { key, name, arguments, selection: self.selection()? });
        }
        Ok(fields)
    }
}

/// The most objects that it could return, which is what Linear charges for.
pub fn complexity(selection: &[Field]) -> u64 {
    let rows = |field: &Field| field.arguments.get("first").and_then(Value::as_u64).unwrap_or(1);
    selection.iter().filter(|it| !it.selection.is_empty()).map(|it| rows(it) * (1 + complexity(&it.selection))).sum()
}
