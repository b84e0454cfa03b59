//! JSON Lines, read as they are needed.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde_json::{Map, Value};

use crate::Result;
use crate::language::MAX_TEXT_BYTES;

pub struct Line {
    /// Its `id`, or else its number in the file, from 1.
    pub id: Value,
    /// The rest of its object, or why it has none.
    pub fields: std::result::Result<Map<String, Value>, String>,
}

/// The lines that are not blank, of a file or, for `-`, of standard input. An error means that no more can be read.
pub fn read(path: &Path) -> Result<impl Iterator<Item = Result<Line>> + use<>> {
    let name = path.display().to_string();
    let mut reader: Box<dyn BufRead> = match &*name {
        "-" => Box::new(std::io::stdin().lock()),
        _ => Box::new(BufReader::new(std::fs::File::open(path).map_err(|error| format!("{name}: {error}"))?)),
    };
    let texts = (1u64..).map_while(move |number| {
        let mut text = String::new();
        let why = match reader.by_ref().take(MAX_TEXT_BYTES + 1).read_line(&mut text) {
            Ok(0) => return None,
            Ok(len) if len as u64 <= MAX_TEXT_BYTES => return Some(Ok((number, text))),
            Ok(_) => format!("a line can have at most {} MiB", MAX_TEXT_BYTES >> 20),
            Err(error) => error.to_string(),
        };
        Some(Err(format!("{name}, line {number}: {why}").into()))
    });
    Ok(texts.filter_map(|text| text.map(|(number, text)| parse(number, &text)).transpose()))
}

fn parse(number: u64, text: &str) -> Option<Line> {
    let text = Some(text.trim_start_matches('\u{feff}').trim()).filter(|text| !text.is_empty())?;
    let mut fields =
        serde_json::from_str::<Map<_, _>>(text).map_err(|error| format!("it is not a JSON object: {error}"));
    let id = fields.as_mut().ok().and_then(|fields| fields.shift_remove("id"));
    Some(Line { id: id.unwrap_or(number.into()), fields })
}
