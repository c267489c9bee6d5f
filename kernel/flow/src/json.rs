//! Looks into JSON without building a tree, so that memory stays near the text's size and numbers keep their digits.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

pub const DEPTH_MAX: usize = 128;

#[derive(Debug, thiserror::Error)]
pub enum BadJson {
    #[error("it is not valid JSON: {0}")]
    Syntax(#[from] serde_json::Error),
    #[error("its JSON is nested more than {0} levels deep")]
    TooDeep(usize),
}

/// Checked JSON text with its top level indexed.
pub struct Document<'a> {
    text: &'a str,
    members: Option<HashMap<Key<'a>, &'a RawValue>>,
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Document<'a> {
    pub fn parse(text: &'a str) -> Result<Self, BadJson> {
        /// Indexing costs memory for each member, which only a small text can be trusted to bound.
        const INDEXED_BYTES_MAX: usize = 256 << 10;
        check_depth(text, DEPTH_MAX)?;
        let members = (text.len() <= INDEXED_BYTES_MAX).then(|| serde_json::from_str(text).ok()).flatten();
        if members.is_none() {
            serde_json::from_str::<IgnoredAny>(text)?;
        }
        Ok(Self { text: text.trim_ascii(), members })
    }

    pub fn text(&self) -> &'a str {
        self.text
    }

    /// The JSON text of the value at `steps`.
    pub fn get(&self, steps: &[String]) -> Option<&'a str> {
        match (&self.members, steps) {
            (Some(members), [first, rest @ ..]) => select(members.get(&Key(Cow::Owned(first.clone())))?.get(), rest),
            _ => select(self.text, steps),
        }
    }
}

/// The JSON text of the value at `steps` in valid JSON `text`.
pub fn select<'a>(text: &'a str, steps: &[String]) -> Option<&'a str> {
    steps.iter().try_fold(text, |text, step| {
        serde_json::Deserializer::from_str(text).deserialize_any(Child(step)).ok().flatten().map(RawValue::get)
    })
}

/// A string, number or boolean as text; `None` for null, arrays and objects.
pub fn scalar(text: &str) -> Option<Cow<'_, str>> {
    match text.as_bytes().first()? {
        b'"' => serde_json::from_str(text).ok().map(|Key(text)| text),
        b'{' | b'[' | b'n' => None,
        _ => Some(Cow::Borrowed(text)),
    }
}

/// Builds a tree from a file that may hold an event of the greatest depth inside its envelope and `events` list.
pub fn parse_tree<T: for<'de> Deserialize<'de>>(text: &str) -> Result<T, BadJson> {
    check_depth(text, DEPTH_MAX + 8)?;
    let mut reader = serde_json::Deserializer::from_str(text);
    reader.disable_recursion_limit();
    let tree = T::deserialize(&mut reader)?;
    reader.end()?;
    Ok(tree)
}

/// serde_json applies no limit to values that it skips.
fn check_depth(text: &str, depth_max: usize) -> Result<(), BadJson> {
    // Most bodies have too few brackets to matter, and counting is much quicker than following strings.
    if memchr::memchr2_iter(b'{', b'[', text.as_bytes()).nth(depth_max).is_none() {
        return Ok(());
    }
    let (mut bytes, mut depth) = (text.bytes(), 0_usize);
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => {
                while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(b'\\') {
                    bytes.next();
                }
            }
            b'{' | b'[' if depth == depth_max => return Err(BadJson::TooDeep(depth_max)),
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(())
}

struct Child<'s>(&'s str);

impl<'de> Visitor<'de> for Child<'_> {
    type Value = Option<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some((Key(key), value)) = access.next_entry()? {
            if key == self.0 {
                found = Some(value);
            }
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Self::Value, A::Error> {
        let (wanted, mut index, mut found) = (self.0.parse::<usize>().ok(), 0, None);
        while let Some(value) = access.next_element()? {
            if wanted == Some(index) {
                found = Some(value);
            }
            index += 1;
        }
        Ok(found)
    }
}

/// A path such as `$.commits.0.id` or `$.commits[0].id`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JsonPath(pub Vec<String>);

impl FromStr for JsonPath {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const RULE: &str =
            "write keys and indexes after `$`, as in `$.commits.0.id`; wildcards and filters do not exist";
        let dotted = text.strip_prefix('$').ok_or(RULE)?.replace('[', ".").replace(']', "");
        if dotted.is_empty() {
            return Ok(Self(Vec::new()));
        }
        let steps: Vec<String> = dotted.strip_prefix('.').ok_or(RULE)?.split('.').map(str::to_owned).collect();
        let plain = |step: &String| !step.is_empty() && !step.contains(['*', '?', '\'', '"']);
        if steps.iter().all(plain) { Ok(Self(steps)) } else { Err(RULE) }
    }
}

impl fmt::Display for JsonPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("$")?;
        self.0.iter().try_for_each(|step| write!(f, ".{step}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at<'a>(text: &'a str, path: &str) -> Option<&'a str> {
        Document::parse(text).unwrap().get(&path.parse::<JsonPath>().unwrap().0)
    }

    #[test]
    fn paths_reach_values_with_their_spelling_intact() {
        let text = r#" {"a": {"b\u0020c": [1, {"n": 12345678901234567890123}]}, "s": "x\ny"} "#;
        assert_eq!(at(text, "$.a.b c[1].n"), Some("12345678901234567890123"));
        assert_eq!(at(text, "$.s").and_then(scalar).as_deref(), Some("x\ny"));
        assert_eq!(at(text, "$.a").and_then(scalar), None);
        assert_eq!(at(text, "$.s.deeper"), None);
        assert_eq!(at("[5, 6]", "$.1"), Some("6"));
    }

    #[test]
    fn nesting_is_limited_exactly_and_brackets_in_strings_do_not_count() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(Document::parse(&nested(DEPTH_MAX)).is_ok());
        assert!(matches!(Document::parse(&nested(DEPTH_MAX + 1)), Err(BadJson::TooDeep(_))));
        assert!(Document::parse(&format!(r#"["\"{}"]"#, "[".repeat(500))).is_ok());
    }
}
