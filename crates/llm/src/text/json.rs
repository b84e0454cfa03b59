//! The `tojson` filter, which writes what Python's `json.dumps` does. Jinja's own escapes HTML and sorts keys.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

/// The deepest nesting, and the widest indent.
const MAX_DEPTH: usize = 128;

struct Writer {
    out: String,
    indent: Option<String>,
    /// After an item, and after a key.
    separators: [String; 2],
    is_sorted: bool,
    is_ascii: bool,
}

fn refuse(why: &str) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("tojson {why}"))
}

pub fn tojson(value: &Value, is_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none()).map(|indent| {
        indent.as_str().map_or_else(|| " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_DEPTH)), String::from)
    });
    let separators = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| refuse("takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let is_set = |name| Ok::<_, Error>(options.get::<Option<Value>>(name)?.is_some_and(|flag| flag.is_true()));
    let is_ascii = is_set("ensure_ascii")? || is_ascii.is_some_and(|flag| flag.is_true());
    let mut writer = Writer { out: String::new(), indent, separators, is_sorted: is_set("sort_keys")?, is_ascii };
    options.assert_all_used()?;
    writer.value(value, 0).map(|()| writer.out)
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(refuse("got a value that is nested too deeply")),
            ValueKind::None => self.out += "null",
            ValueKind::Bool => write!(self.out, "{}", value.is_true())?,
            ValueKind::Number if value.is_integer() => write!(self.out, "{value}")?,
            ValueKind::Number => self.float(f64::try_from(value.clone())?)?,
            ValueKind::String => self.string(value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable => self.items(None, value.try_iter()?.collect(), depth)?,
            ValueKind::Map => self.items(Some(value), value.try_iter()?.collect(), depth)?,
            kind => return Err(refuse(&format!("cannot write a value that is {kind}"))),
        }
        Ok(())
    }

    /// A list's items, or the keys of `map`.
    fn items(&mut self, map: Option<&Value>, mut items: Vec<Value>, depth: usize) -> Result<(), Error> {
        if map.is_some() && self.is_sorted {
            items.sort();
        }
        self.out.push(if map.is_some() { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.out += &self.separators[0];
            }
            self.new_line(depth + 1);
            if let Some(map) = map {
                self.string(&item.to_string())?;
                self.out += &self.separators[1];
                self.value(&map.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.out.push(if map.is_some() { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.out.extend(["\n"].into_iter().chain(std::iter::repeat_n(&**indent, depth)));
        }
    }

    fn float(&mut self, value: f64) -> std::fmt::Result {
        let text = format!("{value:?}").replace("inf", "Infinity");
        match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
            Some((digits, power)) => write!(self.out, "{digits}e{power:+03}"),
            None => self.out.write_str(&text),
        }
    }

    fn string(&mut self, text: &str) -> std::fmt::Result {
        for c in serde_json::Value::from(text).to_string().chars() {
            if self.is_ascii && c > '~' {
                c.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(self.out, "\\u{unit:04x}"))?;
            } else {
                self.out.push(c);
            }
        }
        Ok(())
    }
}
